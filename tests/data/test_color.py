import numpy as np
import pytest

from edgekit import Sample
from edgekit.data.color import jitter_color

RAMP = np.repeat(np.arange(256, dtype=np.uint8), 3).reshape(1, 256, 3)
LABELS = np.zeros((1, 1, 256), bool)


def test_zero_strength_is_identity():
    for seed in range(10):
        assert np.array_equal(jitter_color(Sample(RAMP, LABELS), seed, 0).photo, RAMP)


def test_jitter_is_monotonic_and_grows_with_strength():
    changes = []
    for strength in 0.25, 1:
        images = [jitter_color(Sample(RAMP, LABELS), seed, strength).photo for seed in range(200)]
        assert (np.diff(np.array(images, int), axis=2) >= 0).all()
        changes.append(np.abs(np.array(images, int) - RAMP).mean())
    assert 3 < changes[1] / changes[0] < 5


def test_about_one_in_ten_crops_is_gray_at_full_strength():
    sample = Sample(np.full((1, 256, 3), (200, 100, 30), np.uint8), LABELS)
    gray_count = sum(np.ptp(jitter_color(sample, seed, 1).photo) == 0 for seed in range(500))
    assert 30 < gray_count < 70


@pytest.mark.parametrize("color_count", [1, 3])
def test_float_colors_change_like_8_bit_colors_and_other_bands_are_kept(color_count):
    image = np.random.default_rng(0).integers(0, 256, (1, 256, 5), np.uint8)
    floats = image / np.float32(255)
    for seed in range(30):
        expected = jitter_color(Sample(image, LABELS), seed, 1, color_count).photo
        actual = jitter_color(Sample(floats, LABELS), seed, 1, color_count).photo
        assert actual.dtype == np.float32
        assert np.abs(actual * 255 - expected).max() < 1.1
        assert np.array_equal(actual[..., color_count:], floats[..., color_count:])
        assert np.array_equal(expected[..., color_count:], image[..., color_count:])
