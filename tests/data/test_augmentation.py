from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from skimage.draw import circle_perimeter
from skimage.morphology import thin

from edgekit.config.recipe import AugmentConfig
from edgekit.data.augmentation import Augmenter
from edgekit.datasets import Sample
from edgekit.ops.warping import warp_lines

EIGHT_CONNECTED = np.ones((3, 3))


def make_ring(height=60, width=50):
    label = np.zeros((height, width), bool)
    label[circle_perimeter(height // 2, width // 2, 12)] = True
    image = np.dstack([255 * ndimage.binary_fill_holes(label).astype(np.uint8)] * 3)
    return Sample(image, thin(label)[None])


@pytest.mark.parametrize("seed", range(25))
def test_rotated_and_scaled_ring_stays_closed_thin_and_aligned(seed):
    crop = Augmenter(200, AugmentConfig(rotate=180, scale=(0.5, 2.5)), thin=True)(make_ring(), seed)
    label = crop.labels[0]
    assert ndimage.label(label, EIGHT_CONNECTED)[1] == 1
    assert ndimage.label(~label)[1] == 2
    assert np.array_equal(thin(label), label)
    disc = (crop.photo[..., 0] > 127) & ~crop.ignore
    assert ndimage.center_of_mass(label) == pytest.approx(ndimage.center_of_mass(disc), abs=1)


@pytest.mark.parametrize("seed", range(25))
def test_warped_crop_contains_every_point_inside_bounds(seed):
    rng = np.random.default_rng(seed)
    dots = np.zeros((200, 300), bool)
    dots[::7, ::7] = True
    rotation = rng.uniform(0.5, 2) * np.exp(
        0.5j * np.pi * (seed % 4 if seed < 8 else 4 * rng.random())
    )
    linear = np.array([[rotation.real, -rotation.imag], [rotation.imag, rotation.real]]).round(12)
    shift = rng.uniform(0, 40, 2) - linear @ (150, 100)
    x, y = np.rint(np.argwhere(dots)[:, ::-1] @ linear.T + shift).astype(int).T
    inside = (x >= 0) & (x < 60) & (y >= 0) & (y < 40)
    crop = warp_lines(dots, np.column_stack([linear, shift]), (60, 40))
    assert set(zip(*crop.nonzero(), strict=True)) == set(zip(y[inside], x[inside], strict=True))


@pytest.mark.parametrize("seed", range(25))
def test_flips_and_quarter_turns_transform_image_and_labels_identically(seed):
    image = np.random.default_rng(seed).integers(0, 256, (21, 34, 3), np.uint8)
    sample = Sample(image, image[None, ..., 0] > 200, ignore=image[..., 1] > 250)
    crop = Augmenter(16 + seed % 6, AugmentConfig(quarter_turns=True), thin=True)(sample, seed)
    assert np.array_equal(crop.labels[0], crop.photo[..., 0] > 200)
    assert np.array_equal(crop.ignore, crop.photo[..., 1] > 250)


def test_padding_around_small_image_is_ignored():
    for seed in range(10):
        crop = Augmenter(64, AugmentConfig(), thin=True)(make_ring(), seed)
        assert (~crop.ignore).sum() == 60 * 50
        assert crop.labels.sum() == make_ring().labels.sum()


def test_crop_depends_only_on_seed():
    augmenter = Augmenter(32, AugmentConfig(rotate=20, colour=1), thin=True)
    first, other, repeated = (augmenter(make_ring(), seed).photo for seed in (1, 2, 1))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_blank_crop_is_constant_and_unlabeled():
    crop = Augmenter(40, AugmentConfig(blank=1), thin=True)(make_ring(), 0)
    assert len(np.unique(crop.photo.reshape(-1, 3), axis=0)) == 1
    assert crop.labels.shape == (1, 40, 40)
    assert not crop.labels.any()


@pytest.mark.parametrize("seed", range(8))
def test_whole_image_is_rotated_exactly_without_crop(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, (13, 18, 3), np.uint8)
    sample = Sample(image, (image[..., 0] > 200)[None])
    output = Augmenter(None, AugmentConfig(quarter_turns=True), thin=True)(sample, seed)
    views = [np.rot90(array, rotation) for array in (image, image[::-1]) for rotation in range(4)]
    assert any(np.array_equal(output.photo, view) for view in views)
    assert np.array_equal(output.labels[0], output.photo[..., 0] > 200)
    assert not output.ignore.any()


@pytest.mark.parametrize("turns", range(4))
def test_border_is_ignored_only_near_line_ends(turns):
    label, expected = np.zeros((2, 40, 50), bool)
    label[2:20, 30] = expected[:3, 24:37] = True
    label, expected = (np.rot90(array, turns).copy() for array in (label, expected))
    sample = Sample(np.zeros((*label.shape, 3), np.uint8), label[None])
    crop = Augmenter(None, AugmentConfig(flip=False, ignore_border=3), thin=True)(sample, 0)
    assert np.array_equal(crop.ignore, expected)


def test_border_stripes_are_thin_and_unlabeled():
    sample = replace(make_ring(), photo=np.full((60, 50, 3), 128, np.uint8))
    augmenter = Augmenter(None, AugmentConfig(flip=False, rim=0.5), thin=True)
    crops = [augmenter(sample, seed) for seed in range(100)]
    changed = np.array([crop.photo[..., 0] != 128 for crop in crops])
    assert 30 < changed.any((1, 2)).sum() < 60
    assert np.array_equal(~changed.any(0), np.pad(np.ones((54, 44), bool), 3))
    assert all(np.array_equal(crop.labels, sample.labels) for crop in crops)
    assert not any(crop.ignore.any() for crop in crops)


@pytest.mark.parametrize("settings", [{"rotate": 30}, {"quarter_turns": True}])
def test_each_band_and_class_is_transformed_identically(settings):
    ring, augmenter = make_ring(), Augmenter(40, AugmentConfig(**settings), thin=True)
    labels = np.stack([ring.labels, np.zeros_like(ring.labels), ring.labels])
    crop = augmenter(Sample(ring.photo[..., [0] * 5], labels), 3)
    expected = augmenter(ring, 3)
    # With five channels, OpenCV rounds coordinates to 1/32 pixel.
    assert np.abs(crop.photo - expected.photo[..., [0] * 5].astype(int)).max() <= 256 / 32
    assert np.array_equal(crop.labels, [expected.labels, 0 * expected.labels, expected.labels])
