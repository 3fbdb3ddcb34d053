"""The default model's lines and polylines, at any image size."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree
from skimage import data, feature, morphology

import edgekit
from edgekit import EdgekitError
from edgekit.images import quantize
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.predictor import Predictor
from edgekit.inference.preprocessing import Detail
from tests.inference.toys import make_checkpoint, make_image, predict_maps, to_tensor
from tests.scenes import (
    compute_rms_distance,
    find_pixel_coordinates,
    make_disc_distance,
    make_half_plane_distance,
    render_scene,
)

IMAGE = data.astronaut()[:200, 100:340]
EDGES = [
    make_disc_distance(70.3, 58.8, 33.4),
    make_disc_distance(66.9, 61.2, 14.1),
    make_half_plane_distance(70, 60, 0.3),
]


@pytest.fixture(scope="module")
def model():
    return edgekit.load(device="cpu")


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize(("blur", "noise"), [(0, 0), (0, 10), (1.5, 0), (1.5, 10)])
def test_traced_points_are_closer_to_true_edge_than_canny(model, edge, blur, noise):
    image = render_scene(edge, (120, 140), blur, noise)
    (line,) = model.trace(image)
    canny = feature.canny(image[..., 0] / 255, 2, 0.1, 0.2)
    assert compute_rms_distance(edge, line.points) < min(
        0.2, compute_rms_distance(edge, find_pixel_coordinates(canny))
    )
    assert np.array_equal(line.points[0], line.points[-1]) == (edge is not EDGES[-1])


def test_blurred_edge_is_traced_once_inside_image(model):
    for angle in np.arange(0.2, 6.2, 0.125):
        (line,) = model.trace(
            render_scene(make_half_plane_distance(70, 60, angle), (120, 140), blur=1.5)
        )
        assert ((line.points >= 0) & (line.points <= (139, 119))).all()


@pytest.mark.parametrize(("working_size", "has_line"), [(393, False), (None, True)])
def test_border_lines_are_removed_only_with_working_size(model, working_size, has_line):
    prediction = model.predict_image(np.zeros((40, 60, 3), np.uint8))
    prediction.crisp[1] = 1
    postprocessor = PostProcessor(model.config.model_copy(update={"working_size": working_size}))
    assert postprocessor.compute_lines(prediction).any() == has_line
    assert postprocessor.compute_map(prediction)[1].all()


def test_polylines_match_lines_and_share_junction_points(model):
    lines, polylines = model.lines(IMAGE), model.trace(IMAGE)
    points = np.vstack([line.points for line in polylines])
    assert len(np.unique(points, axis=0)) == lines.sum()
    assert np.median(KDTree(find_pixel_coordinates(lines)).query(points)[0]) < 1
    endpoints = np.vstack([line.points[[0, -1]] for line in polylines])
    assert np.unique(endpoints, axis=0, return_counts=True)[1].max() >= 3


@pytest.mark.parametrize("size", [(1, 1), (2, 70), (40, 40), (1100, 1000)])
def test_uniform_image_has_no_lines(model, size):
    uniform = np.full(size, 90, np.uint8)
    assert model.lines(uniform).shape == model(uniform).shape == size
    assert not model.lines(uniform).any()
    assert model.trace(uniform) == []


def test_downscaled_inference_redraws_thin_lines_on_true_edge(model):
    edge = make_disc_distance(801.3, 590.6, 400.2)
    image = render_scene(edge, (1200, 1600))
    lines, binary_map = model.lines(image), model(image, threshold=model.threshold) > 0
    assert ndimage.label(~lines)[1] == 2
    assert np.array_equal(morphology.thin(lines), lines)
    assert binary_map.sum() == pytest.approx(lines.sum(), rel=0.03)
    assert compute_rms_distance(edge, find_pixel_coordinates(lines)) < 0.5
    assert (abs(edge(*find_pixel_coordinates(binary_map).T)) < 1).mean() > 0.99
    (line,) = model.trace(image)
    assert compute_rms_distance(edge, line.points) < 0.2


def test_upscaled_image_has_same_outlines(model):
    small = np.array(Image.fromarray(data.astronaut()[:393, 60:453]).resize((588, 588)))
    large = np.array(Image.fromarray(small).resize((3 * 588, 3 * 588)))
    expected, actual = (
        find_pixel_coordinates(model.lines(small)),
        (find_pixel_coordinates(model.lines(large)) - 1) / 3,
    )
    for points, other_points in (expected, actual), (actual, expected):
        assert (KDTree(other_points).query(points)[0] < 3).mean() > 0.9


def test_input_size_is_continuous_and_monotonic():
    input_sides = [Detail(400).compute_input_size((side, side))[0] for side in range(1, 4000)]
    assert set(np.diff(input_sides).tolist()) == {0, 1}
    assert Detail(393).compute_input_size((480, 640)) == (480, 640)


def test_input_is_not_downscaled_without_working_size_or_at_native_detail():
    checkpoint, large = make_checkpoint(), make_image(200, 210)
    config = checkpoint.config.model_copy(update={"working_size": 40})
    with_working_size = type(checkpoint)(config, checkpoint.weights)
    expected = predict_maps(checkpoint.build_model(), to_tensor(large))[1][0, 0]
    for options in {"detail": "native"}, {"detail": 9}, {"max_side": 999}:
        np.testing.assert_allclose(
            Predictor(with_working_size, **options)(large), expected, atol=1e-5
        )
    np.testing.assert_allclose(Predictor(checkpoint)(large), expected, atol=1e-5)
    assert Predictor(with_working_size).predict_image(large).crisp.shape == (59, 61)
    assert Predictor(checkpoint, detail=0.5).predict_image(large).crisp.shape == (100, 105)


def test_nms_does_not_change_crisp_map(model):
    assert np.array_equal(model(IMAGE, nms=True), model(IMAGE))


def test_tensor_and_pil_inputs_and_outputs(model):
    edges, batch = model(IMAGE), to_tensor(IMAGE).expand(2, -1, -1, -1)
    for tensor in batch[0], torch.tensor(IMAGE).permute(2, 0, 1), batch[0].double():
        torch.testing.assert_close(model(tensor), torch.from_numpy(edges), atol=1e-4, rtol=0)
    assert model(batch).shape == model.lines(batch).shape == (2, 1, *edges.shape)
    assert model.lines(batch[0, 0]).dtype == torch.bool
    mixed = list(model.many([batch[0], IMAGE, Image.fromarray(IMAGE)]))
    assert list(map(type, mixed)) == [torch.Tensor, np.ndarray, np.ndarray]
    np.testing.assert_allclose(np.stack(mixed), [edges] * 3, atol=1e-4)
    assert np.array_equal(model(IMAGE, output="pil"), quantize(edges))
    assert np.array_equal(model.lines(IMAGE, output="pil"), model.lines(IMAGE) * 255)
    for invalid_input, options, message in [
        (torch.tensor(IMAGE), {}, "channels, height, width"),
        (batch[0] * 255, {}, r"\[0, 1\]"),
        (IMAGE, {"output": "PIL"}, "Unknown output"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            model(invalid_input, **options)


IMPORT_CHECK_SCRIPT = """
import sys, numpy, edgekit
model, image = edgekit.load(device="cpu"), numpy.tri(1100, 1000, dtype=bool)
assert model(image).any() and not {"numba", "torch", "cv2"} & {*sys.modules}
assert model.lines(image).any() and model.trace(image) and "torch" not in sys.modules
"""


def test_maps_import_no_numba_and_lines_import_no_torch():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK_SCRIPT], check=True)
