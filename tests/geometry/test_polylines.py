from itertools import pairwise

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree
from skimage import draw, morphology

from edgekit.geometry.curves import extract_curves
from edgekit.geometry.polylines import extract_region_border, trace_polylines


def trace_ascii_mask(ascii_mask):
    mask = np.array([[cell == "#" for cell in row] for row in ascii_mask.split()])
    return [
        line.points.tolist() for line in trace_polylines(extract_curves(mask), mask * 1.0, 0.75)
    ]


def test_polylines_are_split_at_junctions():
    assert trace_ascii_mask("##### ..#.. ..#..") == [
        [[0, 0], [2, 0]],
        [[2, 0], [4, 0]],
        [[2, 0], [2, 2]],
    ]


def test_four_connected_diagonal_is_one_segment():
    assert trace_ascii_mask("##.. .##. ..##") == [[[0, 0], [3, 2]]]


def test_loop_ends_with_first_point():
    assert trace_ascii_mask("### #.# ###") == [[[0, 0], [2, 0], [2, 2], [0, 2], [0, 0]]]


def test_empty_mask_and_isolated_pixels_give_no_polylines():
    assert trace_ascii_mask("...") == trace_ascii_mask("#") == trace_ascii_mask("#.# ...") == []


def test_confidence_is_mean_over_line_pixels():
    edges = np.float32([[0.2, 0.2, 0.8, 0, 1, 0.5]])
    assert [
        line.confidence for line in trace_polylines(extract_curves(edges > 0), edges)
    ] == pytest.approx([0.4, 0.75])


def test_large_tolerance_does_not_collapse_loop():
    ring = extract_region_border(np.ones((5, 5), bool))
    (line,) = trace_polylines(extract_curves(ring), ring * 1.0, tolerance=100)
    assert np.ptp(line.points, axis=0).tolist() == [4, 4]


@pytest.mark.parametrize("seed", range(30))
def test_rasterized_polylines_reproduce_mask(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(4, 40, 2)) < rng.uniform(0.2, 0.9)
    mask = morphology.thin(mask) if seed % 2 else mask
    expected = mask & (ndimage.convolve(mask * 1, np.ones((3, 3)), mode="constant") > 1)

    rasterized = np.zeros_like(mask)
    for line in trace_polylines(extract_curves(mask), mask * 1.0):
        for (x0, y0), (x1, y1) in pairwise(line.points.astype(int)):
            rasterized[draw.line(y0, x0, y1, x1)] = True
    assert np.array_equal(rasterized, expected)

    samples = np.concatenate(
        [
            np.linspace(line.points[:-1], line.points[1:], 100).reshape(-1, 2)
            for line in trace_polylines(extract_curves(mask), mask * 1.0, tolerance=0.75)
        ]
    )
    assert KDTree(samples).query(np.argwhere(expected)[:, ::-1])[0].max() < 0.78


def test_region_border_equals_mask_minus_erosion():
    mask = np.random.default_rng(0).random((20, 30)) < 0.8
    assert np.array_equal(extract_region_border(mask), mask & ~ndimage.binary_erosion(mask))
