"""Guo and Hall's two-pass thinning, on 64 pixels at a time.

The result equals that of MATLAB's `bwmorph(mask, "thin", inf)` and of `skimage.morphology.thin`.
"""

import numpy as np
from numpy.typing import NDArray

from edgekit.ops.jit import kernel, leaf_kernel

Bits = NDArray[np.uint64]
"""A mask as (strips, rows): bit b of `bits[1 + s, 1 + y]` is the pixel (y, 64 s + b).

The words around the mask are 0. A strip's rows are contiguous, so loops over them vectorize.
"""

TILE_ROWS = 32
"""The rows of a strip that are processed or skipped together."""

_ONE, _LAST_BIT = np.uint64(1), np.uint64(63)


def thin(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Thin every component of a mask to lines that are one pixel wide.

    Args:
        mask: bool (H, W).

    Returns:
        A new bool (H, W) array.

    >>> thin(np.ones((3, 5), bool)).astype(int).tolist()
    [[0, 0, 0, 0, 0], [0, 1, 1, 1, 0], [0, 0, 0, 0, 0]]
    """
    bits = pack(mask)
    thin_bits(bits)
    return unpack(bits, mask.shape)


def count_padded_words(height: int, width: int) -> tuple[int, int]:
    """Return the shape of the `Bits` that hold a mask of `height` x `width` pixels."""
    return -(-width // 64) + 2, -(-height // TILE_ROWS) * TILE_ROWS + 2


def pack(mask: NDArray[np.bool_]) -> Bits:
    """Convert a bool (H, W) mask to `Bits`."""
    strip_count, row_count = count_padded_words(*mask.shape)
    padded = np.zeros((row_count, 8 * strip_count), np.uint8)
    packed = np.packbits(np.asarray(mask, bool), axis=1, bitorder="little")
    padded[1 : 1 + len(mask), 8 : 8 + packed.shape[1]] = packed
    return np.ascontiguousarray(padded.view("<u8").T)


def unpack(bits: Bits, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Convert `Bits`, with any leading axes, to bool masks of `shape` (H, W)."""
    height, width = shape
    packed = np.ascontiguousarray(bits[..., 1:, 1 : 1 + height].swapaxes(-1, -2)).view(np.uint8)
    return np.unpackbits(packed, axis=-1, count=width, bitorder="little").view(bool)


@kernel
def thin_bits(bits: Bits) -> None:
    """Thin `bits` in place. A pass visits only the tiles in or next to a recent removal."""
    strip_count, tile_count = bits.shape[0] - 2, bits.shape[1] // TILE_ROWS
    removals = np.empty_like(bits)
    # The last pass that changed each tile's neighborhood. The next two passes apply both rules.
    last_change = np.zeros((strip_count + 2, tile_count + 2), np.int64)
    for strip in range(1, strip_count + 1):
        for tile in range(tile_count):
            if _is_tile_empty(bits, strip, tile * TILE_ROWS):
                last_change[strip, tile + 1] = -2
    changed_tiles = np.empty((strip_count * tile_count, 2), np.int64)
    current_pass = last_changing_pass = 0
    while current_pass - last_changing_pass < 2:
        current_pass += 1
        is_odd_pass, changed_count = current_pass % 2 == 1, 0
        for strip in range(1, strip_count + 1):
            for tile in range(tile_count):
                if current_pass - last_change[strip, tile + 1] <= 2:
                    changed_tiles[changed_count] = strip, tile
                    top_row = tile * TILE_ROWS
                    changed_count += _find_removals(bits, removals, strip, top_row, is_odd_pass)
        for index in range(changed_count):
            strip, tile = changed_tiles[index, 0], changed_tiles[index, 1]
            top = np.uint32(tile * TILE_ROWS)
            changed_columns = np.uint64(0)
            for row in range(TILE_ROWS):
                bits[strip, top + row + 1] ^= removals[strip, top + row + 1]
                changed_columns |= removals[strip, top + row + 1]
            first_strip = strip - np.int64(changed_columns & _ONE)
            last_strip = strip + np.int64(changed_columns >> _LAST_BIT)
            for affected_strip in range(first_strip, last_strip + 1):
                last_change[affected_strip, tile + 1] = current_pass
                if removals[strip, top + 1]:
                    last_change[affected_strip, tile] = current_pass
                if removals[strip, top + TILE_ROWS]:
                    last_change[affected_strip, tile + 2] = current_pass
            last_changing_pass = current_pass


@kernel
def drop_isolated_bits(bits: Bits) -> None:
    """Clear, in place, each pixel of `bits` that has no 8-connected neighbor."""
    for strip in range(1, bits.shape[0] - 1):
        for row_above in range(bits.shape[1] - 2):
            e, ne, n, nw, w, sw, s, se = _get_neighbors(bits, strip, row_above)
            bits[strip, row_above + 1] &= e | ne | n | nw | w | sw | s | se


@leaf_kernel
def _is_tile_empty(bits: Bits, strip: int, top_row: int) -> bool:
    union = np.uint64(0)
    for row in range(TILE_ROWS):
        union |= bits[strip, np.uint32(top_row) + row + 1]
    return not union


@leaf_kernel
def _find_removals(bits: Bits, removals: Bits, strip: int, top_row: int, is_odd_pass: bool) -> bool:
    """Write the pixels that this pass removes from a tile to `removals`. Return True if any."""
    all_removed = np.uint64(0)
    for row in range(TILE_ROWS):
        row_above = np.uint32(top_row) + row  # An unsigned index skips numba's wraparound check.
        e, ne, n, nw, w, sw, s, se = _get_neighbors(bits, strip, row_above)
        has_one_run, has_two_runs = _count_up_to_two(
            ~e & (ne | n), ~n & (nw | w), ~w & (sw | s), ~s & (se | e)
        )
        a, b, c, d = e | ne, n | nw, w | sw, s | se
        p, q, r, t = ne | n, nw | w, sw | s, se | e
        is_not_endpoint = _count_up_to_two(a, b, c, d)[1] & _count_up_to_two(p, q, r, t)[1]
        is_enclosed = a & b & c & d & p & q & r & t
        is_deferred = (ne | n | ~se) & e if is_odd_pass else (sw | s | ~nw) & w
        is_required = has_two_runs | is_enclosed | is_deferred
        removed = bits[strip, row_above + 1] & has_one_run & is_not_endpoint & ~is_required
        removals[strip, row_above + 1] = removed
        all_removed |= removed
    return bool(all_removed)


@kernel
def _get_neighbors(bits: Bits, strip: int, row_above: int | np.integer) -> tuple[np.uint64, ...]:
    """Return the 8 neighbor words of the row below `row_above`, counterclockwise from the east."""
    nw, n, ne = _get_shifted_words(bits, strip, row_above)
    w, _, e = _get_shifted_words(bits, strip, row_above + 1)
    sw, s, se = _get_shifted_words(bits, strip, row_above + 2)
    return e, ne, n, nw, w, sw, s, se


@kernel
def _get_shifted_words(bits: Bits, strip: int, row: int | np.integer) -> tuple[np.uint64, ...]:
    """Return a word's west neighbors, the word itself, and its east neighbors."""
    word = bits[strip, row]
    west = word << _ONE | bits[strip - 1, row] >> _LAST_BIT
    east = word >> _ONE | bits[strip + 1, row] << _LAST_BIT
    return west, word, east


@kernel
def _count_up_to_two(
    a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64
) -> tuple[np.uint64, np.uint64]:
    """Return the bits that are set in at least one word, and those set in at least two."""
    return a | b | c | d, a & b | c & d | (a | b) & (c | d)
