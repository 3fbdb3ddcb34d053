"""Windowed outputs are compared with the prediction of the whole image, and with known shapes."""

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import Affine, features
from rasterio.control import GroundControlPoint

import edgekit
from edgekit.config.model import ModelConfig
from edgekit.errors import EdgekitError
from edgekit.geometry.graph_options import GraphOptions
from edgekit.images import load_map, quantize
from edgekit.inference.formats import Style
from edgekit.inference.planning import plan
from edgekit.inference.predictor import Predictor
from edgekit.inference.writing import FailedInputsError, write_predictions
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from tests.geospatial.scenes import (
    TRANSFORM,
    UTM,
    convert_to_map,
    read_geojson,
    write_scene,
    write_vrt,
)
from tests.inference.toys import TINY_PIDINET, make_checkpoint, make_image, randomize_weights

TILE = 300  # This gives cores of 256 pixels.
SIZE = 700, 720
DISC = shapely.Point(260.3, 250.6).buffer(150, 64)  # It covers the corner of four cores.
BLOCK = shapely.box(512, 450, 650, 600)  # Its left side lies on the border of two cores.


def draw_shapes(shapes, size=SIZE):
    """Return a gray image of polygons in pixel coordinates, with antialiased borders."""
    transform, fine_size = Affine.scale(1 / 4), (4 * size[0], 4 * size[1])
    fine = features.rasterize(shapes, fine_size, 40, transform=transform, default_value=220)
    return cv2.resize(fine.astype(np.uint8), size[::-1], interpolation=cv2.INTER_AREA)


def predict_file(model, path, style, overwrite=False, **options):
    jobs = plan([path], path.parent / "out", style, overwrite)
    (job,) = write_predictions(model, jobs, style, **options)
    return job.output


@pytest.fixture(scope="module")
def canny():
    return edgekit.load("canny", tile=TILE)


@pytest.fixture(scope="module")
def shapes_image():
    return draw_shapes([DISC, BLOCK])


def test_geotiff_equals_whole_image_map(tmp_path):
    checkpoint, image = make_checkpoint(), make_image(320, 704)
    transform = TRANSFORM @ Affine.rotation(20)
    path = write_scene(tmp_path / "scene.tif", image, transform=transform)
    output = predict_file(Predictor(checkpoint, "cpu", tile=TILE), path, Style("tif"))
    with rasterio.open(output) as file:
        assert (output.name, file.crs, file.transform) == ("scene.tif", UTM, transform)
        actual = file.read(1).astype(int)
    expected = quantize(Predictor(checkpoint, "cpu")(image))
    assert expected.std() > 1
    assert np.mean(actual != expected) < 1e-3
    assert np.abs(actual - expected).max() <= 1


def test_windows_share_one_value_range(tmp_path, canny, shapes_image):
    noise = np.random.default_rng(0).integers(0, 9, SIZE)
    bands = np.dstack([(shapes_image * np.uint16(10) + noise).astype(np.uint16)] * 8)
    path = write_scene(tmp_path / "scene.tif", bands)
    model = edgekit.load("canny", tile=TILE, bands=[4, 3, 2])
    expected = edgekit.load("canny", bands=[4, 3, 2], detail="native")(path)
    actual = load_map(predict_file(model, path, Style("tif"))).pixels
    np.testing.assert_array_equal(actual, quantize(expected))


def test_nodata_is_masked_and_draws_no_line(tmp_path, canny, shapes_image):
    valid = np.add(*np.indices(SIZE)) < 950
    path = write_scene(tmp_path / "scene.tif", shapes_image * valid, nodata=0)
    with rasterio.open(predict_file(canny, path, Style("tif"))) as file:
        np.testing.assert_array_equal(file.read_masks(1) > 0, valid)
        assert not file.read(1)[~valid].any()
    (line,), _ = read_geojson(predict_file(canny, path, Style("geojson")))
    assert line.hausdorff_distance(convert_to_map(DISC.exterior)) < 1


