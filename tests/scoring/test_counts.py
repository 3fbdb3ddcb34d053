"""Match counts against SciPy's maximum matching, hand-worked cases and MATLAB's scores."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree
from skimage import morphology

from edgekit.errors import EdgekitError
from edgekit.images import read_map
from edgekit.labels import read_edges
from edgekit.scoring.counts import count_matches
from edgekit.scoring.evaluation import evaluate
from edgekit.scoring.folders import pair_folders

BERKELEY_SAMPLE = "bsds-bench-sample/png", "bsds-bench-sample/groundTruth"
PIDINET = "pidinet/bsds-test-maps", "bsds500/groundTruth/test"


def iterate_binary_maps(prediction, thresholds, thin, drop_isolated=False):
    for threshold in np.linspace(1 / (thresholds + 1), 1 - 1 / (thresholds + 1), thresholds):
        mask = prediction / 255 >= threshold
        if thin:
            mask = morphology.thin(mask)
        if drop_isolated:
            mask &= ndimage.convolve(mask * 1, np.ones((3, 3), int), mode="constant") > 1
        yield mask


def count_maximum_matching(label, mask, radius):
    trees = KDTree(np.argwhere(label)), KDTree(np.argwhere(mask))
    adjacency = trees[0].sparse_distance_matrix(trees[1], radius, output_type="coo_matrix")
    adjacency.data[:] = 1
    return (maximum_bipartite_matching(adjacency.tocsr()) >= 0).sum()


def assert_counts_match_scipy(prediction, labels, tolerance, thresholds, **steps):
    counts = count_matches(prediction, labels, tolerance=tolerance, thresholds=thresholds, **steps)
    radius = tolerance * np.hypot(*prediction.shape)
    for row, mask in zip(counts, iterate_binary_maps(prediction, thresholds, **steps), strict=True):
        pair_counts = [count_maximum_matching(label, mask, radius) for label in labels]
        assert row[[0, 1, 3]].tolist() == [sum(pair_counts), labels.sum(), mask.sum()]
        assert max(pair_counts) <= row[2] <= min(sum(pair_counts), mask.sum())


@pytest.mark.parametrize("seed", range(48))
def test_counts_agree_with_scipy_on_random_maps(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 90, 2))
    prediction = ndimage.uniform_filter(rng.integers(0, 256, shape, np.uint8), 1 + seed % 3)
    labels = rng.random((rng.integers(1, 4), *shape)) < rng.uniform(0, 0.2)
    steps = {"thin": seed % 2 == 0, "drop_isolated": seed % 8 < 2}
    assert_counts_match_scipy(
        prediction, labels, rng.uniform(0, 0.06), rng.integers(1, 20), **steps
    )


@pytest.mark.parametrize("thin", [False, True])
def test_counts_agree_with_scipy_on_real_map(shared_data, thin):
    prediction = read_map(shared_data / "pidinet/bsds-test-maps/100007.png")[60:220, 100:300]
    labels = read_edges([shared_data / "bsds500/groundTruth/test/100007.mat"])[:, 60:220, 100:300]
    assert_counts_match_scipy(prediction, labels, 0.017, 19, thin=thin)


def count_row_matches(prediction_row, *labels, radius=2.0):
    """Return the counts of one-row images that are written with # for each set pixel."""
    masks = np.array(
        [[[character == "#" for character in row]] for row in (prediction_row, *labels)]
    )
    tolerance = radius / np.hypot(1, len(prediction_row)) + 1e-9
    prediction = masks[0] * np.uint8(255)
    counts = count_matches(prediction, masks[1:], tolerance=tolerance, thresholds=1, thin=False)
    return counts[0].tolist()


def test_cardinality_takes_priority_over_distance():
    assert count_row_matches("..#.#", "#.#..") == [2, 2, 2, 2]


def test_each_annotator_matches_nearest_pixel_and_pixel_counts_once():
    assert count_row_matches("#.#..", "..#..", "...#.") == [2, 2, 1, 2]
    assert count_row_matches("#.#..", "..#..", "#....") == [2, 2, 2, 2]


