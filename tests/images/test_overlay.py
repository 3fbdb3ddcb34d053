import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

import edgekit
from edgekit import EdgekitError
from edgekit.config.model import ModelConfig
from edgekit.images.overlay import Overlay
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.prediction import Prediction, PreprocessedImage
from edgekit.inference.rendering import render_overlay

CYAN = (0, 255, 255)


def make_line(size=21, row=10):
    opacity = np.zeros((size, size), np.uint8)
    opacity[row] = 255
    return opacity


def make_disk(size=96):
    return np.hypot(*(np.indices((size, size)) - size / 2)) < size / 4


@pytest.mark.parametrize("width", [1, 2, 3, 6])
@pytest.mark.parametrize("color", ["cyan", "#00ffff", "0,255,255", CYAN, ["cyan"], np.uint8(CYAN)])
def test_overlay_draws_only_line_in_requested_color_and_width(color, width):
    image = np.full((21, 21, 3), 40, np.uint8)
    result = Overlay(color, width).draw(image, make_line())
    is_line = (result == CYAN).all(axis=2)
    assert is_line[10].all()
    assert (is_line.sum(axis=0) == width).all()
    assert (result[~is_line] == 40).all()
    assert (image == 40).all()


@pytest.mark.parametrize("color", [(255, 32, 32), CYAN, (0, 0, 0), (255, 255, 255), (128,) * 3])
def test_line_is_visible_on_same_color_background(color):
    result = Overlay(color).draw(np.full((21, 21, 3), color, np.uint8), make_line()).astype(int)
    assert (result[10] == color).all()
    assert (np.linalg.norm(result[[9, 11]] - color, axis=2) > 200).all()


def test_default_width_grows_with_image_size():
    opacity = np.zeros((21, 4000), np.uint8)
    opacity[10] = 255
    result = Overlay().draw(np.zeros((21, 4000, 1), np.uint8), opacity)
    assert result[:, 0].any(axis=1).sum() == 4


@pytest.mark.parametrize("band_count", [1, 2, 3, 8])
def test_classes_have_distinct_colors(band_count):
    opacity = np.stack([make_line(row=row) for row in range(19)])
    image = np.zeros((21, 21, band_count), np.uint8)
    assert len(np.unique(Overlay().draw(image, opacity)[:19, 0], axis=0)) == 19
    result = Overlay(["cyan", (9, 200, 7)]).draw(image, opacity[:2])
    assert result[:2, 0].tolist() == [list(CYAN), [9, 200, 7]]


@pytest.mark.parametrize(
    "options",
    [{"color": color} for color in ("cyna", "", "#00ffff80", (0, 0, 256), (0.0, 1.0, 1.0), 3, [])]
    + [{"width": width} for width in (0, 101, 1.5, "2")],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(EdgekitError, match=f"`{next(iter(options))}` must be"):
        Overlay(**options)


def test_model_draws_overlay_on_dark_16_bit_image():
    model, image = edgekit.load(device="cpu"), (make_disk() * 900 + 100).astype(np.uint16)
    overlay, lines = model.draw_overlay(image, color="cyan", width=2), model.lines(image)
    assert lines.sum() > 100
    assert (overlay[lines] == CYAN).all()
    is_background = distance_transform_edt(~lines) > 3
    np.testing.assert_array_equal(overlay[is_background], model.read(image)[is_background])
    assert (model.draw_overlay(image, "cyan", lines=False)[lines] == CYAN).mean() > 0.9


@pytest.mark.parametrize("lines", [True, False])
def test_regions_are_tinted_and_outlined(lines):
    image, probabilities = make_disk()[..., None] * np.uint8(100), make_disk() * np.float32(0.6)
    prediction = Prediction(PreprocessedImage(image, image, False), probabilities, probabilities)
    postprocessor = PostProcessor(ModelConfig(task="mask", detector={"name": "pidinet"}))
    overlay = render_overlay(prediction, postprocessor, Overlay("cyan"), lines)
    assert overlay[48, 48].tolist() == [60, 162, 162]
    assert not overlay[:10].any()
    assert 100 < (overlay == CYAN).all(axis=2).sum() < 200
