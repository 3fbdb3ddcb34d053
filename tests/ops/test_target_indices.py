import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edgekit.ops.matching.target import match_target_indices
from tests.dense_matching import FORBIDDEN_COST, build_target_costs, compute_pair_count_and_cost

SETTINGS = {"alpha": 25, "max_distance": 4, "min_confidence": 0.01, "distance": "manhattan"}


def pack_mask(mask):
    padding = [(0, 0)] * (mask.ndim - 1) + [(0, -mask.shape[-1] % 64)]
    return np.packbits(np.pad(mask, padding), axis=-1, bitorder="little")


def make_random_case(seed, max_shape):
    """Return a map with many tied values, label masks, a validity mask and settings."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, max_shape).tolist())
    confidence = rng.random(shape, [np.float32, np.float64][seed % 2]) ** (1 + seed % 7)
    labels = rng.random((3, *shape)) < rng.uniform(0, 0.5)
    settings = {
        "alpha": rng.choice([0, 5, 25, 55]).item(),
        "max_distance": rng.choice([0, 1, 2.5, 4, 6, 11, 100]).item(),
        "min_confidence": rng.choice([0, 0.01, 0.3, 0.8]).item(),
        "distance": rng.choice(["manhattan", "euclidean"]).item(),
    }
    return confidence.round(seed % 5), labels, rng.random(shape) < rng.choice([0.8, 1]), settings


@pytest.mark.parametrize("seed", range(100))
def test_pair_count_and_cost_match_scipy(seed):
    confidence, labels, valid, settings = make_random_case(seed, max_shape=(20, 30))
    indices = match_target_indices(confidence, pack_mask(labels), pack_mask(valid), **settings)

    labels &= valid
    assert (indices.dtype, len(indices)) == (np.int32, labels.sum())
    candidates = valid & (confidence >= settings.pop("min_confidence"))
    indices_by_annotator = np.split(indices, np.cumsum(labels.sum((1, 2)))[:-1])
    for label_mask, targets in zip(labels, indices_by_annotator, strict=True):
        costs = build_target_costs(label_mask, candidates, confidence, **settings)
        # An unmatched label returns its own pixel, which is no candidate or has another partner.
        is_label_pixel = targets == np.flatnonzero(label_mask)
        is_shared = np.bincount(targets, minlength=confidence.size)[targets] > 1
        is_matched = ~is_label_pixel | (candidates.ravel()[targets] & ~is_shared)
        partners = targets[is_matched]
        assert len(set(partners)) == len(partners)
        assert candidates.ravel()[partners].all()
        pair_costs = costs[is_matched, np.searchsorted(np.flatnonzero(candidates), partners)]
        assert (pair_costs < FORBIDDEN_COST).all()
        expected_count, expected_cost = compute_pair_count_and_cost(costs)
        assert len(partners) == expected_count
        assert pair_costs.sum() == pytest.approx(expected_cost, abs=1e-5)


def test_ties_are_broken_as_in_released_version():
    """A resumed run must get the targets of the version that started it."""
    checksum = 0
    for seed in range(200):
        max_shape = [(30, 150), (4, 4)][seed % 4 == 0]  # In a tiny one, costs exceed MAX_KEY_COST.
        confidence, labels, valid, settings = make_random_case(seed, max_shape)
        indices = match_target_indices(confidence, pack_mask(labels), pack_mask(valid), **settings)
        checksum = zlib.crc32(indices, checksum)
    assert checksum == 3569218580


def test_euclidean_neighborhood_includes_more_diagonal_offsets():
    confidence, labels = np.zeros((3, 4)), np.zeros((1, 3, 4), bool)
    confidence[2, 3] = labels[0, 0, 0] = 1
    for distance, expected in ("manhattan", [0]), ("euclidean", [11]):
        settings = SETTINGS | {"distance": distance}
        indices = match_target_indices(confidence, pack_mask(labels), None, **settings)
        assert indices.tolist() == expected


def test_padding_bits_are_ignored():
    packed_labels = np.full((1, 2, 8), 255, np.uint8)
    indices = match_target_indices(np.zeros((2, 3)), packed_labels, None, **SETTINGS)
    assert indices.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 5, 7), (2, 0, 7)])
def test_no_labels_give_no_indices(shape):
    packed_labels = pack_mask(np.zeros(shape, bool))
    assert match_target_indices(np.ones(shape[1:]), packed_labels, None, **SETTINGS).shape == (0,)


def test_concurrent_calls_match_serial_calls():
    rng = np.random.default_rng(0)
    confidences = rng.random((16, 96, 96), np.float32) ** 20
    packed_labels = pack_mask(rng.random((4, 96, 96)) < 0.2)

    def match_image(confidence):
        return match_target_indices(confidence, packed_labels, None, **SETTINGS).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(match_image, confidences)) == list(map(match_image, confidences))


@pytest.mark.parametrize("value", [np.nan, np.inf, -0.1, 1.1])
def test_out_of_range_confidence_is_rejected_and_next_call_is_unaffected(value):
    packed_labels = pack_mask(np.array([[[1, 0, 0]]], bool))
    with pytest.raises(ValueError, match=r"confidence must be in \[0, 1\]"):
        match_target_indices(np.array([[0, value, 0]]), packed_labels, None, **SETTINGS)
    indices = match_target_indices(np.array([[0, 0, 0.9]]), packed_labels, None, **SETTINGS)
    assert indices.tolist() == [2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("confidence", np.zeros((1, 2, 3))),
        ("confidence", np.zeros((2, 3), np.float16)),
        ("packed_labels", np.zeros((1, 2, 1), np.uint8)),
        ("packed_labels", np.zeros((1, 2, 8), bool)),
        ("packed_valid", np.zeros((3, 8), np.uint8)),
        ("alpha", np.nan),
        ("max_distance", -1),
        ("distance", "chebyshev"),
    ],
)
def test_invalid_argument_is_named_in_error(name, value):
    arguments = SETTINGS | {
        "confidence": np.zeros((2, 3)),
        "packed_labels": np.zeros((1, 2, 8), np.uint8),
        "packed_valid": None,
    }
    with pytest.raises(ValueError, match=f"^{name} must"):
        match_target_indices(**arguments | {name: value})
