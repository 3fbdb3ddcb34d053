"""Outlines and center lines derived from filled regions."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.io import loadmat
from skimage.morphology import skeletonize

from edgekit.labels.regions import extract_center_lines, extract_outline, fill_ignored_pixels

Y, X = np.mgrid[:96, :128]
RADIUS = np.hypot(X - 40, Y - 48)
ADJACENT_RECTANGLES = ((abs(Y - 48) < 30) & (abs(X - 64) < 50)) * np.where(X < 64, 1, 2)


def count_components(mask):
    return ndimage.label(mask, np.ones((3, 3)))[1]


def test_adjacent_regions_share_one_outline_and_have_separate_center_lines():
    outline = extract_outline(ADJACENT_RECTANGLES)
    assert (outline[22:75, 20:108].sum(axis=1) == 1).all()
    assert ndimage.label(~outline)[1] == 3
    assert count_components(extract_center_lines(ADJACENT_RECTANGLES)) == 2


@pytest.mark.parametrize("half_width", [1, 2.5, 5])
def test_outline_follows_middle_of_narrow_void_band(half_width):
    band = abs(RADIUS - 22) <= half_width
    filled, remaining_void = fill_ignored_pixels((RADIUS < 22) & ~band, band)
    outline = extract_outline(filled)
    assert not remaining_void.any()
    assert count_components(outline) == 1
    assert abs(RADIUS[outline] - 21.5).max() < 1.2


@pytest.mark.parametrize("void", [RADIUS < 8, RADIUS < 3, abs(X - 110) < 2])
def test_void_inside_one_region_stays_ignored_and_has_no_outline(void):
    disk = RADIUS < 30
    filled, remaining_void = fill_ignored_pixels(disk & ~void, void)
    assert np.array_equal(filled, disk)
    assert np.array_equal(remaining_void, void)


def test_wide_void_between_two_regions_stays_ignored():
    void = abs(X - 64) < 15
    assert np.array_equal(fill_ignored_pixels((X < 64) & ~void, void)[1], void)


@pytest.mark.parametrize("seed", range(8))
def test_center_line_of_thin_region_is_connected_and_one_pixel_wide(seed):
    rng = np.random.default_rng(seed)
    center_row = 48 + 20 * np.sin(X / rng.uniform(15, 30) + rng.uniform(0, 6))
    crack = abs(Y - center_row) < rng.uniform(0.9, 2)
    for x in (30, 95)[: seed % 3]:  # Add wide parts, which are smoothed.
        crack |= np.hypot(X - x, Y - center_row[0, x]) < 22
    line = extract_center_lines(crack)
    assert count_components(line) == 1
    assert line[:, 3:-3].any(axis=0).all()
    assert not (line[1:, 1:] & line[:-1, 1:] & line[1:, :-1] & line[:-1, :-1]).any()


def test_center_lines_cover_cracks_of_crackforest(shared_data):
    for path in sorted((shared_data / "crackforest/groundTruth").iterdir())[::12]:
        crack = loadmat(path, spmatrix=False)["groundTruth"]["Segmentation"][0, 0] == 2
        line, crack = extract_center_lines(crack), np.ascontiguousarray(crack)
        assert count_components(line) == count_components(crack)
        assert (ndimage.distance_transform_edt(~line)[skeletonize(crack)] <= 2).mean() > 0.98
