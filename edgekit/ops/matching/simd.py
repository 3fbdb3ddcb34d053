"""SIMD scans of the prices in a pixel's neighborhood.

The neighborhood's offsets, in ascending order of cost, are divided into *groups* of 64, so that a
subset of a group is one 64-bit mask. Each group is covered by *blocks* of four consecutive nodes,
so that a block's prices are one vector load. LLVM does not auto-vectorize such short loops, so the
two scans are written in its portable vector instructions, which it lowers for any CPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from edgekit.ops.intrinsics import broadcast, intrinsic, reduce_vector, select_vector
from edgekit.ops.matching.neighbors import IntArray, Neighborhood

LANE_COUNT = 4
"""The nodes in a block. The price array needs `LANE_COUNT - 1` elements of padding at its end."""
MAX_KEY_COST = 1 << 55
"""Prices and costs are clamped to this in a key, so that their sum can be shifted by 6 bits."""

# The vectors of a block: the first node's offset, and each lane's gain, mask bit and key.
_FIELD_COUNT = 4
_OFFSET, _GAIN, _BIT, _KEY = range(_FIELD_COUNT)
_INT64 = ir.IntType(64)
_VECTOR = ir.VectorType(_INT64, LANE_COUNT)


class BlockTable(NamedTuple):
    """A neighborhood as blocks. Group g has the blocks from `starts[g]` to `starts[g + 1]`."""

    blocks: IntArray  # (block count, _FIELD_COUNT, LANE_COUNT)
    starts: IntArray


def make_block_table(neighborhood: Neighborhood) -> BlockTable:
    """Cover each group of the offsets of `neighborhood` with blocks."""
    groups, bits = np.divmod(np.arange(len(neighborhood.offsets)), 64)
    order = np.lexsort((neighborhood.offsets, groups))  # `groups` is already in this order.
    offsets, gains, bits = neighborhood.offsets[order], neighborhood.gains[order], bits[order]
    block_indices, block_offsets, starts = [], list[int](), []
    for index, offset in enumerate(offsets.tolist()):
        if index % 64 == 0:
            starts.append(len(block_offsets))
        if index % 64 == 0 or offset - block_offsets[-1] >= LANE_COUNT:
            block_offsets.append(offset)
        block_indices.append(len(block_offsets) - 1)

    blocks = np.zeros((len(block_offsets), _FIELD_COUNT, LANE_COUNT), np.int64)
    blocks[:, _OFFSET, 0] = block_offsets
    blocks[:, _KEY] = MAX_KEY_COST << 6  # An unused lane has no mask bit and never has a valid key.
    lanes = offsets - blocks[block_indices, _OFFSET, 0]
    blocks[block_indices, _GAIN, lanes] = gains
    blocks[block_indices, _BIT, lanes] = 1 << bits
    costs = neighborhood.gains[0] - gains
    blocks[block_indices, _KEY, lanes] = np.minimum(costs, MAX_KEY_COST) << 6 | bits
    return BlockTable(blocks, np.array([*starts, len(blocks)]))


@intrinsic
def find_offsets_below(
    _context: Any, prices: Any, center: Any, blocks: Any, start: Any, stop: Any, limit: Any
) -> Any:
    """Find the offsets of a group for which `prices[center + offset] - gain < limit`.

    It can be called only from a kernel.

    Args:
        prices: The contiguous int64 price of each node.
        center: The node at the center of the neighborhood.
        blocks: `BlockTable.blocks`.
        start: The index of the group's first block.
        stop: The index after its last block.
        limit: The exclusive upper bound.

    Returns:
        A uint64 whose bit i is set if the group's i-th offset satisfies the condition.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        limits = broadcast(builder, arguments[5], LANE_COUNT)

        def update_mask(mask: ir.Value, block_prices: ir.Value, load_field: Callable) -> ir.Value:
            reduced_costs = builder.sub(block_prices, load_field(_GAIN))
            is_below = builder.sext(builder.icmp_signed("<", reduced_costs, limits), _VECTOR)
            return builder.or_(mask, builder.and_(is_below, load_field(_BIT)))

        return _reduce_blocks(context, builder, signature, arguments, 0, update_mask, "or")

    index = types.int64
    return types.uint64(prices, index, blocks, index, index, types.int64), generate_code


@intrinsic
def find_min_key(
    _context: Any, prices: Any, center: Any, blocks: Any, start: Any, stop: Any
) -> Any:
    """Find the first offset of a group with the minimum `prices[center + offset] + cost`.

    It can be called only from a kernel. The arguments are those of `find_offsets_below`.

    Returns:
        The int64 key `total << 6 | i`, where `total` is that minimum and i is the offset's index in
        the group. The key is valid only if `total < MAX_KEY_COST`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        def update_key(key: ir.Value, block_prices: ir.Value, load_field: Callable) -> ir.Value:
            clamped = select_vector(
                builder, "<", block_prices, broadcast(builder, _INT64(MAX_KEY_COST), LANE_COUNT)
            )
            shifted = builder.shl(clamped, broadcast(builder, _INT64(6), LANE_COUNT))
            return select_vector(builder, "<", key, builder.add(shifted, load_field(_KEY)))

        return _reduce_blocks(context, builder, signature, arguments, 2**63 - 1, update_key, "smin")

    index = types.int64
    return types.int64(prices, index, blocks, index, index), generate_code


def _reduce_blocks(
    context: Any,
    builder: Any,
    signature: Any,
    arguments: Any,
    initial_value: int,
    update: Callable[[ir.Value, ir.Value, Callable], ir.Value],
    reduction: str,
) -> ir.Value:
    """Emit a loop that folds `update` over the blocks, and then reduces the lanes to a scalar."""
    prices, blocks = (
        context.make_array(signature.args[index])(context, builder, arguments[index]).data
        for index in (0, 2)
    )
    center_price = builder.gep(prices, [arguments[1]])

    def load_vector(pointer: ir.Value, offset: ir.Value) -> ir.Value:
        address = builder.bitcast(builder.gep(pointer, [offset]), _VECTOR.as_pointer())
        return builder.load(address, align=8)

    accumulator = cgutils.alloca_once_value(
        builder, broadcast(builder, _INT64(initial_value), LANE_COUNT)
    )
    with cgutils.for_range(builder, arguments[4], start=arguments[3], intp=_INT64) as loop:
        block = builder.gep(blocks, [builder.mul(loop.index, _INT64(_FIELD_COUNT * LANE_COUNT))])
        value = update(
            builder.load(accumulator),
            load_vector(center_price, builder.load(block)),
            lambda field: load_vector(block, _INT64(field * LANE_COUNT)),
        )
        builder.store(value, accumulator)
    return reduce_vector(builder, reduction, builder.load(accumulator))
