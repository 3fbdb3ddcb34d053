"""Joining the regions of overlapping windows to the regions of a whole scene."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from edgekit.geometry.watershed import LabelImage, label_components


class _Side(NamedTuple):
    """The outermost pixels on one side of a core."""

    ids: NDArray[np.int64]
    continues: NDArray[np.bool_]
    """Whether the window assigned the next pixel outside the core to the same region."""


class RegionStitcher:
    """Receives the windows of a scene in row-major order, and finds the parts of each region.

    A part is a connected piece of a region within one core. Two parts in adjacent cores are joined
    if either window saw one region along most of their common border. A window's border therefore
    never separates regions by itself.

    Attributes:
        part_count: The number of parts so far. Their ids count from 1.
    """

    def __init__(self) -> None:
        self.part_count = 0
        self._groups = DisjointSet()  # Only the parts on a core's border are members.
        self._bottom_sides: dict[int, _Side] = {}
        self._right_side: _Side | None = None

    def add_window(
        self, regions: LabelImage, core: tuple[slice, slice], first_column: int
    ) -> LabelImage:
        """Add the regions of the next window.

        Args:
            regions: (H, W), with 0 at pixels of no region.
            core: The rows and columns of `regions` that belong to this window.
            first_column: The scene's column at which the core starts.

        Returns:
            The core's parts, numbered from 1. Adding the earlier `part_count` gives their ids.
        """
        parts, (rows, columns) = label_components(regions[core]), core
        padded = np.pad(regions, 1)

        def read_side(row: int | slice, column: int | slice, dy: int, dx: int) -> _Side:
            shifted = padded[1 + dy :, 1 + dx :][rows, columns]
            ids = parts[row, column].astype(np.int64)
            continues = regions[core][row, column] == shifted[row, column]
            return _Side(np.where(ids, ids + self.part_count, 0), continues)

        full = slice(None)
        if above := self._bottom_sides.get(first_column):
            self._join_sides(above, read_side(0, full, -1, 0))
        if first_column and self._right_side:
            self._join_sides(self._right_side, read_side(full, 0, 0, -1))
        self._bottom_sides[first_column] = read_side(-1, full, 1, 0)
        self._right_side = read_side(full, -1, 0, 1)
        self.part_count += int(parts.max())
        return parts

    def find_region(self, part_id: int) -> int:
        """Return the id of the part that currently represents the region of `part_id`."""
        return self._groups[part_id] if part_id in self._groups else part_id

    def find_open_regions(self) -> set[int]:
        """At the end of a row of windows, return the regions that the next row may extend."""
        part_ids = np.concatenate([side.ids for side in self._bottom_sides.values()])
        return set(map(self.find_region, np.unique(part_ids).tolist()))

    def number_regions(self) -> NDArray[np.int32]:
        """Return the table from each part's id to its region's, which count from 1 without gaps."""
        first_parts = np.arange(self.part_count + 1)
        for group in self._groups.subsets():
            first_parts[list(group)] = min(group)
        return np.unique(first_parts, return_inverse=True)[1].astype(np.int32)

    def _join_sides(self, first: _Side, second: _Side) -> None:
        pairs, indices, lengths = np.unique(
            [first.ids, second.ids], axis=1, return_inverse=True, return_counts=True
        )
        votes = np.bincount(indices.ravel(), first.continues | second.continues)
        for pair in pairs.T[(2 * votes > lengths) & pairs.all(axis=0)].tolist():
            for part_id in pair:
                self._groups.add(part_id)
            self._groups.merge(*pair)
