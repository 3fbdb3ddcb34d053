import numpy as np
import pytest
from scipy import ndimage

from edgekit.ops.resampling import warp_image


@pytest.mark.parametrize("seed", range(40))
def test_warp_matches_scipy_bilinear_with_mirrored_borders(seed):
    rng = np.random.default_rng(seed)
    shape, size = rng.integers(2, 70, 2), tuple(rng.integers(1, 90, 2).tolist())
    image = rng.integers(0, 256, (*shape, 3), np.uint8)[:, :: -1 if seed % 2 else 1]
    rotation = rng.uniform(0.3, 3) * np.exp(2j * np.pi * rng.random())
    linear = np.array([[rotation.real, -rotation.imag], [rotation.imag, rotation.real]])
    shift = rng.uniform(-60, 60, 2)
    output_points = np.stack(np.indices(size[::-1])[::-1], -1)
    x, y = np.moveaxis((output_points - shift) @ np.linalg.inv(linear).T, -1, 0)
    planes = image.astype(float).transpose(2, 0, 1)
    expected = [ndimage.map_coordinates(p, [y, x], order=1, mode="reflect") for p in planes]
    actual = warp_image(image, np.column_stack([linear, shift]), size)
    assert np.abs(actual - np.dstack(expected)).max() < 2
    assert np.abs(actual - np.dstack(expected)).mean() < 0.6


@pytest.mark.parametrize("shape", [(2, 2, 3), (1, 9, 3), (13, 8, 3), (13, 8, 1), (13, 8, 5)])
def test_quarter_turn_is_exact(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    matrix = np.array([[0.0, 1, 0], [-1, 0, shape[1] - 1]])
    assert np.array_equal(warp_image(image, matrix, shape[:2]), np.rot90(image))
