import numpy as np
import pytest
from scipy import ndimage
from skimage import draw, morphology

from edgekit.geometry.linking import link_lines, remove_border_lines

EIGHT_CONNECTIVITY = np.ones((3, 3))


def draw_segments(*segments, level=200):
    levels = np.zeros((60, 60), np.uint8)
    for segment in segments:
        levels[draw.line(*segment)] = level
    return levels


def test_collinear_gap_is_closed_and_parallel_lines_stay_separate():
    dashed = draw_segments((5, 5, 20, 20), (23, 23, 50, 50))
    assert np.array_equal(link_lines(dashed, 50), draw_segments((5, 5, 50, 50)) > 0)
    for segment in (20, 5, 20, 25), (23, 5, 23, 25), (20, 35, 20, 55):
        parallel = draw_segments((26, 5, 26, 25), segment)
        assert np.array_equal(link_lines(parallel, 50), parallel > 0)


def test_endpoint_is_extended_to_form_junction():
    assert (
        ndimage.label(
            link_lines(draw_segments((10, 5, 10, 55), (14, 30, 50, 30)), 50), EIGHT_CONNECTIVITY
        )[1]
        == 1
    )


def test_short_fragment_does_not_connect_parallel_lines():
    parallel_segments = (10, 5, 10, 55), (19, 5, 19, 55)
    assert np.array_equal(
        link_lines(draw_segments(*parallel_segments, (14, 30, 15, 30)), 50),
        draw_segments(*parallel_segments) > 0,
    )


def test_spurs_and_tiny_components_are_removed_and_branches_remain():
    branches = (30, 5, 30, 55), (30, 40, 50, 40)
    lines = link_lines(draw_segments(*branches, (30, 15, 26, 15), (5, 5, 5, 7), level=255), 20)
    assert not lines[:29].any()
    assert lines[[50, 30, 30], [40, 5, 55]].all()


@pytest.mark.parametrize("rotation_count", range(4))
def test_only_lines_along_border_are_removed(rotation_count):
    other_segments = (0, 45, 30, 59), (4, 5, 4, 40), (59, 10, 50, 45)
    levels = np.rot90(draw_segments(*other_segments, (0, 5, 2, 35)), rotation_count)
    expected = np.rot90(draw_segments(*other_segments), rotation_count)
    assert np.array_equal(remove_border_lines(levels, 50), expected)


def test_double_edge_is_removed_and_crossing_or_distant_weak_line_remains():
    strong = draw_segments((30, 5, 30, 55), level=250)
    assert np.array_equal(
        link_lines(strong + draw_segments((33, 5, 33, 55), level=40), 30), strong > 0
    )
    for weak_segment in (5, 30, 55, 30), (35, 5, 35, 55):
        levels = np.maximum(strong, draw_segments(weak_segment, level=40))
        assert np.array_equal(link_lines(levels, 30), levels > 0)


@pytest.mark.parametrize("rotation_count", range(4))
def test_short_border_tail_is_pruned_and_long_tail_remains(rotation_count):
    slanted = 30, 10, 0, 40
    short_tail, long_tail = (draw_segments(slanted, (0, 40, 0, end)) for end in (46, 55))
    for levels, expected in (short_tail, draw_segments(slanted)), (long_tail, long_tail):
        assert np.array_equal(
            link_lines(np.rot90(levels, rotation_count), 50), np.rot90(expected, rotation_count) > 0
        )


def test_short_component_is_removed_only_if_weak():
    segment = (30, 20, 30, 29)
    assert link_lines(draw_segments(segment, level=200), 50).sum() == 10
    assert not link_lines(draw_segments(segment, level=50), 50).any()


def test_small_hole_is_filled_and_closed_contour_remains():
    doubled = draw_segments((30, 5, 30, 55), (31, 20, 32, 21), (32, 21, 32, 25), (32, 25, 31, 26))
    assert ndimage.label(~link_lines(doubled, 50))[1] == 1
    ring = draw_segments()
    ring[draw.circle_perimeter(30, 30, 4)] = 50
    assert ndimage.label(~link_lines(ring, 50))[1] == 2


@pytest.mark.parametrize("seed", range(40))
def test_random_map_gives_thin_lines_without_tiny_components(seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(0, 256, rng.integers(1, 70, 2), np.uint8)
    cutoff = int(rng.integers(100, 256))
    lines = link_lines(levels, cutoff)
    assert np.array_equal(morphology.thin(lines), lines)
    assert (np.bincount(ndimage.label(lines, EIGHT_CONNECTIVITY)[0].ravel())[1:] > 4).all()
    if lines.any():
        assert ndimage.distance_transform_edt(levels < cutoff)[lines].max() < 4


@pytest.mark.parametrize(
    ("shape", "cutoff", "message"),
    [((4, 4, 1), 50, "levels must"), ((4, 4), 0, "cutoff must"), ((4, 4), 256, "cutoff must")],
)
def test_invalid_argument_is_rejected(shape, cutoff, message):
    with pytest.raises(ValueError, match=message):
        link_lines(np.zeros(shape, np.uint8), cutoff)
