"""Temporary storage of adjacent tiles on disk, from which any window can be assembled."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgekit.inference.scenes.windows import offset_box
from edgekit.io.scenes.reading import Box


class TileStore:
    """Stores arrays (..., h, w) by their position in a scene.

    Args:
        directory: An empty directory, which the caller deletes.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._indices = directory, count()
        self._tiles: list[tuple[Box, list[Path]]] = []

    def add_tile(self, box: Box, arrays: Sequence[NDArray]) -> None:
        """Store the `arrays` of `box`. Tiles that are read together must agree in dtype."""
        paths = [self._directory / f"{next(self._indices)}.npy" for _ in arrays]
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, np.ascontiguousarray(array))
        self._tiles.append((box, paths))

    def read_window(self, box: Box) -> list[NDArray]:
        """Assemble each of the arrays for `box`, which the stored tiles must cover."""
        size = [span.stop - span.start for span in box]
        arrays: list[NDArray] = []
        for tile, paths in self._tiles:
            rows, columns = overlap = (_intersect(box[0], tile[0]), _intersect(box[1], tile[1]))
            if rows.start >= rows.stop or columns.start >= columns.stop:
                continue
            sources = [np.load(path, mmap_mode="r") for path in paths]
            arrays = arrays or [np.empty((*x.shape[:-2], *size), x.dtype) for x in sources]
            for array, source in zip(arrays, sources, strict=True):
                array[..., *offset_box(overlap, box)] = source[..., *offset_box(overlap, tile)]
        return arrays

    def delete_tiles_above(self, row: int) -> None:
        """Delete the tiles that end before `row`."""
        while self._tiles and self._tiles[0][0][0].stop <= row:
            for path in self._tiles.pop(0)[1]:
                path.unlink()


def _intersect(first: slice, second: slice) -> slice:
    return slice(max(first.start, second.start), min(first.stop, second.stop))
