"""Closed regions from a boundary map, as a hierarchy of nested partitions."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.config.regions import DEFAULT_REGION_LEVEL, check_region_level
from edgekit.errors import EdgekitError
from edgekit.geometry.merging import merge_basins
from edgekit.geometry.watershed import (
    LabelImage,
    find_basins,
    find_root,
    flood_labels,
    label_components,
)
from edgekit.ops.jit import kernel

_RANGE_TOLERANCE = 0.4 / 255  # Resampling can exceed [0, 1] by a rounding error.


@dataclass(frozen=True, eq=False)
class RegionHierarchy:
    """Nested partitions of an image. Each region is a union of the regions of any lower level.

    Attributes:
        basins: int32 (H, W), the finest partition, with the ids 1 to N.
        merges: int32 (N - 1, 2). Each row merges the regions that contain these two basins.
        levels: float64 (N - 1,), the ascending level in [0, 1] of each merge.
    """

    basins: LabelImage
    merges: NDArray[np.int32]
    levels: NDArray[np.float64]

    def cut(self, level: float) -> LabelImage:
        """Return the partition after all merges up to `level`.

        Args:
            level: From 0 to 1. A higher level gives fewer regions, and 1 gives a single one.

        Returns:
            int32 (H, W). Every pixel belongs to a 4-connected region, numbered from 1 without gaps.

        Raises:
            EdgekitError: If `level` is out of range.
        """
        return self.group_basins(level)[self.basins]

    def group_basins(self, level: float) -> NDArray[np.int32]:
        """Return the lookup table (N + 1,) from a basin's id to its region's id in `cut(level)`."""
        check_region_level(level)
        merge_count = np.searchsorted(self.levels, level, "right")
        return _group_basins(self.merges[:merge_count], len(self.merges) + 2)


def build_region_hierarchy(boundaries: ArrayLike) -> RegionHierarchy:
    """Compute the watershed of a boundary map, and merge its basins by their borders' strength.

    Args:
        boundaries: (H, W), high on boundaries, which may be thick or thin and may have gaps. It is
            bool, uint8 from 0 to 255, or of another type with values in [0, 1].

    Returns:
        The hierarchy, which can be cut at any level.

    Raises:
        EdgekitError: If `boundaries` has another shape or range, or contains NaN.
    """
    gray_levels = _convert_to_gray_levels(np.asarray(boundaries))
    basins = find_basins(gray_levels)
    return RegionHierarchy(basins, *merge_basins(basins, gray_levels))


def segment_regions(boundaries: ArrayLike, level: float = DEFAULT_REGION_LEVEL) -> LabelImage:
    """Partition an image into the closed regions of its boundary map.

    Args:
        boundaries: (H, W), as for `build_region_hierarchy`.
        level: From 0 to 1. Adjacent regions are merged unless their border is stronger than this.

    Returns:
        int32 (H, W). Every pixel belongs to a 4-connected region, numbered from 1 without gaps.

    Raises:
        EdgekitError: If `boundaries` is invalid, or `level` is out of range.

    >>> boundaries = np.zeros((64, 64))
    >>> boundaries[:, 30] = 0.9
    >>> segment_regions(boundaries)[0, [0, -1]].tolist()
    [1, 2]
    """
    check_region_level(level)
    return build_region_hierarchy(boundaries).cut(level)


def upscale_regions(
    regions: LabelImage, gray_levels: NDArray[np.uint8], size: tuple[int, ...]
) -> LabelImage:
    """Enlarge `regions` (h, w) to `size`, with borders on the ridges of `gray_levels` (h, w)."""
    padded = np.pad(regions, 1, mode="edge")
    neighbors = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    seeds = regions * np.logical_and.reduce([regions == neighbor for neighbor in neighbors])
    has_interior = np.bincount(seeds.ravel(), minlength=regions.max() + 1) > 0
    seeds = np.where(has_interior[regions], seeds, regions)
    upscaled: NDArray = cv2.resize(seeds, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    # Bicubic interpolation, unlike bilinear, puts a ridge's crest between the small map's pixels.
    elevations: NDArray = cv2.resize(gray_levels, size[::-1], interpolation=cv2.INTER_CUBIC)
    flood_labels(upscaled, elevations)
    return label_components(upscaled)


def _convert_to_gray_levels(boundaries: NDArray) -> NDArray[np.uint8]:
    if boundaries.ndim != 2 or not boundaries.size or boundaries.dtype.kind not in "buif":
        raise EdgekitError(
            "`boundaries` must be a nonempty numeric array of shape (H, W), got "
            f"{boundaries.dtype} {boundaries.shape}."
        )
    minimum, maximum = float(boundaries.min()), float(boundaries.max())
    if boundaries.dtype == np.uint8 and maximum > 1:
        return np.array(boundaries, order="C")
    if boundaries.dtype == np.uint8 and maximum == 1:
        raise EdgekitError(
            "`boundaries` is uint8 with only the gray levels 0 and 1, of 255. Pass a mask as bool, "
            "or a faint map as floats."
        )
    if not (minimum >= -_RANGE_TOLERANCE and maximum <= 1 + _RANGE_TOLERANCE):
        raise EdgekitError(
            f"`boundaries` must be uint8 or have values in [0, 1], got {boundaries.dtype} from "
            f"{minimum:g} to {maximum:g}. Apply a sigmoid to logits, and replace any NaN."
        )
    return (boundaries.astype(np.float32) * 255 + 0.5).astype(np.uint8, order="C")


@kernel
def _group_basins(merges: NDArray[np.int32], id_count: int) -> NDArray[np.int32]:
    parents = np.arange(id_count).astype(np.int32)
    for index in range(len(merges)):
        first, second = find_root(parents, merges[index, 0]), find_root(parents, merges[index, 1])
        parents[max(first, second)] = min(first, second)
    region_ids, region_count = np.zeros(id_count, np.int32), 0
    for basin in range(1, id_count):
        if parents[basin] == basin:
            region_count += 1
            region_ids[basin] = region_count
        else:
            region_ids[basin] = region_ids[parents[basin]]
    return region_ids