def test_lines_are_joined_with_error_below_half_pixel(tmp_path, canny, shapes_image):
    path = write_scene(tmp_path / "scene.tif", shapes_image)
    lines, properties = read_geojson(predict_file(canny, path, Style("geojson")))
    assert [line.is_closed for line in lines] == [True, True]
    assert lines[0].hausdorff_distance(convert_to_map(DISC.exterior)) < 0.5 * TRANSFORM.a
    # UTM's scale factor on its central meridian is 0.9996.
    assert properties[0]["length_m"] == pytest.approx(lines[0].length / 0.9996, rel=1e-5)
    assert properties[0]["length_m"] == pytest.approx(DISC.length * TRANSFORM.a, rel=0.005)


def test_lines_equal_whole_image_lines(tmp_path, canny):
    image = cv2.resize(make_image(40, 60), (720, 480), interpolation=cv2.INTER_CUBIC)
    path = write_scene(tmp_path / "scene.tif", image)
    whole_model = edgekit.load("canny", detail="native")
    lines, _ = read_geojson(predict_file(canny, path, Style("geojson")))
    expected = [
        convert_to_map(shapely.LineString(x.points + 0.5)) for x in whole_model.trace(image)
    ]
    assert len(expected) > 200
    np.testing.assert_allclose(
        np.sort(shapely.length(lines)), np.sort(shapely.length(expected)), atol=0.05
    )
    raster = load_map(predict_file(canny, path, Style("tif"), lines=True)).pixels
    np.testing.assert_array_equal(raster > 0, whole_model.lines(image))


@pytest.mark.parametrize(
    ("crs", "transform", "expected_meters"),
    [
        # A degree of longitude measures 55,800 m at a latitude of 60 degrees.
        ("EPSG:4326", Affine(1e-5, 0, 10, 0, -1e-5, 60), 0.558),
        ("EPSG:3857", Affine(1, 0, 0, 0, -1, 8_399_738), 0.50126),
        ("EPSG:2263", Affine(1, 0, 1_000_000, 0, -1, 200_000), 0.3048),
    ],
)
def test_lengths_are_in_meters(tmp_path, canny, crs, transform, expected_meters):
    image = draw_shapes([shapely.box(0, 20, 101, 40)], (40, 101))
    path = write_scene(tmp_path / "scene.tif", image, crs, transform)
    (line,), (properties,) = read_geojson(predict_file(canny, path, Style("geojson"), simplify=1))
    pixel_count = line.length / transform.a
    assert pixel_count > 95
    assert properties["length_m"] == pytest.approx(pixel_count * expected_meters, rel=1e-3)


def test_regions_are_joined_and_cover_scene(tmp_path, canny, shapes_image):
    path = write_scene(tmp_path / "scene.tif", shapes_image)
    style = Style("geojson", regions=True)
    polygons, properties = read_geojson(predict_file(canny, path, style, level=0.05))
    block, disc, background = sorted(polygons, key=lambda polygon: polygon.area)
    assert len(background.interiors) == 2
    assert background.exterior.is_ccw
    for polygon, expected in (disc, DISC), (block, BLOCK):
        assert polygon.hausdorff_distance(convert_to_map(expected)) < 2 * TRANSFORM.a
    total_area = np.prod(SIZE) * TRANSFORM.a**2
    assert shapely.union_all(polygons).area == sum(shapely.area(polygons)) == total_area
    assert sum(x["area_m2"] for x in properties) == pytest.approx(total_area / 0.9996**2, rel=1e-5)

    with rasterio.open(predict_file(canny, path, Style("tif", regions=True), level=0.05)) as file:
        counts = np.bincount(file.read(1).ravel())
    assert sorted(counts * TRANSFORM.a**2) == [0, block.area, disc.area, background.area]


