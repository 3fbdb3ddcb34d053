"""GeoJSON labels, which are reprojected and rasterized onto the grid of an image or a window."""

import json
import re
import threading
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import BeforeValidator
from rasterio import Affine, Env, features
from rasterio.crs import CRS
from rasterio.errors import CRSError
from shapely.errors import GEOSException

from edgekit.config.class_names import normalize_class_name
from edgekit.errors import EdgekitError, suggest_name
from edgekit.io.annotation_files import parse_json
from edgekit.io.image_files import ImageFile, SceneWindow, check_size, get_file_path
from edgekit.io.json_records import Record
from edgekit.io.scenes.coordinates import MapGrid, transform_coordinates
from edgekit.io.scenes.reading import Box, Scene, ignore_georeferencing_warning
from edgekit.io.shapes import ClassName, ShapeMap

DEFAULT_CLASS_PROPERTY = "class"
UNNAMED_CLASS = "unclassified"

_EPSG_NAME = re.compile(r"(?:urn:.*:|https?://www\.opengis\.net/def/crs/)?EPSG\b.*\b(\d+)", re.I)
_POLYGON_TYPE = shapely.GeometryType.POLYGON
_cache_lock = threading.Lock()  # Otherwise each thread would parse a large file.


class _Feature(Record):
    type: Literal["Feature"]
    geometry: dict[str, Any] | None
    properties: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = {}  # noqa: RUF012


class _CrsProperties(Record):
    name: str


class _Crs(Record):
    properties: _CrsProperties


class _Document(Record):
    type: Literal["FeatureCollection"]
    features: list[_Feature]
    crs: _Crs | None = None


class _Features(NamedTuple):
    """The features of a file, as single-part geometries in one reference system."""

    tree: shapely.STRtree
    feature_indices: NDArray[np.int64]
    """The feature that each geometry of `tree` belongs to."""
    class_names: list[ClassName]
    """The class of each feature."""
    unique_class_names: list[ClassName]


def rasterize_geojson(
    path: Path,
    image: ImageFile,
    class_property: str | None = None,
    line_width: float | None = None,
    is_shared: bool = False,
) -> ShapeMap:
    """Draw the features of a GeoJSON file on the grid of `image`.

    A polygon covers the pixels whose centers it contains. Lines and points are drawn over polygons.

    Args:
        path: The GeoJSON file.
        image: A georeferenced image, or a window of one.
        class_property: The property that holds a feature's class. By default it is "class".
        line_width: The width of lines in meters. By default they are one pixel wide.
        is_shared: Whether the file labels several images, so that some may contain no feature.

    Raises:
        EdgekitError: If the file is invalid, the image is not georeferenced, or all features are
            outside the image.
    """
    with Scene(get_file_path(image)) as scene:
        grid = MapGrid.from_scene(scene, f"The label {path}")
        bounds = scene.bounds
    rows, columns = box = image.box if isinstance(image, SceneWindow) else bounds
    size = rows.stop - rows.start, columns.stop - columns.start
    check_size(image, size[0] * size[1])
    try:
        status = path.stat()
    except OSError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None
    with _cache_lock:
        tree, feature_indices, class_names, unique_class_names = _load_features(
            path.absolute(), grid.crs.to_wkt(), class_property, status.st_mtime_ns, status.st_size
        )
    if len(tree) and not is_shared and not len(tree.query(_create_footprint(grid, bounds, 0))):
        raise EdgekitError(
            f"All features of {path} are outside {grid.path}. Check that they belong to this "
            "image, that `crs` names their reference system, and that longitude precedes latitude."
        )

    to_meters = _compute_ground_matrix(grid) if line_width else np.eye(2)
    margin = 1 + (line_width or 0) / np.linalg.norm(to_meters, -2)
    indices = np.sort(tree.query(_create_footprint(grid, box, margin)))
    geometries = shapely.transform(tree.geometries[indices], grid.convert_to_pixels)
    drawn_features, object_ids = np.unique(feature_indices[indices], return_inverse=True)
    ids = np.zeros(size, np.int32)
    is_polygon = shapely.get_type_id(geometries) == _POLYGON_TYPE
    _fill_polygons(ids, box, geometries[is_polygon], object_ids[is_polygon] + 1)
    lines, line_ids = geometries[~is_polygon], object_ids[~is_polygon] + 1
    if line_width:
        to_pixels = np.linalg.inv(to_meters)
        strokes = shapely.buffer(shapely.transform(lines, lambda x: x @ to_meters), line_width / 2)
        _fill_polygons(ids, box, shapely.transform(strokes, lambda x: x @ to_pixels), line_ids)
    _draw_lines(ids, box, lines, line_ids)  # A stroke that is narrower than a pixel has gaps.

    ids_by_class: dict[ClassName, list[int]] = {name: [] for name in unique_class_names}
    for object_id, feature_index in enumerate(drawn_features.tolist(), 1):
        ids_by_class[class_names[feature_index]].append(object_id)
    return ShapeMap(ids, {name: tuple(values) for name, values in ids_by_class.items()})


