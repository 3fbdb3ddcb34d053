from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree
from skimage import measure, morphology
from skimage.metrics import adapted_rand_error

from edgekit.errors import EdgekitError
from edgekit.geometry import build_region_hierarchy, segment_regions, trace_polygons
from edgekit.geometry.merging import AREA_EXPONENT, FULL_WEIGHT_AREA
from edgekit.geometry.regions import upscale_regions
from edgekit.geometry.watershed import label_components


def make_voronoi_cells(size=160, seed=0):
    """Return the ids of nine cells, and their boundaries of one pixel's width."""
    centers = np.indices((3, 3)).reshape(2, -1).T + np.random.default_rng(seed).uniform(
        0.3, 0.7, (9, 2)
    )
    pixels = np.moveaxis(np.indices((size, size)) + 0.5, 0, -1) * 3 / size
    cells = KDTree(centers).query(pixels)[1] + 1
    lines = np.diff(cells, axis=0, append=cells[-1:]) != 0
    return cells, lines | (np.diff(cells, axis=1, append=cells[:, -1:]) != 0)


def merge_by_brute_force(basins, gray_levels):
    """Yield the strength and the partition of each merge, with all borders measured again."""
    regions = basins.copy()
    while len(np.unique(regions)) > 1:
        borders, areas = defaultdict(list), np.bincount(regions.ravel())
        for first in np.ndindex(regions.shape):
            for second in (max(first[0] - 1, 0), first[1]), (first[0], max(first[1] - 1, 0)):
                if regions[first] != regions[second]:
                    pair = tuple(sorted((regions[first], regions[second])))
                    borders[pair].append(max(gray_levels[first], gray_levels[second]) / 255)
        strength, pair = min(
            (np.mean(values) * (areas[list(pair)].min() / FULL_WEIGHT_AREA) ** AREA_EXPONENT, pair)
            for pair, values in borders.items()
        )
        regions = np.where(regions == pair[1], pair[0], regions)
        yield strength, regions


def assert_valid_partition(regions):
    assert regions.dtype == np.int32
    assert np.array_equal(np.unique(regions), np.arange(1, regions.max() + 1))
    assert measure.label(regions, connectivity=1).max() == regions.max()


def compute_signed_area(ring):
    x, y = ring.T
    return (x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


@pytest.mark.parametrize("seed", range(3))
def test_components_match_scikit_image(seed):
    values = np.random.default_rng(seed).integers(0, 3, (31, 47)) * 2**40
    assert np.array_equal(label_components(values), measure.label(values, connectivity=1))


@pytest.mark.parametrize("seed", range(3))
def test_hierarchy_matches_brute_force_merging(seed):
    gray_levels = np.random.default_rng(seed).integers(1, 256, (15, 19), np.uint8)
    hierarchy = build_region_hierarchy(gray_levels)
    minima = measure.label(morphology.local_minima(gray_levels, connectivity=1), connectivity=1)
    assert np.array_equal(hierarchy.basins[minima > 0], minima[minima > 0])
    strengths, partitions = zip(*merge_by_brute_force(hierarchy.basins, gray_levels), strict=True)
    np.testing.assert_allclose(hierarchy.levels, strengths)
    for index in np.flatnonzero(np.diff(strengths) > 1e-9):
        actual = hierarchy.cut(strengths[index] + 1e-10)
        assert_valid_partition(actual)
        assert np.array_equal(measure.label(actual), measure.label(partitions[index]))
    assert hierarchy.cut(1).max() == 1


@pytest.mark.parametrize("style", ["thin", "thick", "gaps", "noisy"])
def test_cells_are_recovered_from_each_style_of_map(style):
    cells, lines = make_voronoi_cells()
    rng = np.random.default_rng(0)
    boundaries = {
        "thin": lines,
        "thick": ndimage.binary_dilation(lines, iterations=2),
        "gaps": lines & (np.indices(lines.shape).sum(0) % 23 > 4),
        "noisy": np.exp(-(ndimage.distance_transform_edt(~lines) ** 2) / 8) * 0.8
        + rng.uniform(0, 0.2, lines.shape),
    }[style]
    regions = segment_regions(boundaries)
    assert_valid_partition(regions)
    assert regions.max() == cells.max()
    assert adapted_rand_error(cells * ~lines, regions)[0] < 0.03


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (20, 30)])
def test_degenerate_maps_give_valid_partitions(shape):
    for value in 0.0, 1.0:
        assert (segment_regions(np.full(shape, value)) == 1).all()
    assert_valid_partition(segment_regions(np.random.default_rng(0).random(shape).T, 0))


