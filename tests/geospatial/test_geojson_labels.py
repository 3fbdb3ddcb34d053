import json

import numpy as np
import pytest
import shapely
from rasterio import Affine, warp
from scipy import ndimage

from edgekit.errors import EdgekitError
from edgekit.io.image_files import SceneWindow
from edgekit.io.scenes.geojson_labels import rasterize_geojson
from edgekit.labels import Encoding, find_labels, read_labels
from tests.geospatial.scenes import TRANSFORM, UTM, convert_to_map, write_geojson, write_scene

ROAD = shapely.LineString([(-20, 3.3), (40.2, 30.9), (51.7, 90)])
FIELD = shapely.Point(70, 25).buffer(15).difference(shapely.Point(72, 25).buffer(5))
ROWS, COLUMNS = np.mgrid[:80, :100] + 0.5


@pytest.fixture
def image(tmp_path):
    return write_scene(tmp_path / "images/tile.tif", np.zeros((80, 100), np.uint8))


def write_label(directory, geometries, crs=UTM, transform=TRANSFORM, **options):
    geometries = [convert_to_map(geometry, transform) for geometry in geometries]
    return write_geojson(directory / "labels/tile.geojson", geometries, crs=crs, **options)


@pytest.mark.parametrize(
    ("crs", "name"),
    [
        ("EPSG:4326", None),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:4326", "urn:ogc:def:crs:EPSG::4326"),
        ("EPSG:3857", "EPSG:3857"),
        (UTM, None),
    ],
)
def test_polygon_covers_pixel_centers_in_any_reference_system(tmp_path, image, crs, name):
    polygon = shapely.geometry.shape(warp.transform_geom(UTM, crs, convert_to_map(FIELD)))
    ids = rasterize_geojson(write_geojson(tmp_path / "a.geojson", [polygon], crs=name), image).ids
    is_certain = shapely.distance(FIELD.boundary, shapely.points(COLUMNS, ROWS)) > 1e-4
    expected = shapely.contains_xy(FIELD, COLUMNS, ROWS)
    np.testing.assert_array_equal((ids > 0)[is_certain], expected[is_certain])


@pytest.mark.parametrize("seed", range(10))
def test_line_is_connected_with_subpixel_error(tmp_path, seed):
    rng = np.random.default_rng(seed)
    transform = TRANSFORM @ Affine.rotation(rng.uniform(0, 360))
    image = write_scene(tmp_path / "tile.tif", np.zeros((80, 100), np.uint8), transform=transform)
    line = shapely.LineString(rng.uniform(0, 80, (4, 2)))
    mask = rasterize_geojson(write_label(tmp_path, [line], transform=transform), image).ids > 0
    distances = shapely.distance(line, shapely.points(COLUMNS[mask], ROWS[mask]))
    assert np.sort(distances)[-5] <= 0.5  # The pixel of a vertex may be half a diagonal away.
    assert distances.max() <= 0.5**0.5
    assert ndimage.label(mask, np.ones((3, 3)))[1] == 1


@pytest.mark.parametrize("line_width", [None, 9])
def test_window_equals_crop_of_whole_label(tmp_path, image, line_width):
    path = write_label(tmp_path, [ROAD, FIELD])
    window = SceneWindow(image, 0, range(17, 60), range(43, 90))
    expected = rasterize_geojson(path, image, line_width=line_width).ids[window.box]
    actual = rasterize_geojson(path, window, line_width=line_width).ids
    np.testing.assert_array_equal(actual, expected)


def test_line_width_is_in_meters_on_geographic_grid(tmp_path):
    # At 60 degrees, a pixel of 0.00001 degrees is 1.114 m high and 0.558 m wide.
    transform = Affine(1e-5, 0, 10, 0, -1e-5, 60)
    image = write_scene(tmp_path / "a.tif", np.zeros((80, 100), np.uint8), "EPSG:4326", transform)
    lines = [shapely.LineString([(0, 20), (100, 20)]), shapely.LineString([(50, 0), (50, 80)])]
    path = write_label(tmp_path, lines, None, transform)
    mask = rasterize_geojson(path, image, line_width=11.15).ids > 0
    assert (mask[:, 0].sum(), mask[-1].sum()) == (10, 20)


def test_property_selects_classes(tmp_path, image):
    write_label(tmp_path, [ROAD, FIELD], properties=[{"type": 1.0}, {"type": "field"}])
    (files,) = find_labels(tmp_path / "labels", {"tile": image}).values()
    for value, expected in (1, [True, False]), ("field", [False, True]):
        (mask,) = read_labels(files, "mask", Encoding(field="type", classes=value))
        assert [mask[:, :50].any(), mask[:, 56:].any()] == expected
    with pytest.raises(EdgekitError, match=r"property 'typ'.*Did you mean 'type'"):
        read_labels(files, "mask", Encoding(field="typ"))


def test_single_file_labels_all_images(tmp_path, image):
    transform = TRANSFORM @ Affine.translation(500, 0)
    other_image = write_scene(tmp_path / "b.tif", np.zeros((9, 9), np.uint8), transform=transform)
    write_label(tmp_path, [ROAD])
    labels = find_labels(tmp_path / "labels", {"a": image, "b": other_image})
    assert [read_labels(labels[name], "edge").any() for name in "ab"] == [True, False]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"type": "Point", "coordinates": [47.85, 15.0]}, "are outside"),
        ({"type": "Point", "coordinates": [15.0, 120]}, "longitude precedes latitude"),
        ({"type": "LineString", "coordinates": [[1, "a"]]}, "invalid GeoJSON geometry"),
        ({"type": "FeatureCollection"}, "at `features`"),
        ([], "not valid GeoJSON"),
        (
            {"type": "Point", "coordinates": [1, 2], "crs": {"properties": {"name": "crs.prj"}}},
            "unknown reference system",
        ),
    ],
)
def test_invalid_file_raises_with_cause(tmp_path, image, document, message):
    (path := tmp_path / "a.geojson").write_text(json.dumps(document))
    with pytest.raises(EdgekitError, match=message):
        rasterize_geojson(path, image)


def test_image_without_reference_system_is_named(tmp_path):
    image = write_scene(tmp_path / "tile.tif", np.zeros((8, 8), np.uint8), crs=None)
    with pytest.raises(EdgekitError, match=r"needs a reference system, which .*tile\.tif lacks"):
        rasterize_geojson(write_label(tmp_path, [ROAD]), image)


def test_class_spellings_are_merged(tmp_path):
    scene = write_scene(tmp_path / "scene.tif", np.zeros((8, 8), np.uint8))
    points = [convert_to_map(shapely.Point(index + 0.5, 0.5)) for index in range(3)]
    properties = [{"class": name} for name in ("río", "ri\u0301o", "río ")]
    path = write_geojson(tmp_path / "scene.geojson", points, properties, UTM)
    assert rasterize_geojson(path, scene).ids_by_class == {"río": (1, 2, 3)}
