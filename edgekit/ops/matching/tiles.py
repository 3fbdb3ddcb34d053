"""A two-level bitset of pixels, with a fast query for any member within a radius.

A *tile* is a block of 8 x 8 pixels in one 64-bit word. A pixel's *tiled index* is 64 times its
tile's index plus its bit. The second level has one bit per non-empty tile, so that a query skips
empty tiles.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgekit.ops.bits import Words, find_lowest_bit
from edgekit.ops.jit import kernel, leaf_kernel
from edgekit.ops.matching.neighbors import Neighborhood

type TiledIndex = int | np.int64

_ONE = np.uint64(1)


class TileGrid(NamedTuple):
    """The tiling of a padded image, and the neighborhood as a bit mask for each tile."""

    row_shift: int  # A row has 2 ** row_shift tiles.
    tile_count: int
    row_radius: int  # The neighborhood's radius, in tiles.
    column_radius: int
    masks: Words  # Indexed by the center pixel's bit, then by the tile's relative row and column.


class PixelSet(NamedTuple):
    """A set of tiled indices."""

    tiles: Words  # One bit per pixel.
    occupied: Words  # One bit per tile.


def make_tile_grid(neighborhood: Neighborhood) -> TileGrid:
    """Build the tiling and the query masks for `neighborhood`."""
    stride, padding = neighborhood.stride, neighborhood.column_radius
    row_radius, column_radius = -(-neighborhood.row_radius // 8), -(-padding // 8)
    footprint = np.zeros((16 * row_radius + 15, 16 * column_radius + 15), bool)
    dy, padded_dx = np.divmod(neighborhood.offsets + padding, stride)
    footprint[dy + 8 * row_radius + 7, padded_dx - padding + 8 * column_radius + 7] = True
    window_shape = 16 * row_radius + 8, 16 * column_radius + 8
    windows = sliding_window_view(footprint, window_shape)[::-1, ::-1]
    tile_masks = windows.reshape(64, 2 * row_radius + 1, 8, 2 * column_radius + 1, 8).swapaxes(2, 3)
    mask_bytes = np.ascontiguousarray(np.packbits(tile_masks, axis=4, bitorder="little")[..., 0])
    row_shift = int(stride // 8 + 3).bit_length()
    tile_count = (neighborhood.node_count // stride // 8 + 4) << row_shift
    masks = mask_bytes.view("<u8")[..., 0]
    return TileGrid(row_shift, tile_count, row_radius, column_radius, masks)


@leaf_kernel
def to_tiled_index(node: int, neighborhood: Neighborhood, grid: TileGrid) -> int:
    """Convert a node to its tiled index, which is never 0, because 0 means "unmatched"."""
    y, x = divmod(np.uint32(node - 1), np.uint32(neighborhood.stride))
    row = y + 8 * grid.row_radius - neighborhood.row_radius + 8
    column = x + 8 * grid.column_radius - neighborhood.column_radius
    tile = (row >> 3 << grid.row_shift) + (column >> 3)
    return np.int64((tile << 6) + (row & 7) * 8 + (column & 7))  # type: ignore[return-value]


@leaf_kernel
def from_tiled_index(index: TiledIndex, neighborhood: Neighborhood, grid: TileGrid) -> TiledIndex:
    """Convert a tiled index back to its node."""
    tile_row, tile_column = divmod(index >> 6, 1 << grid.row_shift)
    y = 8 * (tile_row - grid.row_radius - 1) + (index >> 3 & 7) + neighborhood.row_radius
    x = 8 * (tile_column - grid.column_radius) + (index & 7) + neighborhood.column_radius
    return 1 + y * neighborhood.stride + x


@kernel
def make_pixel_set(grid: TileGrid) -> PixelSet:
    """Allocate an empty set."""
    tile_count = grid.tile_count
    return PixelSet(np.zeros(tile_count, np.uint64), np.zeros(tile_count // 64 + 2, np.uint64))


@leaf_kernel
def add_pixel(pixels: PixelSet, index: TiledIndex) -> None:
    """Add `index` to `pixels`."""
    tile = np.uint32(index >> 6)
    pixels.tiles[tile] |= _ONE << np.uint64(index & 63)
    pixels.occupied[tile >> 6] |= _ONE << np.uint64(tile & 63)


@leaf_kernel
def remove_pixel(pixels: PixelSet, index: TiledIndex) -> None:
    """Remove `index` from `pixels` if it is a member."""
    tile = np.uint32(index >> 6)
    pixels.tiles[tile] &= ~(_ONE << np.uint64(index & 63))
    pixels.occupied[tile >> 6] &= ~(np.uint64(pixels.tiles[tile] == 0) << np.uint64(tile & 63))


@kernel
def find_reachable_tiles(pixels: PixelSet, grid: TileGrid) -> NDArray[np.bool_]:
    """Return, for each tile, whether it can hold a neighbor of a member of `pixels`."""
    is_reachable = np.zeros(grid.tile_count, np.bool_)
    for tile in np.flatnonzero(pixels.tiles):
        for row in range(-grid.row_radius, grid.row_radius + 1):
            center = tile + (row << grid.row_shift)
            is_reachable[center - grid.column_radius : center + grid.column_radius + 1] = True
    return is_reachable


@leaf_kernel
def find_neighbor(
    pixels: PixelSet, center: TiledIndex, grid: TileGrid, bottom_up: bool
) -> TiledIndex:
    """Return any member of `pixels` in the neighborhood of `center`, or 0 if there is none.

    Rows of tiles are scanned from the top, or from the bottom if `bottom_up` is true.
    """
    height, width = 2 * grid.row_radius + 1, 2 * grid.column_radius + 1
    top_left_tile = (center >> 6) - (grid.row_radius << grid.row_shift) - grid.column_radius
    masks = grid.masks[np.uint32(center & 63)]
    for step in range(height):
        row = height - 1 - step if bottom_up else step
        for left in range(0, width, 64):
            first_tile = top_left_tile + (row << grid.row_shift) + left
            word_index, shift = first_tile >> 6, np.uint64(first_tile & 63)
            occupied = pixels.occupied[np.uint32(word_index)] >> shift
            next_word = pixels.occupied[np.uint32(word_index + 1)]
            occupied |= next_word << _ONE << (np.uint64(63) - shift)  # A shift by 64 is undefined.
            if width - left < 64:
                occupied &= (_ONE << np.uint64(width - left)) - _ONE
            while occupied:
                column = find_lowest_bit(occupied)
                mask = masks[np.uint32(row), np.uint32(left + column)]
                members = pixels.tiles[np.uint32(first_tile + column)] & mask
                if members:
                    return (first_tile + column << 6) + find_lowest_bit(members)
                occupied &= occupied - _ONE
    return 0
