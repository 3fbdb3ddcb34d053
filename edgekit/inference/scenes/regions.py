"""The closed regions of a scene, as GeoJSON features or as a raster of ids."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from edgekit.geometry.polygons import trace_polygons
from edgekit.geometry.region_stitching import RegionStitcher
from edgekit.geometry.watershed import LabelImage
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.scenes.prediction import WindowPredictions
from edgekit.inference.scenes.tile_store import TileStore
from edgekit.io.scenes.coordinates import MapGrid
from edgekit.io.scenes.geojson_output import Feature, round_measurement
from edgekit.io.scenes.geotiff import RasterWindow
from edgekit.io.scenes.reading import Box


class _Part(NamedTuple):
    """A region's polygon within one core, in the scene's pixel coordinates."""

    id: int
    polygon: shapely.Geometry
    area: float
    """In square meters."""


def iterate_region_features(
    predictions: WindowPredictions, postprocessor: PostProcessor, grid: MapGrid
) -> Iterator[Feature]:
    """Yield a polygon for each region, once the row of windows that completes it is predicted.

    Args:
        predictions: The result of `ScenePredictor.predict_with_margin`.
        postprocessor: The level and the tolerance of the simplification.
        grid: The scene's grid.
    """
    stitcher, region_ids = RegionStitcher(), count(1)
    pending_parts: list[_Part] = []

    def create_feature(parts: list[_Part]) -> Feature:
        polygon = parts[0].polygon
        if len(parts) > 1:
            polygon = shapely.union_all([part.polygon for part in parts])
        polygon = shapely.transform(polygon, lambda x: grid.convert_to_map(x).round(grid.decimals))
        area = round_measurement(sum(part.area for part in parts))
        geometry = shapely.orient_polygons(polygon).__geo_interface__
        return Feature(geometry, {"id": next(region_ids), "area_m2": area})

    for core, labels, id_offset in _iterate_parts(predictions, postprocessor, stitcher):
        border_labels = set(np.hstack([*labels[[0, -1]], *labels.T[[0, -1]]]).tolist())
        for part in _trace_parts(labels, core, postprocessor.simplify, grid):
            if part.id in border_labels:
                pending_parts.append(part._replace(id=part.id + id_offset))
            else:
                yield create_feature([part])
        if core[1].stop == grid.size[1]:
            parts_by_region = defaultdict(list)
            for part in pending_parts:
                parts_by_region[stitcher.find_region(part.id)].append(part)
            open_regions = stitcher.find_open_regions() if core[0].stop < grid.size[0] else set()
            pending_parts = [
                part for region in open_regions for part in parts_by_region.pop(region, ())
            ]
            yield from map(create_feature, parts_by_region.values())


def iterate_region_windows(
    predictions: WindowPredictions, postprocessor: PostProcessor, directory: Path
) -> Iterator[RasterWindow]:
    """Yield the regions' ids as int32, numbered from 1 across the scene, with 0 at invalid pixels.

    The ids are known only at the end, so the parts are stored in the temporary `directory`.
    """
    stitcher, store, cores = RegionStitcher(), TileStore(directory), []
    for core, labels, id_offset in _iterate_parts(predictions, postprocessor, stitcher):
        store.add_tile(core, [labels.astype(np.min_scalar_type(labels.max()))])
        cores.append((core, id_offset))
    region_ids = stitcher.number_regions()
    for core, id_offset in cores:
        (labels,) = store.read_window(core)
        is_valid = labels > 0
        yield RasterWindow(core, region_ids[id_offset:][labels] * is_valid, is_valid)


def _iterate_parts(
    predictions: WindowPredictions, postprocessor: PostProcessor, stitcher: RegionStitcher
) -> Iterator[tuple[Box, LabelImage, int]]:
    """Yield each core, the labels of its parts, and the offset from a label to the part's id."""
    for window, prediction in predictions:
        regions, id_offset = postprocessor.segment_regions(prediction), stitcher.part_count
        labels = stitcher.add_window(regions, window.core_in_box, window.core[1].start)
        yield window.core, labels, id_offset


def _trace_parts(labels: LabelImage, core: Box, simplify: float, grid: MapGrid) -> list[_Part]:
    """Return the polygons of a core, with their labels as ids."""
    origin = np.array([core[1].start, core[0].start])
    if not (traced := trace_polygons(labels, simplify)):
        return []
    polygons = np.array(
        [shapely.Polygon(x.exterior + origin, [hole + origin for hole in x.holes]) for x in traced]
    )
    if simplify:  # Simplified borders can cross.
        is_invalid = ~shapely.is_valid(polygons)
        polygons[is_invalid] = shapely.make_valid(
            polygons[is_invalid], method="structure", keep_collapsed=False
        )
    pixel_areas = grid.measure_pixel_areas(shapely.get_coordinates(shapely.centroid(polygons)))
    areas = (shapely.area(polygons) * pixel_areas).tolist()
    return list(map(_Part, (polygon.id for polygon in traced), polygons, areas))
