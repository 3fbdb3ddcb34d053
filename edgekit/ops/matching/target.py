"""The MatchED target of one image: the pixel that each labeled pixel is matched to."""

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.ops.bits import Words, count_bits, find_lowest_bit
from edgekit.ops.jit import kernel, leaf_kernel
from edgekit.ops.matching.assignment import (
    UNMATCHED,
    Partition,
    make_partition,
    make_search_buffers,
)
from edgekit.ops.matching.label_assignment import assign_labels
from edgekit.ops.matching.neighbors import (
    INFINITE_COST,
    PAIR_GAIN,
    IntArray,
    Neighborhood,
    Nodes,
    make_neighborhood,
)
from edgekit.ops.matching.simd import LANE_COUNT, BlockTable, make_block_table

type Distance = Literal["manhattan", "euclidean"]

_DISTANCE_FUNCTIONS: dict[str, Callable] = {
    "manhattan": lambda dy, dx: abs(dy) + abs(dx),
    "euclidean": np.hypot,
}
_thread_state = threading.local()


class _Graph(NamedTuple):
    """The part of a matching problem that depends only on the image shape and the settings."""

    neighborhood: Neighborhood
    block_table: BlockTable
    confidence_weight: float  # `alpha`, in the integer cost units of `neighborhood`.


def match_target_indices(
    confidence: NDArray[np.floating],
    packed_labels: NDArray[np.uint8],
    packed_valid: NDArray[np.uint8] | None,
    *,
    alpha: float,
    max_distance: float,
    min_confidence: float,
    distance: Distance = "manhattan",
) -> NDArray[np.int32]:
    """Match each annotator's labeled pixels one to one to nearby predicted pixels.

    Each matching has the maximum number of pairs and, among those, the minimum total of
    `distance - alpha * confidence`. The function releases the GIL and is thread-safe.

    Args:
        confidence: float32 or float64 (H, W), in [0, 1].
        packed_labels: uint8 (A, H, 8 * ceil(W / 64)): `np.packbits(axis=-1, bitorder="little")`
            of the label masks, whose rows are zero-padded to a multiple of 64.
        packed_valid: One (H, W) mask in the same packing, or None if all pixels are valid. Invalid
            pixels are neither labels nor candidates.
        alpha: The weight of the confidence in the cost, at least 0.
        max_distance: The maximum distance within a pair, in pixels.
        min_confidence: The minimum confidence of a candidate pixel.
        distance: The distance metric.

    Returns:
        int32 (N,), with one flat index `y * W + x` for each valid labeled pixel, ordered by
        annotator and then in row-major order: that of its matched pixel, or its own if it is
        unmatched. `np.bincount(indices, minlength=H * W) / A` is the target.

    Raises:
        ValueError: If a confidence is NaN or outside [0, 1], or another argument is invalid.
    """
    _validate_arguments(confidence, packed_labels, packed_valid, alpha, max_distance, distance)
    if not confidence.size:
        return np.empty(0, np.int32)
    graph = _build_graph(confidence.shape, float(alpha), float(max_distance), distance)
    if packed_valid is None:
        packed_valid = np.full(packed_labels.shape[1:], 255, np.uint8)
    indices, is_in_range = _match_annotators(
        np.ascontiguousarray(confidence),
        _view_as_words(packed_labels),
        _view_as_words(packed_valid),
        confidence.dtype.type(min_confidence),
        graph,
        _get_pixel_buffers(graph),
    )
    if not is_in_range:
        raise ValueError(
            f"confidence must be in [0, 1], got {confidence.min():g} to {confidence.max():g}."
        )
    return indices


def _validate_arguments(
    confidence: NDArray[np.floating],
    packed_labels: NDArray[np.uint8],
    packed_valid: NDArray[np.uint8] | None,
    alpha: float,
    max_distance: float,
    distance: str,
) -> None:
    if confidence.ndim != 2 or confidence.dtype not in (np.float32, np.float64):
        raise ValueError(
            "confidence must be float32 or float64 with shape (H, W), "
            f"got {confidence.dtype} with shape {confidence.shape}."
        )
    mask_shape = confidence.shape[0], 8 * math.ceil(confidence.shape[1] / 64)
    for name, mask, expected_shape in (
        ("packed_labels", packed_labels, (*packed_labels.shape[:1], *mask_shape)),
        ("packed_valid", packed_valid, mask_shape),
    ):
        if mask is not None and (mask.dtype != np.uint8 or mask.shape != expected_shape):
            raise ValueError(
                f"{name} must be uint8 with shape {expected_shape}, "
                f"got {mask.dtype} with shape {mask.shape}."
            )
    for name, value in ("alpha", alpha), ("max_distance", max_distance):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, got {value}.")
    if distance not in _DISTANCE_FUNCTIONS:
        raise ValueError(f"distance must be 'manhattan' or 'euclidean', got {distance!r}.")


def _view_as_words(packed_mask: NDArray[np.uint8]) -> Words:
    return np.ascontiguousarray(packed_mask).view("<u8")


