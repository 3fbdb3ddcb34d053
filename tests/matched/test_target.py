import multiprocessing

import numpy as np
import pytest
import torch

from edgekit.errors import EdgekitError
from edgekit.images import read_map
from edgekit.labels import read_edges
from edgekit.matched import matching_target
from tests.dense_matching import build_target_costs, compute_pair_count_and_cost


def assert_optimal_target(confidence, label, alpha=25, max_distance=4, min_confidence=0.01):
    """The target lists no pairs, so check that its pixels admit an optimal matching."""
    tensors = (torch.from_numpy(array)[None, None] for array in (confidence, label))
    target = matching_target(*tensors, alpha, max_distance, min_confidence)[0, 0].numpy()
    assert np.isin(target, [0, 1]).all()
    candidates = confidence >= min_confidence
    partners, unpaired = (target == 1) & candidates, (target == 1) & ~candidates
    assert label[unpaired].all()

    settings = confidence, alpha, max_distance
    pairs, cost = compute_pair_count_and_cost(build_target_costs(label, candidates, *settings))
    assert partners.sum() == label.sum() - unpaired.sum() == pairs
    actual = compute_pair_count_and_cost(build_target_costs(label & ~unpaired, partners, *settings))
    assert actual == (pairs, pytest.approx(cost, abs=1e-5))


def make_batch(images=3, annotators=3, size=(20, 24)):
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.rand(images, 1, *size, generator=generator) ** 8
    return probabilities, torch.rand(images, annotators, *size, generator=generator) < 0.15


@pytest.mark.parametrize("seed", range(200))
def test_pairs_and_cost_agree_with_scipy_on_random_cases(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 30, 2))
    confidence = random.random(shape, [np.float32, np.float64][seed % 2]) ** (1 + seed % 7)
    if seed % 5 == 0:
        confidence = confidence.round(seed % 2)  # ties
    label = random.random(shape) < random.uniform(0, 0.6)
    settings = [0, 5, 25, 55], [0, 1, 2, 4, 11, 100], [0, 0.01, 0.3, 0.8]
    assert_optimal_target(
        confidence, label, *(random.choice(options).item() for options in settings)
    )


@pytest.mark.parametrize("name", ["100007", "16004", "2018"])
def test_pairs_and_cost_agree_with_scipy_on_real_crops(shared_data, name):
    confidence = read_map(shared_data / f"pidinet/bsds-test-maps/{name}.png") / np.float32(255)
    label = read_edges([shared_data / f"bsds500/groundTruth/test/{name}.mat"])[0]
    crop = np.s_[80:240, 80:240]
    assert label[crop].sum() > 100
    assert_optimal_target(confidence[crop], label[crop])


@pytest.mark.parametrize("value", [0.0, 0.018, 1.0])
def test_constant_map_reproduces_labels(value):
    probabilities, labels = make_batch()
    target = matching_target(torch.full_like(probabilities, value), labels)
    assert torch.equal(target, labels.float().mean(1, keepdim=True))


def test_min_confidence_is_inclusive():
    probabilities, labels = torch.tensor([[[[0, 0.01]]]]), torch.tensor([[[[True, False]]]])
    assert matching_target(probabilities, labels).flatten().tolist() == [0, 1]


def test_target_is_mean_over_real_annotators():
    probabilities, labels = make_batch(images=4)
    counts = [3, 1, 2, 0]
    target = matching_target(probabilities, labels, annotators=torch.tensor(counts))
    for image, count in enumerate(counts[:3]):
        separate_targets = [
            matching_target(probabilities[None, image], label[None, None])
            for label in labels[image, :count]
        ]
        torch.testing.assert_close(target[image], torch.cat(separate_targets).mean(0))
    assert not target[3].any()