def test_control_points_are_copied_but_give_no_geojson(tmp_path, canny, caplog):
    points = [GroundControlPoint(row, column, column, -row) for row, column in np.eye(3, 2) * 9]
    path = write_scene(tmp_path / "scene.tif", make_image(), transform=None, gcps=points)
    with rasterio.open(predict_file(canny, path, Style("tif"))) as file:
        assert [point.x for point in file.gcps[0]] == [0, 9, 0]
    with pytest.raises(FailedInputsError):
        predict_file(canny, path, Style("geojson"))
    assert "needs a transform" in caplog.text


def test_ordinary_image_matches_png_map(tmp_path, canny):
    Image.fromarray(make_image()).save(path := tmp_path / "image.png")
    expected, actual = (
        load_map(predict_file(canny, path, Style(x))).pixels for x in ("png", "tif")
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("format", ["tif", "geojson"])
def test_only_unmodified_output_is_replaced(tmp_path, canny, format):
    path = write_scene(tmp_path / "scene.tif", make_image())
    output = predict_file(canny, path, Style(format))
    contents = bytearray(predict_file(canny, path, Style(format)).read_bytes())
    contents[-100] ^= 1
    output.write_bytes(contents)
    with pytest.raises(EdgekitError, match="did not write, or that were changed"):
        predict_file(canny, path, Style(format))


def test_vrt_source_is_never_replaced(tmp_path, canny):
    source = write_scene(tmp_path / "scene.tif", make_image(40, 50))
    expected, vrt = source.read_bytes(), write_vrt(tmp_path / "scene.vrt", "scene.tif", (40, 50))
    with pytest.raises(EdgekitError, match="inputs would be lost"):
        edgekit.predict_scene(canny, vrt, source, overwrite=True)
    assert source.read_bytes() == expected


def test_outdated_overviews_prevent_replacing(tmp_path, canny):
    path = write_scene(tmp_path / "scene.tif", make_image())
    (tmp_path / "map.tif.ovr").touch()
    with pytest.raises(EdgekitError, match=r"map\.tif\.ovr belongs to an earlier"):
        edgekit.predict_scene(canny, path, tmp_path / "map.tif")


def test_truncated_scene_leaves_no_output(tmp_path, canny, shapes_image, caplog):
    path = write_scene(tmp_path / "scene.tif", shapes_image, tiled=True)
    path.write_bytes(path.read_bytes()[:300_000])
    with pytest.raises(FailedInputsError, match="1 of 1 inputs could not be predicted"):
        predict_file(canny, path, Style("tif"))
    assert "cut off or corrupt" in caplog.text
    assert not list(tmp_path.glob("out/*"))


def test_graph_of_line_model_has_no_widths(tmp_path, canny, shapes_image):
    path = write_scene(tmp_path / "scene.tif", shapes_image)
    _, properties = read_geojson(predict_file(canny, path, Style("geojson", graph=GraphOptions())))
    assert [(x["start_kind"], "mean_width_m" in x) for x in properties] == [("loop", False)] * 2


def test_python_api_output_matches_command(tmp_path, canny):
    path = write_scene(tmp_path / "scene.tif", make_image())
    expected = predict_file(canny, path, Style("geojson"), simplify=1).read_bytes()
    output = edgekit.predict_scene(canny, path, tmp_path / "lines.geojson", simplify=1)
    assert output.read_bytes() == expected
    with pytest.raises(EdgekitError, match="would be lost"):
        edgekit.predict_scene(canny, path, path, overwrite=True)


def test_geotiff_has_named_band_per_class(tmp_path):
    names = ("road", "river", "rail", "fence")
    config = ModelConfig(detector=TINY_PIDINET, class_names=names)
    network = randomize_weights(Model.from_config(config))
    model, image = Predictor(Checkpoint(config, network.state_dict()), "cpu"), make_image()
    output = predict_file(model, write_scene(tmp_path / "scene.tif", image), Style("tif"))
    with rasterio.open(output) as file:
        assert file.descriptions == names
        assert file.read_masks().all()  # The fourth band is not declared as alpha.
        np.testing.assert_array_equal(file.read(), quantize(model(image)))
