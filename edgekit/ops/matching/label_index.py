"""A spatial index of the labels, with a SIMD scan for the edges that can shorten a path.

The padded image is divided into horizontal *bands* that are as high as the matching radius. Each
band lists, from left to right, the labels in it and in the two adjacent bands. The labels near a
pixel are therefore one contiguous slice of *entries*. An entry holds a copy of its label's price
and distance, so that the scan needs only vector loads.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numpy.typing import NDArray

from edgekit.ops.intrinsics import (
    VECTOR_LENGTH,
    broadcast,
    convert_to_bit_mask,
    intrinsic,
    load_vector,
    select_vector,
)
from edgekit.ops.jit import kernel, leaf_kernel
from edgekit.ops.matching.neighbors import IntArray, Neighborhood, Nodes

COST_UNIT = 100
"""The cost of a Euclidean distance of one pixel, as in the reference implementation."""

_COPY_COUNT = 3
# Slightly below the exact value, so that rounding errors in float32 never hide an edge.
_SQUARED_COST_UNIT = COST_UNIT**2 * (1 - 1e-6)

type Costs = NDArray[np.signedinteger]
"""int32 where the values are known to fit, because it halves the time of a scan, or else int64."""


NO_EDGE = -1
"""The cost of an edge that does not exist, and of the pair of an unmatched label."""
_RECORD_DTYPE = np.dtype(  # What a search needs of one label, in half a cache line.
    [
        ("entries", np.uint32, _COPY_COUNT),
        ("partner_row", np.int32),
        ("partner_column", np.int32),
        ("cost", np.int32),  # Of its pair.
        ("position", np.uint32),  # In the frontier.
        ("parent", np.uint32),  # The label whose partner precedes it on the shortest path.
    ]
)


class LabelIndex(NamedTuple):
    """The entries of all bands. The arrays by entry are padded for a last vector load."""

    band_offsets: Nodes  # By row, the index in `starts` of its band's column 0.
    starts: Nodes  # By band and column, the first entry.
    records: NDArray  # By label.
    labels: Nodes
    rows: NDArray[np.int32]
    columns: NDArray[np.int32]
    prices: Costs
    distances: Costs  # Negative for the labels that a search has reached, otherwise 0.
    entry_groups: IntArray  # A buffer for a scan's results: a first entry and a mask in each.


@kernel
def make_label_index(label_nodes: Nodes, neighborhood: Neighborhood, dtype: np.dtype) -> LabelIndex:
    """Build the index of `label_nodes`, as `find_label_nodes` returns them, by counting sort."""
    stride, band_height = neighborhood.stride, max(neighborhood.row_radius, 1)
    row_count = neighborhood.node_count // stride
    band_offsets = ((np.arange(row_count) // band_height + 1) * stride).astype(np.uint32)
    starts = np.zeros(band_offsets[-1] + 2 * stride + 2, np.uint32)
    for node in label_nodes[1:]:
        row, column = locate_node(node, stride)
        for copy in range(_COPY_COUNT):
            starts[band_offsets[row] + (copy - 1) * stride + column + 2] += 1
    entry_count = 0
    for index in range(len(starts)):
        entry_count += starts[index]
        starts[index] = entry_count

    records = np.zeros(len(label_nodes), _RECORD_DTYPE)
    length = entry_count + VECTOR_LENGTH
    labels = np.zeros(length, np.uint32)
    rows, columns = np.zeros(length, np.int32), np.zeros(length, np.int32)
    for label in range(1, len(label_nodes)):
        row, column = locate_node(label_nodes[label], stride)
        records[label].cost = NO_EDGE
        for copy in range(_COPY_COUNT):
            cursor = band_offsets[row] + (copy - 1) * stride + column + 1
            entry = records[label].entries[copy] = starts[cursor]
            starts[cursor] += 1
            labels[entry], rows[entry], columns[entry] = label, row, column
    prices, distances = np.zeros(length, dtype), np.zeros(length, dtype)
    groups = np.empty(length // VECTOR_LENGTH + 1, np.int64)
    return LabelIndex(
        band_offsets, starts, records, labels, rows, columns, prices, distances, groups
    )


@leaf_kernel
def locate_node(node: int, stride: int) -> tuple[int, int]:
    """Return the row and the column of `node` in the padded image."""
    row, column = divmod(np.uint32(node - 1), np.uint32(stride))
    return np.int32(row), np.int32(column)  # type: ignore[return-value]


@leaf_kernel
def get_entry_range(index: LabelIndex, row: int, column: int, radius: int) -> tuple[int, int]:
    """Return the bounds of the entries within `radius` columns of a pixel, in its band."""
    cell = index.band_offsets[np.uint32(row)] + column
    start, stop = index.starts[np.uint32(cell - radius)], index.starts[np.uint32(cell + radius + 1)]
    return np.int64(start), np.int64(stop)  # type: ignore[return-value]


@leaf_kernel
def set_entries(values: Costs, record: np.record, value: int) -> None:
    """Write `value` to each of the entries of a label's `record` in `values`."""
    first, second, third = record.entries[0], record.entries[1], record.entries[2]
    values[first] = values[second] = values[third] = value


