"""The graph of a mask, extracted by windows, against the graph of the whole mask."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import shapely
from rasterio import Affine, features
from rasterio.crs import CRS

from edgekit.config.model import ModelConfig
from edgekit.geometry import extract_graph
from edgekit.geometry.graph_options import GraphOptions
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.prediction import Prediction, PreprocessedImage
from edgekit.inference.scenes.line_features import iterate_line_features
from edgekit.inference.scenes.windows import create_window
from edgekit.io.scenes.coordinates import MapGrid
from tests.geospatial.scenes import TRANSFORM, UTM, convert_to_map

SIDE, CORE_SIDE, MARGIN = 400, 100, 100


def draw_roads(roads, width):
    return features.rasterize(shapely.buffer(roads, width / 2), (SIDE, SIDE)).astype(np.float32)


def extract_features(maps, crs=UTM, transform=TRANSFORM, class_names=()):
    def predict_window(top, left):
        core = slice(top, top + CORE_SIDE), slice(left, left + CORE_SIDE)
        window = create_window(core, MARGIN, (SIDE, SIDE))
        crop = maps[..., *window.box]
        image = np.zeros((*crop.shape[-2:], 3), np.uint8)
        return window, Prediction(PreprocessedImage(image, image, False), crop, crop)

    config = ModelConfig(task="mask", detector={"name": "outline"}, class_names=class_names)
    predictions = (predict_window(*x) for x in product(range(0, SIDE, CORE_SIDE), repeat=2))
    grid = MapGrid("scene.tif", (SIDE, SIDE), transform, CRS.from_string(crs))
    return list(iterate_line_features(predictions, PostProcessor(config), grid, GraphOptions()))


@pytest.mark.parametrize("seed", range(6))
def test_graph_equals_whole_mask_graph(seed):
    rng = np.random.default_rng(seed)
    ring = shapely.Point(rng.uniform(100, 300, 2)).buffer(rng.uniform(20, 80)).exterior
    along_border = shapely.LineString([(200, -9), (200, 409)])
    roads = [*shapely.linestrings(rng.uniform(-50, 450, (4, 2, 2))), ring, along_border]
    mask = draw_roads(roads, rng.uniform(3, 9))
    expected = extract_graph(mask, pixel_size=TRANSFORM.a / 0.9996)
    branches = [feature.properties for feature in extract_features(mask)]

    degrees = Counter(branch[end] for branch in branches for end in ("start_node", "end_node"))
    assert sorted(degrees.values()) == sorted(node.degree for node in expected.nodes)
    np.testing.assert_allclose(
        sorted(branch["length_m"] for branch in branches),
        sorted(branch.length for branch in expected.branches),
        atol=0.5,
    )


def test_centerline_error_is_below_half_pixel():
    road = shapely.Point(203.4, 190.8).buffer(130, 64).exterior
    ((geometry, properties),) = extract_features(draw_roads([road], 7))
    distance = shapely.geometry.shape(geometry).hausdorff_distance(convert_to_map(road))
    assert distance < 0.5 * TRANSFORM.a
    assert properties["start_node"] == properties["end_node"]
    assert properties["mean_width_m"] == pytest.approx(7 * TRANSFORM.a, rel=0.02)


def test_widths_of_each_class_are_in_meters_on_geographic_grid():
    # At 60 degrees, a pixel of 0.00001 degrees is 1.114 m high and 0.558 m wide.
    lines = shapely.linestrings([[(-9, 150), (409, 150)], [(150, -9), (150, 409)]])
    maps = np.stack([draw_roads([line], 10) for line in lines])
    transform = Affine(1e-5, 0, 10, 0, -1e-5, 60)
    road, river = (x.properties for x in extract_features(maps, "EPSG:4326", transform, ("a", "b")))
    assert (road["class"], river["class"]) == ("a", "b")
    assert (road["length_m"], road["max_width_m"]) == pytest.approx((223.2, 11.14), rel=0.005)
    assert (river["length_m"], river["max_width_m"]) == pytest.approx((445.6, 5.58), rel=0.005)
    assert len({x[end] for x in (road, river) for end in ("start_node", "end_node")}) == 4
