"""The `canny` model, against scikit-image and hand-computed cases."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.feature import canny
from skimage.morphology import reconstruction

import edgekit
from edgekit.geometry.canny import CannyFilter, reconstruct_by_dilation


@pytest.fixture(scope="module")
def gray_image():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(120, 150)), 4)
    return np.uint8(127.5 + 127 * np.tanh(noise / noise.std()))


@pytest.mark.parametrize("seed", range(8))
def test_reconstruction_equals_scikit_image(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 120, 2)
    limits = rng.integers(0, 256, shape, np.uint8) * (rng.random(shape) < 0.55)
    seeds = limits * (rng.random(shape) < 0.5**seed)
    assert np.array_equal(reconstruct_by_dilation(seeds, limits), reconstruction(seeds, limits))


@pytest.mark.parametrize("sigma", [0.5, 2, 5])
def test_value_is_step_height_in_steepest_channel(sigma):
    image = np.zeros((1, 3, 30, 80), np.uint8)
    image[0, :, :, 40:] = np.array([20, 100, 50])[:, None, None]
    edges = CannyFilter(sigma)(image)[0, 0]
    assert (np.count_nonzero(edges, axis=1) == 1).all()
    assert edges[:, 39:41].max(axis=1) == pytest.approx(100 / 255)


@pytest.mark.parametrize("threshold", [0.15, 0.4])
def test_binarized_map_agrees_with_scikit_image(gray_image, threshold):
    step = np.repeat([[0.0] * 20 + [1.0] * 20], 3, axis=0)
    high_threshold = threshold * ndimage.sobel(ndimage.gaussian_filter(step, 2)).max()
    expected = canny(gray_image / 255, 2, 0.4 * high_threshold, high_threshold, mode="reflect")
    actual = edgekit.load("canny")(gray_image, threshold=threshold) > 0
    # The two libraries quantize the gradient's direction differently.
    for lines, other_lines in (actual, expected), (expected, actual):
        is_near = ndimage.binary_dilation(other_lines, np.ones((3, 3)))
        assert is_near[2:-2, 2:-2][lines[2:-2, 2:-2]].mean() > 0.93


def test_torch_module_equals_prediction_and_rejects_gradients(gray_image):
    model = edgekit.load("canny", overrides=["detector.sigma=1"])
    images = torch.from_numpy(gray_image / 255).float().expand(1, 3, -1, -1)
    assert (abs(model.module()(images)[0, 0].numpy() - model(gray_image)) < 0.005).mean() > 0.999
    with pytest.raises(edgekit.EdgekitError, match="not differentiable"):
        model.module()(images.clone().requires_grad_())


@pytest.mark.parametrize("option", ["sigma=0", "low_ratio=2", "sigm=1"])
def test_invalid_option_is_rejected(option):
    with pytest.raises(edgekit.EdgekitError, match=option.partition("=")[0]):
        edgekit.load("canny", overrides=[f"detector.{option}"])


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 1), (40, 50)])
def test_constant_image_has_no_edges(size):
    assert not edgekit.load("canny")(np.full((*size, 3), 200, np.uint8)).any()


@pytest.mark.parametrize("sigma", [0.5, 2])
def test_strips_equal_whole_image(gray_image, monkeypatch, sigma):
    expected = CannyFilter(sigma)(gray_image[None, None])
    monkeypatch.setattr("edgekit.geometry.canny._STRIP_PIXELS", 1)
    monkeypatch.setattr("edgekit.geometry.canny._MIN_ROWS_PER_MARGIN", 1)
    np.testing.assert_array_equal(CannyFilter(sigma)(gray_image[None, None]), expected)
