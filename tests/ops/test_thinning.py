import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import morphology

from edgekit.ops.thinning import drop_isolated_bits, pack, thin, unpack


@pytest.mark.parametrize("seed", range(40))
def test_thinning_agrees_with_skimage_on_noise_and_blobs(seed):
    random = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(random.random(random.integers(1, 150, 2)), seed % 5)
    mask = field >= np.quantile(field, random.uniform(0, 0.7))
    assert np.array_equal(thin(mask), morphology.thin(mask))


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (32, 64), (33, 65), (64, 128), (97, 63)])
@pytest.mark.parametrize("value", [False, True])
def test_constant_masks_at_word_and_tile_boundaries(shape, value):
    mask = np.full(shape, value)
    assert np.array_equal(thin(mask), morphology.thin(mask))


def test_all_512_neighborhoods_agree_with_skimage():
    patterns = (np.arange(512)[:, None] >> np.arange(9) & 1).reshape(512, 3, 3)
    mask = np.hstack(np.pad(patterns, ((0, 0), (1, 1), (1, 1)))).astype(bool)
    assert np.array_equal(thin(mask), morphology.thin(mask))


def test_any_memory_layout_is_accepted_and_unmodified():
    mask = np.random.default_rng(0).random((40, 70)) < 0.8
    from_pillow = np.asarray(Image.fromarray(mask))  # read-only, and its True is the byte 255
    for view in from_pillow, np.asfortranarray(mask), mask[::-1, ::2]:
        original = view.copy()
        assert np.array_equal(thin(view), morphology.thin(view.astype(int)))
        assert np.array_equal(view, original)


def test_only_isolated_pixels_are_dropped():
    mask = np.random.default_rng(0).random((70, 140)) < 0.15
    bits = pack(mask)
    drop_isolated_bits(bits)
    neighborhood_sum = ndimage.convolve(mask.astype(int), np.ones((3, 3), int), mode="constant")
    assert np.array_equal(unpack(bits, mask.shape), mask & (neighborhood_sum > 1))