def make_cost_table(neighborhood: Neighborhood) -> NDArray[np.int32]:
    """Return the cost of each absolute (row, column) offset, or `NO_EDGE` beyond the radius."""
    # `find_close_entries` may select a label that is one row beyond the radius.
    table = np.full(
        (neighborhood.row_radius + 2, neighborhood.column_radius + 1), NO_EDGE, np.int32
    )
    rows, columns = np.divmod(
        neighborhood.offsets + neighborhood.column_radius, neighborhood.stride
    )
    costs = neighborhood.gains[0] - neighborhood.gains
    table[np.abs(rows), np.abs(columns - neighborhood.column_radius)] = costs
    return table


@leaf_kernel
def get_cost(
    cost_table: NDArray[np.int32], index: LabelIndex, entry: np.uint32, row: int, column: int
) -> int:
    """Return the cost of the edge from `entry` to the pixel at (`row`, `column`), or `NO_EDGE`."""
    row_offset, column_offset = index.rows[entry] - row, index.columns[entry] - column
    return cost_table[np.uint32(abs(row_offset)), np.uint32(abs(column_offset))]


@leaf_kernel
def set_partner(
    record: np.record, cost_table: NDArray[np.int32], index: LabelIndex, row: int, column: int
) -> None:
    """Store in a label's `record` that it is matched to the pixel at (`row`, `column`)."""
    record.partner_row, record.partner_column = row, column
    record.cost = get_cost(cost_table, index, record.entries[0], row, column)


@intrinsic
def find_close_entries(
    _context: Any,
    rows: Any,
    columns: Any,
    prices: Any,
    distances: Any,
    start: Any,
    row: Any,
    column: Any,
    max_distance: Any,
    bounds: Any,
) -> Any:
    """Find the entries to which the edge from a pixel may shorten a path.

    With the cost of the edge from the pixel at (`row`, `column`), an entry qualifies if
    `bounds[0] + cost < min(min(distance, max_distance) - price, bounds[1])`. Squares are
    compared instead of costs, so a few entries that miss the condition may be included.

    Returns:
        An int64 whose bit i is set if entry `start + i` qualifies, for i < `VECTOR_LENGTH`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        float_type = ir.FloatType()
        float_vector, int_vector = (
            ir.VectorType(element, VECTOR_LENGTH) for element in (float_type, ir.IntType(32))
        )
        entry_rows, entry_columns, entry_prices, entry_distances = (
            load_vector(context, builder, array_type, array, arguments[4])
            for array_type, array in zip(signature.args[:4], arguments[:4], strict=True)
        )
        pixel_rows, pixel_columns, max_distances, lower_bounds, upper_bounds = (
            broadcast(builder, value)
            for value in (*arguments[5:8], *cgutils.unpack_tuple(builder, arguments[8]))
        )

        def square(values: ir.Value) -> ir.Value:
            return builder.fmul(values, values, flags=["contract"])

        squared_distances = builder.fadd(
            square(builder.sitofp(builder.sub(entry_rows, pixel_rows), float_vector)),
            square(builder.sitofp(builder.sub(entry_columns, pixel_columns), float_vector)),
            flags=["contract"],
        )
        limits = select_vector(builder, "<", entry_distances, max_distances)
        limits = select_vector(builder, "<", builder.sub(limits, entry_prices), upper_bounds)
        limits = builder.sub(select_vector(builder, ">", limits, lower_bounds), lower_bounds)
        limits = builder.sitofp(builder.trunc(limits, int_vector), float_vector)
        # A cost is rounded to the nearest integer, so it is below a limit if it was 0.5 below.
        scale = _SQUARED_COST_UNIT**-0.5
        radii = builder.fsub(
            builder.fmul(limits, broadcast(builder, float_type(scale)), flags=["contract"]),
            broadcast(builder, float_type(0.5 * scale)),
            flags=["contract"],
        )
        is_close = builder.fcmp_ordered("<", squared_distances, square(radii))
        return convert_to_bit_mask(builder, is_close)

    scalar_types = types.int64, types.int32, types.int32, prices.dtype
    bounds = types.UniTuple(prices.dtype, 2)
    return types.int64(rows, columns, prices, distances, *scalar_types, bounds), generate_code
