"""Conversion of pixel coordinates to map coordinates, and to meters on the ground."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from edgekit.errors import EdgekitError
from edgekit.io.scenes.reading import Scene

type Coordinates = NDArray[np.float64]
"""(N, 2) x and y. In pixel coordinates, the pixel centers are at integers."""

_GEOCENTRIC_EPSG = 4978


@dataclass(frozen=True)
class MapGrid:
    """The position of a scene's pixels in its coordinate reference system.

    Attributes:
        path: The scene's file.
        size: Its (height, width).
        transform: From (column, row) to map coordinates, with (0, 0) at the first pixel's corner.
        crs: The reference system of the map coordinates.
    """

    path: Path
    size: tuple[int, int]
    transform: Affine
    crs: CRS

    @classmethod
    def from_scene(cls, scene: Scene, purpose: str) -> Self:
        """Return the grid of `scene`, or raise an `EdgekitError` that names `purpose`."""
        dataset = scene.dataset
        if scene.has_transform and dataset.crs and not dataset.transform.is_degenerate:
            return cls(scene.path, scene.size, dataset.transform, dataset.crs)
        if scene.has_transform:
            fix = "Assign one, as `rio edit-info --crs EPSG:32633 SCENE` does."
            raise EdgekitError(
                f"{purpose} needs a reference system, which {scene.path} lacks. {fix}"
            )
        fix = "Warp it to a map grid, as `gdalwarp` does." if scene.is_georeferenced else ""
        raise EdgekitError(
            f"{purpose} needs a transform to map coordinates, which {scene.path} lacks. "
            f"{fix or 'Use a georeferenced image.'}"
        )

    @property
    def decimals(self) -> int:
        """The number of decimals with which map coordinates resolve a thousandth of a pixel."""
        return 3 - math.floor(math.log10(abs(self.transform.determinant)) / 2)

    def convert_to_map(self, points: Coordinates) -> Coordinates:
        """Convert pixel coordinates to map coordinates."""
        return _apply_transform(self.transform, points + 0.5)

    def convert_to_pixels(self, points: Coordinates) -> Coordinates:
        """Convert map coordinates to pixel coordinates."""
        return _apply_transform(~self.transform, points) - 0.5

    def convert_to_meters(self, points: Coordinates) -> NDArray[np.float64]:
        """Convert pixel coordinates to Cartesian coordinates (N, 3) in meters.

        They are geocentric, on the ellipsoid, so distances are free of a projection's distortion.
        In a local reference system, they are the map coordinates in meters.
        """
        coordinates = np.pad(self.convert_to_map(points), ((0, 0), (0, 1)))
        if not (self.crs.is_geographic or self.crs.is_projected):
            return coordinates * self.crs.units_factor[1]
        geocentric = CRS.from_epsg(_GEOCENTRIC_EPSG)
        return transform_coordinates(self.crs, geocentric, coordinates, self.path)

    def measure_pixel_areas(self, points: Coordinates) -> NDArray[np.float64]:
        """Return the (N,) area in square meters of a pixel at each of `points`."""
        offsets = np.array([[-0.25, 0], [0.25, 0], [0, -0.25], [0, 0.25]])[:, None]
        positions = self.convert_to_meters((points + offsets).reshape(-1, 2))
        left, right, top, bottom = positions.reshape(4, -1, 3)
        return 4 * np.linalg.norm(np.cross(right - left, bottom - top), axis=1)

    def measure_pixel_size(self) -> float:
        """Return the square root of the central pixel's area, in meters."""
        center = (np.array([self.size[::-1]]) - 1) / 2
        return math.sqrt(self.measure_pixel_areas(center)[0])


def transform_coordinates(
    source_crs: CRS, target_crs: CRS, coordinates: NDArray[np.float64], path: Path
) -> NDArray[np.float64]:
    """Reproject `coordinates` (N, 2 or 3), in which longitude precedes latitude.

    Raises:
        EdgekitError: If they cannot be transformed. The message names `path`.
    """
    if source_crs == target_crs or not len(coordinates):
        return coordinates
    try:
        result = np.array(warp.transform(source_crs, target_crs, *coordinates.T.tolist())).T
        if np.isfinite(result).all():
            return result
        reason: object = "a point is outside the projection's domain"
    except CPLE_BaseError as error:
        reason = error
    raise EdgekitError(
        f"The coordinates of {path} cannot be transformed from {source_crs} to {target_crs} "
        f"({reason}). Check its reference system, and that longitude precedes latitude."
    )


def _apply_transform(transform: Affine, points: Coordinates) -> Coordinates:
    x, y = points.T
    a, b, c, d, e, f = transform[:6]
    return np.stack([a * x + b * y + c, d * x + e * y + f], axis=1)
