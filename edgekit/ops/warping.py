"""Geometric transforms of one-pixel-wide lines that neither break nor thicken them."""

import numpy as np
from numpy.typing import NDArray

from edgekit.ops.bits import Words, count_bits, find_lowest_bit
from edgekit.ops.jit import kernel, leaf_kernel
from edgekit.ops.thinning import Bits, count_padded_words, thin, thin_bits, unpack

# Adjacent output pixels whose sources are further apart than this lie across a discontinuity.
_MAX_SOURCE_DISTANCE = 12
_CHUNK_PIXELS = 62  # A word also holds the pixel on each side of a chunk.
_ONE = np.uint64(1)


def warp_lines(
    lines: NDArray[np.bool_], matrix: NDArray, size: tuple[int, int]
) -> NDArray[np.bool_]:
    """Apply an affine transform to one-pixel-wide lines.

    Resampling would break the lines into dots or double them. This function transforms the
    pixels as points, draws a segment between each pair of neighbors, and thins the result.

    Args:
        lines: bool (..., H, W).
        matrix: (2, 3). Pixel (x, y) moves to `matrix @ (x, y, 1)`.
        size: The width and height of the output.

    Returns:
        bool (..., height, width).
    """
    width, height = size
    planes = np.ascontiguousarray(lines).reshape(-1, *lines.shape[-2:])
    # Whole planes are packed, not rows, and a row's words are then read at any bit offset.
    packed = np.packbits(planes.reshape(-1), bitorder="little")
    words = np.zeros(len(packed) // 8 + 2, "<u8")
    words.view(np.uint8)[: len(packed)] = packed
    output = np.zeros((len(planes), *count_padded_words(height, width)), np.uint64)
    matrix = np.ascontiguousarray(matrix, np.float64)
    _warp_planes(words, planes.shape[1], planes.shape[2], matrix, height, width, output)
    return unpack(output, (height, width)).reshape(*lines.shape[:-2], height, width)


def remap_lines(lines: NDArray[np.bool_], sources: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Apply an arbitrary warp to one-pixel-wide lines.

    A line that passes between the sources of two adjacent output pixels is drawn on the nearer
    one, so no line is broken.

    Args:
        lines: bool (H, W).
        sources: int64 (height, width): each output pixel's flat index into `lines`, or -1.

    Returns:
        bool (height, width).

    Raises:
        ValueError: If `sources` is not a 2-D array of indices into `lines`.
    """
    if sources.ndim != 2 or sources.max(initial=-1) >= lines.size:
        raise ValueError(f"sources must be a 2-D array of flat indices below {lines.size}.")
    return thin(_draw_crossings(np.ascontiguousarray(lines), np.ascontiguousarray(sources)))


@kernel
def _draw_crossings(lines: NDArray, sources: NDArray) -> NDArray:
    height, width = sources.shape
    output = np.zeros((height, width), np.bool_)
    for y in range(height):
        for x in range(width):
            if sources[y, x] < 0:
                continue
            row, column = divmod(sources[y, x], lines.shape[1])
            output[y, x] |= lines[row, column]
            for next_y, next_x in ((y + 1, x), (y, x + 1)):
                if next_y < height and next_x < width and sources[next_y, next_x] >= 0:
                    end_row, end_column = divmod(sources[next_y, next_x], lines.shape[1])
                    fraction = _find_crossing(lines, row, column, end_row, end_column)
                    output[y, x] |= 0 < fraction <= 0.5
                    output[next_y, next_x] |= fraction > 0.5
    for y in range(1, height - 1):  # Fill one-pixel holes, which thinning would keep as loops.
        for x in range(1, width - 1):
            output[y, x] |= (
                output[y - 1, x] & output[y + 1, x] & output[y, x - 1] & output[y, x + 1]
            )
    return output


@kernel
def _find_crossing(lines: NDArray, row: int, column: int, end_row: int, end_column: int) -> float:
    """Return the fraction of the path between two background pixels at which a line lies, or 0."""
    row_offset, column_offset = end_row - row, end_column - column
    # The path is 4-connected, since a diagonal step could pass through an 8-connected line.
    step_count = abs(row_offset) + abs(column_offset)
    if step_count > _MAX_SOURCE_DISTANCE or lines[row, column] or lines[end_row, end_column]:
        return 0.0
    for step in range(1, step_count):
        row_steps = (2 * step * abs(row_offset) + step_count) // (2 * step_count)
        y = row + row_steps * np.sign(row_offset)
        x = column + (step - row_steps) * np.sign(column_offset)
        if lines[y, x]:
            return step / step_count
    return 0.0


@leaf_kernel
def _find_visible_columns(
    matrix: NDArray, y: int, source_width: int, height: int, width: int
) -> tuple[int, int]:
    """Return the column range of source row `y` whose segments can intersect the output."""
    start, stop = 0.0, float(source_width)
    for axis, length in enumerate((width, height)):
        slope, intercept = matrix[axis, 0], matrix[axis, 1] * y + matrix[axis, 2]
        margin = 1 + abs(slope) + abs(matrix[axis, 1])
        low, high = -margin - intercept, length + margin - intercept
        if slope:
            start = max(start, min(low / slope, high / slope))
            stop = min(stop, max(low / slope, high / slope) + 1)
        elif not low <= 0 <= high:
            return 0, 0
    return (int(start), int(stop)) if start < stop else (0, 0)


@kernel
def _warp_planes(
    words: Words,
    source_height: int,
    source_width: int,
    matrix: NDArray,
    height: int,
    width: int,
    output: Bits,
) -> None:
    spans = np.empty((source_height, 2), np.int64)
    for y in range(source_height):
        spans[y] = _find_visible_columns(matrix, y, source_width, height, width)
    # A pixel starts at most two segments, and one more entry is written speculatively.
    segments = np.empty((4, 2 * count_bits(words) + 1), np.int32)
    for index in range(len(output)):
        first_bit = index * source_height * source_width
        count = _list_segments(words, first_bit, source_width, spans, segments)
        _transform_points(matrix, segments[0, :count], segments[1, :count])
        _transform_points(matrix, segments[2, :count], segments[3, :count])
        _draw_segments(segments, count, height, width, output[index])
        thin_bits(output[index])


@leaf_kernel
def _list_segments(words: Words, first_bit: int, width: int, spans: NDArray, out: NDArray) -> int:
    """Write (x, y, end x, end y) for the neighboring pixels in `spans`, and return their number.

    An isolated pixel is a segment of length 0. Branches on sparse pixels are mispredicted, so
    every candidate segment is written, and the count advances only past the real ones.
    """
    count = np.uint64(0)
    for y in range(len(spans)):
        for left in range(spans[y, 0], spans[y, 1], _CHUNK_PIXELS):
            # Bit b of both words is column `left - 1 + b`.
            row = _read_row(words, first_bit + y * width, left - 1, width)
            below = np.uint64(0)
            if y + 1 < len(spans):
                below = _read_row(words, first_bit + (y + 1) * width, left - 1, width)
            # A diagonal next to a corner pixel would close a triangle, and enlarging that would
            # leave a hole.
            east, south_west = row >> _ONE, below << _ONE & ~(below | row << _ONE)
            south_east = below >> _ONE & ~(below | east)
            remaining = (
                row & ((_ONE << np.uint64(min(spans[y, 1] - left, _CHUNK_PIXELS))) - _ONE) << _ONE
            )
            while remaining:
                bit = np.uint64(find_lowest_bit(remaining))
                remaining &= remaining - _ONE
                x = left - 1 + np.int64(bit)
                # East excludes south-east, and south excludes south-west.
                has_first = (east | south_east) >> bit & _ONE
                has_second = (below | south_west) >> bit & _ONE
                out[0, count], out[2, count] = x, x + np.int64(has_first)
                out[1, count], out[3, count] = y, y + np.int64(south_east >> bit & _ONE)
                count += has_first | has_second ^ _ONE
                out[0, count], out[2, count] = x, x - np.int64(south_west >> bit & _ONE)
                out[1, count], out[3, count] = y, y + 1
                count += has_second
    return int(count)


@leaf_kernel
def _read_row(words: Words, row_bit: int, column: int, width: int) -> np.uint64:
    """Return 64 pixels of a row from `column`, which may be -1. Those outside the row are 0."""
    start = max(column, 0)
    index, shift = np.uint64(row_bit + start) >> np.uint64(6), np.uint64(row_bit + start & 63)
    word = words[index] >> shift | words[index + _ONE] << _ONE << np.uint64(63) - shift
    word &= ~np.uint64(0) >> np.uint64(max(start + 64 - width, 0))
    return word << np.uint64(start - column)


@leaf_kernel
def _transform_points(matrix: NDArray, xs: NDArray[np.int32], ys: NDArray[np.int32]) -> None:
    """Transform the points in place, and round them to pixels."""
    xx, xy, x_shift = matrix[0, 0], matrix[0, 1], matrix[0, 2]
    yx, yy, y_shift = matrix[1, 0], matrix[1, 1], matrix[1, 2]
    for index in range(len(xs)):
        x, y = xs[index], ys[index]
        xs[index] = np.int32(np.floor(xx * x + xy * y + x_shift + 0.5))
        ys[index] = np.int32(np.floor(yx * x + yy * y + y_shift + 0.5))


@leaf_kernel
def _draw_segments(segments: NDArray, count: int, height: int, width: int, output: Bits) -> None:
    """Draw all end points, then the inner points of the few segments that have any."""
    long_count = np.uint64(0)
    for index in range(count):
        x, y = segments[0, index], segments[1, index]
        end_x, end_y = segments[2, index], segments[3, index]
        _set_pixel(output, height, width, y, x)
        _set_pixel(output, height, width, end_y, end_x)
        segments[0, long_count], segments[1, long_count] = x, y
        segments[2, long_count], segments[3, long_count] = end_x - x, end_y - y
        long_count += np.uint64(max(abs(end_x - x), abs(end_y - y)) > 1)
    for index in range(np.int64(long_count)):
        column_offset, row_offset = segments[2, index], segments[3, index]
        step_count = max(abs(row_offset), abs(column_offset))
        for step in range(1, step_count):
            row = segments[1, index] + round(row_offset * step / step_count)
            column = segments[0, index] + round(column_offset * step / step_count)
            _set_pixel(output, height, width, row, column)


@leaf_kernel
def _set_pixel(output: Bits, height: int, width: int, row: int, column: int) -> None:
    if np.uint32(row) < np.uint32(height) and np.uint32(column) < np.uint32(width):
        bit = _ONE << np.uint64(column & 63)
        output[np.uint32(1 + (column >> 6)), np.uint32(1 + row)] |= bit
