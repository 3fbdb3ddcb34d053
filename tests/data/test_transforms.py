"""Transforms that a recipe names."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.draw import circle_perimeter, disk
from skimage.morphology import thin

from edgekit import EdgekitError, Sample
from edgekit.config.recipe import AugmentConfig
from edgekit.data.augmentation import Augmenter

CROP = 96
GEOMETRIC = [
    {"name": "Affine", "scale": [0.3, 0.5], "rotate": [-180, 180]},
    {"name": "Affine", "scale": [1.3, 1.7], "shear": [-10, 10]},
    {"name": "Rotate", "limit": 180},
    {"name": "ElasticTransform", "alpha": 100, "sigma": 10},
    {"name": "GridDistortion"},
    {"name": "Perspective", "scale": [0.02, 0.06]},
    {"name": "RandomScale", "scale_limit": [-0.5, 0.5]},
    {"name": "RandomResizedCrop", "size": [CROP, CROP], "scale": [0.8, 1]},
    {"name": "VerticalFlip"},
]


def make_outlined_disc():
    inside, ring = np.zeros((2, CROP, CROP), bool)
    inside[disk((45, 50), 20.5)], ring[circle_perimeter(45, 50, 20)] = True, True
    image = np.dstack([inside * np.uint8(255)] * 3)
    hole = ndimage.binary_erosion(inside, iterations=12)
    return Sample(image, ring[None], hole, inside.astype(np.float32))


def make_augmenter(*transforms, thin=True):
    return Augmenter(CROP, AugmentConfig(flip=False, transforms=transforms), thin)


@pytest.mark.parametrize("transform", GEOMETRIC, ids=lambda config: config["name"])
def test_geometric_transform_keeps_lines_thin_closed_and_aligned(transform):
    augment = make_augmenter(transform | {"p": 1})
    for seed in range(12):
        crop = augment(make_outlined_disc(), seed)
        bright, line = crop.photo[..., 0] > 127, crop.labels[0]
        assert crop.photo.shape == (CROP, CROP, 3)
        assert np.array_equal(thin(line), line)
        assert ndimage.label(line, np.ones((3, 3)))[1] == 1
        assert ndimage.label(~line)[1] == 2  # The interior and the exterior.
        outline = bright ^ ndimage.binary_erosion(bright)
        assert ndimage.distance_transform_edt(~outline)[line].max() <= 2.3
        assert ((crop.teacher_map > 0.5) != bright).sum() < 0.6 * outline.sum()
        assert crop.ignore[tuple(np.argwhere(bright).mean(0).round().astype(int))]


def test_padding_is_ignored_and_masks_stay_filled():
    sample = make_outlined_disc()
    filled = Sample(sample.photo, sample.teacher_map[None] > 0)
    crop = make_augmenter({"name": "Affine", "scale": [0.5, 0.5], "p": 1}, thin=False)(filled, 0)
    assert crop.ignore.mean() == pytest.approx(0.75, abs=0.03)
    assert crop.labels.sum() == pytest.approx(filled.labels.sum() / 4, rel=0.1)


def test_noise_depends_on_seed_and_preserves_labels():
    noisy, plain = make_augmenter({"name": "GaussNoise", "p": 1}), make_augmenter()
    first, repeated, other = (noisy(make_outlined_disc(), seed) for seed in (1, 1, 2))
    assert np.array_equal(first.photo, repeated.photo)
    assert not np.array_equal(first.photo, other.photo)
    assert np.array_equal(first.labels, plain(make_outlined_disc(), 1).labels)


def test_label_offset_shifts_only_labels():
    settings = AugmentConfig(flip=False, label_offset=(2, 1))
    moved, plain = (
        Augmenter(CROP, settings, True)(make_outlined_disc(), 0),
        make_augmenter()(make_outlined_disc(), 0),
    )
    assert np.array_equal(moved.photo, plain.photo)
    assert np.array_equal(moved.labels, np.roll(plain.labels, (1, 2), (1, 2)))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ({"name": "gauss_noise"}, "Did you mean 'GaussNoise'"),
        ({"name": "GaussNoise", "std_rang": [0, 1]}, "Did you mean 'std_range'"),
        ({"name": "Blur", "p": 7}, "'Blur' fails"),
        ({"name": "RandomCrop", "height": 500, "width": 500}, "fails on a crop of 96"),
        ({"name": "Normalize"}, "8-bit RGB"),
        ({"name": "Rotate", "fill_mask": 3}, "transforms the labels itself"),
        ({"name": "Lambda"}, "cannot be used"),
    ],
)
def test_invalid_transform_raises_on_construction(transform, message):
    with pytest.raises(EdgekitError, match=message):
        make_augmenter(transform)


def test_transforms_apply_independently():
    flips = [{"name": name, "p": 0.5} for name in ("HorizontalFlip", "VerticalFlip")]
    augment = Augmenter(8, AugmentConfig(flip=False, transforms=flips), thin=True)
    image = np.zeros((8, 8, 3), np.uint8)
    image[2, 2] = 255
    crops = (augment(Sample(image, np.zeros((1, 8, 8), bool)), seed) for seed in range(60))
    assert len({tuple(np.argwhere(crop.photo[..., 0])[0] // 4) for crop in crops}) == 4