def test_tolerance_is_inclusive():
    assert count_row_matches("#...", "..#.")[0] == 1
    assert count_row_matches("#...", "...#")[0] == 0


@pytest.mark.parametrize("thresholds", [5, 99, 100, 1000])
def test_threshold_rounding_matches_toolbox(thresholds):
    assert_counts_match_scipy(
        np.arange(256, dtype=np.uint8)[None], np.ones((1, 1, 256), bool), 0, thresholds, thin=False
    )


def test_empty_prediction_or_label_has_no_matches():
    for gray_level, label_value, expected in (0, True, [0, 24, 0, 0]), (255, False, [0, 0, 0, 12]):
        prediction, labels = np.full((3, 4), gray_level, np.uint8), np.full((2, 3, 4), label_value)
        counts = count_matches(prediction, labels, tolerance=1, thresholds=3, thin=False)
        assert counts.tolist() == [expected] * 3


def test_counts_are_independent_of_memory_layout():
    rng = np.random.default_rng(0)
    prediction, label = rng.integers(0, 256, (30, 40), np.uint8), rng.random((30, 40)) < 0.1
    options = {"tolerance": 0.05, "thresholds": 9, "thin": True}
    expected = count_matches(prediction, label[None], **options)
    from_pillow = np.asarray(Image.fromarray(label))  # Read-only, and True is stored as 255.
    for label_variant in from_pillow, np.asfortranarray(label), label * 255:
        counts = count_matches(np.asfortranarray(prediction), label_variant[None], **options)
        assert np.array_equal(counts, expected)


def test_large_tolerance_does_not_materialize_candidate_pairs():
    prediction, labels = np.full((300, 300), 255, np.uint8), np.eye(300, dtype=bool)[None]
    options = {"tolerance": 1, "thresholds": 1, "thin": False}
    count_matches(prediction[:2, :2], labels[:, :2, :2], **options)
    tracemalloc.start()
    counts = count_matches(prediction, labels, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts.tolist() == [[300, 300, 300, 90_000]]
    assert peak_bytes < 2 * labels.sum() * prediction.size  # Two bytes for each candidate pair.


@pytest.mark.parametrize(
    ("prediction", "labels", "tolerance", "message"),
    [
        (np.zeros((4, 4)), np.zeros((1, 4, 4), bool), 0.1, "uint8"),
        (np.zeros((0, 4), np.uint8), np.zeros((1, 0, 4), bool), 0.1, "uint8"),
        (np.zeros((4, 4), np.uint8), np.zeros((1, 4, 5), bool), 0.1, "4x4 but .* 4x5"),
        (np.zeros((4, 4), np.uint8), np.zeros((4, 4), bool), 0.1, "Labels"),
        (np.zeros((4, 4), np.uint8), np.zeros((1, 4, 4), bool), -1, "tolerance"),
        (np.zeros((4, 4), np.uint8), np.zeros((1, 4, 4), bool), np.nan, "tolerance"),
    ],
)
def test_invalid_input_raises(prediction, labels, tolerance, message):
    with pytest.raises(EdgekitError, match=message):
        count_matches(prediction, labels, tolerance=tolerance, thresholds=3, thin=False)


@pytest.mark.parametrize(
    ("directories", "protocol", "thresholds", "expected"),
    [
        (BERKELEY_SAMPLE, "suppressed", 5, [0.704628, 0.708698, 0.307627]),  # from MATLAB
        (PIDINET, "standard", 99, [0.806598, 0.822788, 0.834477]),  # from MATLAB
        (PIDINET, "crisp", 99, [0.6015, 0.6084, 0.6016]),  # from two other exact solvers
    ],
)
def test_scores_match_reference_implementations(
    shared_data, directories, protocol, thresholds, expected
):
    cases = pair_folders(*(shared_data / directory for directory in directories))
    scores = evaluate(cases, protocols=[protocol], thresholds=thresholds).as_json()[protocol]
    assert [scores["ods"], scores["ois"], scores["ap"]] == pytest.approx(expected, abs=3e-4)
