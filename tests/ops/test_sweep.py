import zlib

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist

from edgekit._utils.parallel import map_in_threads
from edgekit.ops.matching.cardinality import count_pairs
from edgekit.ops.matching.levels import LevelChanges, count_pixels, count_union_pixels
from edgekit.ops.matching.neighbors import find_label_nodes, make_neighborhood
from edgekit.ops.matching.sweep import match_levels
from edgekit.ops.matching.tiles import make_tile_grid
from edgekit.scoring.counts import count_matches
from tests.dense_matching import build_benchmark_costs, compute_pair_count_and_cost

UNSET_STOP_FLAG = bytearray(1)


def make_level_changes(masks, neighborhood):
    """Encode arbitrary `masks` as levels, which may differ more than those of a real map."""
    differences = np.diff(masks.astype(int), axis=0, prepend=0)
    fields = []
    for sign in 1, -1:
        nodes = [
            find_label_nodes(difference == sign, neighborhood)[1:] for difference in differences
        ]
        fields += [np.concatenate(nodes), np.cumsum([0, *map(len, nodes)])]
    return LevelChanges(*fields)


def make_random_masks(rng, shape, density=0.5):
    label_mask = rng.random(shape) < rng.uniform(0, density)
    flips = rng.random((8, *shape)) < rng.uniform(0, 0.4 * density, (8, 1, 1))
    return label_mask, np.logical_xor.accumulate(flips)


@pytest.mark.parametrize("seed", range(150))
def test_incremental_matching_has_scipy_cardinality_and_cost(seed):
    rng = np.random.default_rng(seed)
    shape, radius = tuple(rng.integers(1, 26, 2)), rng.choice([0, 1, 1.5, 2.9, 4.34, 50])
    label_mask, masks = make_random_masks(rng, shape)
    neighborhood = make_neighborhood(shape, radius, np.hypot, 100)
    label_nodes = find_label_nodes(label_mask, neighborhood)

    for level_count, mask in enumerate(masks, start=1):
        changes = make_level_changes(masks[:level_count], neighborhood)
        # The second annotator reuses the buffers of the first.
        first, (matched_pixels, partners) = match_levels(changes, [label_nodes] * 2, neighborhood)
        counts = count_pixels(matched_pixels)
        union_counts = count_union_pixels(
            [first.matched_pixels, matched_pixels], neighborhood.node_count
        )
        matched_labels = np.flatnonzero(partners[1:])
        pixel_nodes = find_label_nodes(mask, neighborhood)[1:].tolist()
        columns = [pixel_nodes.index(node) for node in partners[1:][matched_labels]]
        costs = build_benchmark_costs(label_mask, mask, radius)
        assert len(set(columns)) == len(matched_labels) == counts[-1] == union_counts[-1]
        assert (
            len(matched_labels),
            costs[matched_labels, columns].sum(),
        ) == compute_pair_count_and_cost(costs)


def make_annotated_map(shape=(90, 130)):
    """Return a noisy map and three annotators' lines, with many matchings of equal cost."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices(shape)
    labels = np.array([(rows + shift) % 9 * ((columns - shift) % 14) == 0 for shift in range(3)])
    return rng.integers(0, 256, shape, np.uint8), labels


def count_at_large_radius(thin):
    return count_matches(*make_annotated_map(), tolerance="15px", thresholds=20, thin=thin)


@pytest.mark.parametrize(("thin", "checksum"), [(False, 1107257682), (True, 50882285)])
def test_ties_are_broken_as_in_released_version(thin, checksum):
    """Precision depends on which of several optimal matchings is found."""
    assert zlib.crc32(count_at_large_radius(thin)) == checksum


def test_counts_do_not_depend_on_idle_workers():
    (counts,) = map_in_threads(count_at_large_radius, [True], workers=3)
    assert np.array_equal(counts, count_at_large_radius(True))


def test_int64_prices_give_counts_of_int32_prices(monkeypatch):
    expected = count_at_large_radius(True)
    monkeypatch.setattr("edgekit.ops.matching.sweep._INT32_PAIR_GAIN", 0)
    assert np.array_equal(count_at_large_radius(True), expected)


@pytest.mark.parametrize("seed", range(300))
def test_cardinality_matching_has_scipy_cardinality(seed):
    rng = np.random.default_rng(seed)
    shape = [rng.integers(1, 60, 2), (3, 1400), (700, 5)][seed % 10 // 4]
    radius = rng.choice([0, 1, 1.5, 4.34, 7.9, 8, 8.1, 17, 300])
    label_mask, masks = make_random_masks(rng, shape, density=rng.choice([0.03, 0.2]))
    neighborhood = make_neighborhood(tuple(shape), radius, np.hypot, 100)
    label_nodes = find_label_nodes(label_mask, neighborhood)
    counts, partners = count_pairs(
        make_level_changes(masks, neighborhood),
        label_nodes,
        neighborhood,
        make_tile_grid(neighborhood),
        UNSET_STOP_FLAG,
    )

    matched_labels = np.flatnonzero(partners)
    matched_pixels = {*partners[matched_labels]} & {*find_label_nodes(masks[-1], neighborhood)}
    assert len(matched_pixels) == len(matched_labels) == counts[-1]
    assert np.isin(
        partners[matched_labels] - label_nodes[matched_labels].astype(int), neighborhood.offsets
    ).all()

    for count, mask in zip(counts, masks, strict=True):
        adjacency = csr_array(cdist(np.argwhere(label_mask), np.argwhere(mask)) <= radius)
        assert count == (maximum_bipartite_matching(adjacency) >= 0).sum()