@lru_cache(maxsize=8)
def _build_graph(
    shape: tuple[int, int], alpha: float, max_distance: float, distance: Distance
) -> _Graph:
    # Use the finest integer cost unit for which the total cost stays below `PAIR_GAIN`.
    max_total_cost = math.prod(shape) * (min(max_distance, sum(shape)) + alpha + 1)
    unit = 2.0 ** math.floor(math.log2(PAIR_GAIN / max_total_cost))
    neighborhood = make_neighborhood(shape, max_distance, _DISTANCE_FUNCTIONS[distance], unit)
    return _Graph(neighborhood, make_block_table(neighborhood), alpha * unit)


def _get_pixel_buffers(graph: _Graph) -> Partition:
    """Return this thread's pixel buffers, which are reused until `graph` changes."""
    if getattr(_thread_state, "graph", None) is not graph:
        node_count = graph.neighborhood.node_count + LANE_COUNT - 1
        _thread_state.pixels, _thread_state.graph = make_partition(node_count, INFINITE_COST), graph
    return _thread_state.pixels


@kernel
def _match_annotators(
    confidence: NDArray[np.floating],
    label_words: Words,
    valid_words: Words,
    min_confidence: np.floating,
    graph: _Graph,
    pixels: Partition,
) -> tuple[NDArray[np.int32], bool]:
    """Return the target indices, and whether all of `confidence` is in [0, 1]."""
    neighborhood, block_table, confidence_weight = graph
    if not _set_prices(pixels.prices, confidence, valid_words, min_confidence, graph):
        return np.empty(0, np.int32), False
    total_count = max_count = 0
    for annotator in range(len(label_words)):
        label_count = count_bits(label_words[annotator].ravel())
        total_count, max_count = total_count + label_count, max(max_count, label_count)
    indices, index_count = np.empty(total_count, np.int32), 0
    node_buffer = np.empty(max_count + 1, np.uint32)
    labels, search = make_partition(max_count + 1, 0), make_search_buffers(max_count + 1)

    width = confidence.shape[1]
    for annotator in range(len(label_words)):
        label_count = _unpack_labels(
            label_words[annotator], valid_words, width, neighborhood, node_buffer
        )
        label_nodes = node_buffer[: label_count + 1]
        assign_labels(
            1, label_count + 1, label_nodes, labels, pixels, neighborhood, block_table, search
        )
        for label in range(1, label_count + 1):
            partner = labels.partners[label]
            offset = np.uint32((partner or label_nodes[label]) - neighborhood.origin)
            y, x = divmod(offset, np.uint32(neighborhood.stride))
            indices[index_count] = y * width + x
            index_count += 1
            if partner:  # Only matched pixels need to be reset for the next annotator.
                pixels.prices[partner] = _compute_price(confidence[y, x], confidence_weight)
                pixels.partners[partner] = UNMATCHED
    return indices[:index_count], True


@leaf_kernel
def _compute_price(confidence: np.floating, confidence_weight: float) -> np.int64:
    """Compute `int(confidence_weight * (1 - confidence))`, which is in [0, 2 ** 59].

    It converts in two halves because AVX2 can vectorize a conversion to int32 but not to int64.
    """
    price = confidence_weight * (1.0 - confidence)
    high_bits = np.int32(price * 2.0**-30)
    return (np.int64(high_bits) << 30) + np.int32(price - high_bits * 2.0**30)


@leaf_kernel
def _set_prices(
    prices: IntArray,
    confidence: NDArray[np.floating],
    valid_words: Words,
    min_confidence: np.floating,
    graph: _Graph,
) -> bool:
    """Set each pixel's initial price, and return whether all of `confidence` is in [0, 1]."""
    height, width = confidence.shape
    neighborhood, _, confidence_weight = graph
    in_range_count = 0
    for y in range(height):
        row_prices = prices[neighborhood.origin + y * neighborhood.stride :]
        for x in range(width):
            value = confidence[y, x]
            in_range_count += (value >= 0) & (value <= 1)
            price = _compute_price(value, confidence_weight)
            row_prices[x] = price if value >= min_confidence else INFINITE_COST
        for column in range(valid_words.shape[1]):
            invalid_bits, word_prices = ~valid_words[y, column], row_prices[64 * column :]
            if invalid_bits:
                for bit in range(min(64, width - 64 * column)):
                    is_invalid = invalid_bits >> np.uint64(bit) & np.uint64(1)
                    word_prices[bit] = INFINITE_COST if is_invalid else word_prices[bit]
    return in_range_count == confidence.size


@leaf_kernel
def _unpack_labels(
    label_words: Words,
    valid_words: Words,
    width: int,
    neighborhood: Neighborhood,
    label_nodes: Nodes,
) -> int:
    """Write the nodes of the valid labeled pixels to `label_nodes[1:]`, and return their count."""
    label_count = 0
    for y in range(label_words.shape[0]):
        row_node = neighborhood.origin + y * neighborhood.stride
        for column in range(label_words.shape[1]):
            word = label_words[y, column] & valid_words[y, column]
            while word:
                x = 64 * column + find_lowest_bit(word)
                label_nodes[np.uint32(label_count + 1)] = row_node + x
                label_count += x < width  # Bits in the row padding are ignored.
                word &= word - np.uint64(1)
    return label_count