def test_invalid_pixels_are_not_matched():
    probabilities, labels = make_batch()
    valid = torch.ones_like(probabilities, dtype=torch.bool)
    valid[..., 15:] = False
    target = matching_target(probabilities, labels, min_confidence=0, valid=valid)
    cropped = matching_target(probabilities[..., :15], labels[..., :15], min_confidence=0)
    assert torch.equal(target[..., :15], cropped)
    assert not target[..., 15:].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_any_float_type_layout_and_device(dtype, device):
    probabilities, labels = make_batch()
    probabilities, valid = probabilities.to(dtype), probabilities < 0.9
    expected = matching_target(probabilities.float(), labels, valid=valid)
    target = matching_target(
        probabilities.to(device).requires_grad_(),
        labels.to(device, dtype, memory_format=torch.channels_last).requires_grad_(),
        valid=valid.to(device),
        annotators=torch.full((3,), 3, device=device),
    )
    assert (target.dtype, target.device.type) == (torch.float32, device)
    assert not target.requires_grad
    assert torch.equal(target.cpu(), expected)


@pytest.mark.cuda
def test_consecutive_cuda_targets_do_not_share_buffers():
    probabilities, labels = make_batch(images=8, size=(320, 320))
    maps = [probabilities.roll(shift, 0) for shift in range(4)]
    targets = [matching_target(probability_map.cuda(), labels.cuda()) for probability_map in maps]
    for probability_map, target in zip(maps, targets, strict=True):
        assert torch.equal(target.cpu(), matching_target(probability_map, labels))


def test_empty_batch_gives_empty_target():
    assert matching_target(*make_batch(images=0)).shape == (0, 1, 20, 24)


def compute_target_sum():
    return matching_target(*make_batch()).sum().item()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_creates_new_thread_pool():
    expected = compute_target_sum()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_target_sum).get(timeout=60) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probabilities": torch.zeros(3, 20, 24)}, r"\(B, 1, H, W\)"),
        ({"probabilities": torch.full((3, 1, 20, 24), -4.0)}, "sigmoid"),
        ({"probabilities": torch.full((3, 1, 20, 24), torch.inf)}, "sigmoid"),
        ({"probabilities": make_batch()[0].index_fill(3, torch.tensor(5), torch.nan)}, "NaN"),
        ({"labels": torch.zeros(3, 1, 24, 20)}, "labels must have the shape"),
        ({"labels": torch.zeros(2, 1, 20, 24)}, "labels must have the shape"),
        ({"labels": torch.full((3, 1, 20, 24), 0.5)}, "only 0 and 1"),
        ({"labels": torch.full((3, 1, 20, 24), torch.nan)}, "only 0 and 1"),
        ({"valid": torch.ones(3, 20, 24)}, "valid"),
        ({"annotators": torch.tensor([1, 4, 1])}, "annotators"),
        ({"annotators": torch.tensor([1, 1])}, "annotators"),
        ({"alpha": float("nan")}, "alpha"),
        ({"max_distance": -1}, "max_distance"),
        ({"min_confidence": 2}, "min_confidence"),
        ({"distance": "chebyshev"}, "distance"),
        ({"probabilities": torch.zeros(3, 3, 20, 24)}, r"\(B, K, A, H, W\)"),
    ],
)
def test_invalid_input_raises(change, message):
    probabilities, labels = make_batch()
    with pytest.raises(EdgekitError, match=message):
        matching_target(**{"probabilities": probabilities, "labels": labels, **change})


def test_each_class_is_matched_separately():
    probabilities, labels = make_batch(images=6)
    valid = torch.rand(2, 1, 20, 24, generator=torch.Generator().manual_seed(1)) < 0.8
    expected = matching_target(probabilities, labels, valid=valid.repeat_interleave(3, 0))
    actual = matching_target(
        probabilities.view(2, 3, 20, 24), labels.unflatten(0, (2, 3)), valid=valid
    )
    assert torch.equal(actual, expected.view(2, 3, 20, 24))


@pytest.mark.parametrize(("distance", "expected"), [("manhattan", [0, 0]), ("euclidean", [2, 2])])
def test_distance_metric_determines_reachable_pixels(distance, expected):
    probabilities, labels = torch.zeros(2, 1, 1, 4, 4)
    probabilities[..., 2, 2] = labels[..., 0, 0] = 1
    target = matching_target(probabilities, labels, max_distance=3, distance=distance)
    assert target[0, 0].nonzero().tolist() == [expected]