@pytest.mark.parametrize(
    ("boundaries", "level", "message"),
    [
        (np.zeros((4, 4, 3)), 0.5, "shape"),
        (np.zeros((0, 4)), 0.5, "nonempty"),
        (np.full((4, 4), np.nan), 0.5, "NaN"),
        (np.full((4, 4), 255.0), 0.5, "to 255"),
        (np.eye(4, dtype=np.uint8), 0.5, "as bool"),
        (np.zeros((4, 4)), 30, "`level`"),
        (np.zeros((4, 4)), np.nan, "`level`"),
    ],
)
def test_invalid_arguments_are_rejected(boundaries, level, message):
    with pytest.raises(EdgekitError, match=message):
        segment_regions(boundaries, level)


def test_upscaled_borders_follow_ridges_between_pixels():
    large_cells, large_lines = make_voronoi_cells(320)
    ridges = np.exp(-((ndimage.distance_transform_edt(~large_lines) / 12) ** 2))
    gray_levels = measure.block_reduce(ridges * 255, 8, np.mean).astype(np.uint8)
    small_cells = make_voronoi_cells(40)[0].astype(np.int32)
    regions = upscale_regions(small_cells, gray_levels, large_cells.shape)
    assert_valid_partition(regions)
    labels, repeated = large_cells * ~large_lines, small_cells.repeat(8, 0).repeat(8, 1)
    assert adapted_rand_error(labels, regions)[0] < adapted_rand_error(labels, repeated)[0] / 2


@pytest.mark.parametrize("simplify", [0, 1.5, 50])
@pytest.mark.parametrize("id_count", [2, 4])
def test_polygons_share_borders_and_tile_image(id_count, simplify):
    noise = np.random.default_rng(0).random((id_count, 30, 40))
    regions = label_components(ndimage.gaussian_filter(noise, (0, 0.7, 0.7)).argmax(0) + 1)
    polygons = trace_polygons(regions, simplify)
    assert [polygon.id for polygon in polygons] == list(range(1, regions.max() + 1))
    rings = [ring for polygon in polygons for ring in (polygon.exterior, *polygon.holes)]
    assert len(rings) > len(polygons)
    assert sum(map(compute_signed_area, rings)) == regions.size
    segments = Counter(pair for ring in rings for pair in pairwise(map(tuple, ring.tolist())))
    for (start, stop), count in segments.items():
        is_frame = start[0] == stop[0] in (-0.5, 39.5) or start[1] == stop[1] in (-0.5, 29.5)
        assert is_frame or segments[stop, start] == count
    for ring in rings:
        assert (ring[0] == ring[-1]).all()
        assert len(np.unique(ring, axis=0)) == len(ring) - 1 >= 3
    if not simplify:
        centers = np.argwhere(regions)[:, ::-1]
        for polygon in polygons:
            is_inside = measure.points_in_poly(centers, polygon.exterior)
            for hole in polygon.holes:
                is_inside &= ~measure.points_in_poly(centers, hole)
            assert np.array_equal(is_inside, regions.ravel() == polygon.id)
            assert polygon.area == is_inside.sum()


def test_simplified_voronoi_cells_have_few_points():
    polygons = trace_polygons(make_voronoi_cells()[0], simplify=1.5)
    assert max(len(polygon.exterior) for polygon in polygons) <= 10
    assert trace_polygons(np.zeros((3, 3), int)) == []
