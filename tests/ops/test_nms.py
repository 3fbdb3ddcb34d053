import numpy as np
import pytest
from scipy import ndimage

from edgekit.images import read_map
from edgekit.ops.nms import suppress_non_maxima


def apply_triangle_filter(image, radius):
    weights = (radius + 1 - np.abs(np.arange(-radius, radius + 1))) / (radius + 1) ** 2
    return ndimage.convolve(image, np.outer(weights, weights), mode="reflect")


def compute_reference_nms(edges, radius, smooth):
    """Implement the toolbox's definition directly, with explicit angles and in float64."""
    edges = apply_triangle_filter(edges.astype(float), int(smooth))
    dy, dx = np.gradient(apply_triangle_filter(edges, 4))
    dxx, (dyy, dxy) = np.gradient(dx, axis=1), np.gradient(dy)
    angle = np.arctan(dyy * np.sign(-dxy) / (dxx + 1e-5)) % np.pi
    (height, width), (y, x) = edges.shape, np.indices(edges.shape)
    maxima = edges.copy()
    for step in {*range(-radius, radius + 1)} - {0}:
        rows = np.clip(y + step * np.sin(angle), 0, height - 1.001)
        columns = np.clip(x + step * np.cos(angle), 0, width - 1.001)
        maxima[1.01 * edges < ndimage.map_coordinates(edges, [rows, columns], order=1)] = 0
    fade_width = min(5, height // 2, width // 2)
    for index, size in (y, height), (x, width):
        maxima *= np.minimum(np.minimum(index, size - 1 - index) / fade_width, 1)
    return maxima


@pytest.mark.parametrize(("radius", "smooth"), [(1, True), (1, False), (2, False)])
@pytest.mark.parametrize("shape", [(3, 4), (7, 31), (60, 45)])
def test_random_map_matches_reference(shape, radius, smooth):
    edges = np.random.default_rng(0).random(shape, np.float32)
    actual = suppress_non_maxima(edges, radius=radius, smooth=smooth)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, compute_reference_nms(edges, radius, smooth), atol=1e-6)


@pytest.mark.parametrize(("radius", "smooth"), [(1, True), (2, False)])
def test_sparse_gray_levels_match_reference(radius, smooth):
    rng = np.random.default_rng(0)
    is_nonzero = np.kron(rng.random((8, 12)) < 0.3, np.ones((5, 11), bool))
    gray_levels = rng.integers(0, 256, is_nonzero.shape, np.uint8) * is_nonzero
    actual = suppress_non_maxima(gray_levels, radius=radius, smooth=smooth, divisor=255)
    expected = compute_reference_nms(gray_levels / np.float32(255), radius, smooth)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_min_value_preserves_larger_values():
    rng = np.random.default_rng(0)
    edges = rng.random((30, 100), np.float32) * (rng.random((30, 100), np.float32) ** 9 + 0.1)
    expected, actual = (suppress_non_maxima(edges, min_value=value) for value in (0, 0.2))
    assert (expected > 0.2).any()
    assert np.array_equal(actual * (actual > 0.2), expected * (expected > 0.2))


def test_unsupported_radius_is_rejected():
    with pytest.raises(ValueError, match="radius must be 1 or 2"):
        suppress_non_maxima(np.ones((9, 9), np.float32), radius=3)


def test_real_map_matches_reference(shared_data):
    edges = read_map(shared_data / "pidinet/bsds-test-maps/100007.png") / np.float32(255)
    is_different = ~np.isclose(
        suppress_non_maxima(edges), compute_reference_nms(edges, 1, True), atol=1e-6
    )
    assert is_different.mean() < 1e-4  # Rounding to float32 changes a few near-ties.


def test_only_toolbox_mode_keeps_horizontal_ridge_and_fades_border():
    ridge = np.zeros((21, 30), np.float32)
    ridge[9:12] = [[0.5], [1], [0.5]]
    toolbox_result = suppress_non_maxima(ridge, smooth=False)
    assert np.array_equal(toolbox_result[:, 15], ridge[:, 15])
    np.testing.assert_allclose(toolbox_result[10, :6], [0, 0.2, 0.4, 0.6, 0.8, 1])
    for edges in ridge, ridge.T:
        assert np.array_equal(suppress_non_maxima(edges, smooth=False, toolbox=False), edges == 1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2)])
def test_tiny_constant_map_is_not_suppressed(shape):
    edges = np.full(shape, 0.5, np.float32)
    assert np.array_equal(suppress_non_maxima(edges, toolbox=False), edges)
    assert suppress_non_maxima(edges).shape == shape


def test_input_is_not_modified():
    edges = np.ones((12, 12), np.float32)
    suppress_non_maxima(edges, smooth=False)
    assert edges.all()


@pytest.mark.parametrize("shape", [(4,), (1, 4, 4), (0, 4)])
def test_invalid_shape_is_rejected(shape):
    with pytest.raises(ValueError, match="shape"):
        suppress_non_maxima(np.zeros(shape, np.float32))