@lru_cache(maxsize=8)
def _load_features(
    path: Path, crs_wkt: str, class_property: str | None, *_cache_key: int
) -> _Features:
    document = _Document.from_json_data(_wrap_in_collection(parse_json(path)), path, "GeoJSON")
    records = [feature for feature in document.features if feature.geometry]
    try:
        geometries = shapely.from_geojson([json.dumps(record.geometry) for record in records])
    except GEOSException as error:
        raise EdgekitError(f"{path} has an invalid GeoJSON geometry: {error}.") from None
    feature_indices = np.arange(len(records))
    while (shapely.get_type_id(geometries) > _POLYGON_TYPE).any():  # Collections can be nested.
        geometries, parents = shapely.get_parts(geometries, return_index=True)
        feature_indices = feature_indices[parents]

    target_crs = CRS.from_wkt(crs_wkt)
    if document.crs:
        source_crs = _parse_crs(document.crs.properties.name, path)
    else:
        # The standard prescribes degrees, but many programs write projected coordinates.
        is_projected = (np.abs(shapely.get_coordinates(geometries)) > 360).any()
        source_crs = target_crs if is_projected else CRS.from_epsg(4326)
    geometries = shapely.transform(
        geometries, lambda points: transform_coordinates(source_crs, target_crs, points, path)
    )
    class_names = _read_class_names(records, class_property, path)
    unique_class_names = sorted(set(class_names), key=str)
    return _Features(shapely.STRtree(geometries), feature_indices, class_names, unique_class_names)


def _wrap_in_collection(data: Any) -> Any:
    """A GeoJSON document may also be a single feature or geometry."""
    if not isinstance(data, dict) or data.get("type") in ("FeatureCollection", None):
        return data
    feature = data if data["type"] == "Feature" else {"type": "Feature", "geometry": data}
    return {"type": "FeatureCollection", "features": [feature], "crs": data.get("crs")}


def _parse_crs(name: str, path: Path) -> CRS:
    """`CRS.from_user_input` would open a file or a URL."""
    if name.upper().endswith("CRS84"):
        return CRS.from_epsg(4326)
    try:
        match = _EPSG_NAME.fullmatch(name.strip())
        with Env():  # Otherwise GDAL prints its own error too.
            return CRS.from_epsg(int(match[1])) if match else CRS.from_wkt(name)
    except CRSError:
        raise EdgekitError(
            f"{path} has the unknown reference system {name!r}. Set `crs` to a name such as "
            "'EPSG:32633', or save the file in longitude and latitude."
        ) from None


def _read_class_names(records: list[_Feature], key: str | None, path: Path) -> list[ClassName]:
    keys = {name for record in records for name in record.properties}
    if key and records and key not in keys:
        raise EdgekitError(
            f"No feature of {path} has the property {key!r}, which `encoding.field` selects. "
            f"{suggest_name(key, keys)}"
        )

    def convert_value(value: object) -> ClassName:
        is_whole_number = isinstance(value, float) and value.is_integer()
        text = f"{value:.0f}" if is_whole_number else UNNAMED_CLASS if value is None else str(value)
        text = normalize_class_name(text)
        return int(text) if re.fullmatch(r"-?\d{1,18}", text) else text

    return [
        convert_value(record.properties.get(key or DEFAULT_CLASS_PROPERTY)) for record in records
    ]


def _create_footprint(grid: MapGrid, box: Box, margin: float) -> shapely.Polygon:
    (top, bottom), (left, right) = (
        (span.start - 0.5 - margin, span.stop - 0.5 + margin) for span in box
    )
    return shapely.transform(shapely.box(left, top, right, bottom), grid.convert_to_map)


def _compute_ground_matrix(grid: MapGrid) -> NDArray[np.float64]:
    """Return the (2, 2) matrix from pixel offsets (as rows) to meters, at the scene's center."""
    center = (np.array(grid.size[::-1]) - 1) / 2
    origin, *neighbors = grid.convert_to_meters(center + np.array([[0, 0], [0.25, 0], [0, 0.25]]))
    axes = 4 * (np.array(neighbors) - origin)
    return np.linalg.cholesky(axes @ axes.T)


def _fill_polygons(ids: NDArray[np.int32], box: Box, polygons: NDArray, values: NDArray) -> None:
    if len(polygons):
        transform = Affine.translation(box[1].start - 0.5, box[0].start - 0.5)
        shapes = zip(polygons, values.tolist(), strict=True)
        with ignore_georeferencing_warning():
            features.rasterize(shapes, out=ids, transform=transform)


def _draw_lines(ids: NDArray[np.int32], box: Box, lines: NDArray, values: NDArray) -> None:
    """Set the pixel nearest to each segment in every row or column that it crosses.

    GDAL rounds a segment's ends to pixels first, which displaces it by up to a whole pixel.
    """
    points, line_indices = shapely.get_coordinates(lines, return_index=True)
    origin, size = np.array([box[1].start, box[0].start]), np.array(ids.shape[::-1])
    # The last point of a line, and so a single point, forms a segment of length 0.
    has_successor = np.diff(line_indices, append=-1) == 0
    deltas = (np.roll(points, -1, axis=0) - points) * has_successor[:, None]
    segments, major = np.arange(len(points)), np.abs(deltas).argmax(axis=1)
    starts, extents = points[segments, major], deltas[segments, major]
    lows, highs = np.minimum(starts, starts + extents), np.maximum(starts, starts + extents)
    firsts = np.ceil(lows).clip(origin[major])
    lasts = np.floor(highs).clip(None, origin[major] + size[major] - 1)
    counts = (lasts - firsts + 1).clip(0).astype(np.int64)
    owners = np.repeat(segments, counts)
    steps = firsts[owners] + np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    fractions = (steps - starts[owners]) / np.where(extents, extents, 1)[owners]
    # The vertices connect the segments.
    samples = np.vstack([points[owners] + fractions[:, None] * deltas[owners], points])
    sample_values = values[line_indices[np.append(owners, segments)]]
    pixels = np.floor(samples + 0.5) - origin
    is_inside = ((pixels >= 0) & (pixels < size)).all(axis=1)
    columns, rows = pixels[is_inside].astype(np.int64).T
    ids[rows, columns] = sample_values[is_inside]
