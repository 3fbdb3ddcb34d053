"""The Metrics give the scores of `evaluate`, for any batching, class count and process count."""

import pickle
import threading
import warnings
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy.ndimage import binary_dilation
from torchmetrics import MetricCollection

from edgekit._utils.parallel import get_stop_flag
from edgekit.errors import EdgekitError
from edgekit.metrics import BoundaryScore, SaliencyScore, SkeletonScore, create_metric
from edgekit.scoring.evaluation import evaluate
from edgekit.scoring.settings import ScoreSettings
from tests.processes import run_on_forked_ranks
from tests.synthetic_maps import make_cases, make_circle_pair

PAIRS = [make_circle_pair(seed, noise=0.6) for seed in range(5)]
PREDS = torch.from_numpy(np.stack([prediction for prediction, _ in PAIRS]))[:, None] / 255
TARGETS = torch.from_numpy(np.stack([labels for _, labels in PAIRS]))

# Class 0 is PAIRS. Class 1 has its predictions shifted by one pixel, and class 2 has no labels.
SHIFTED_PAIRS = [(np.roll(prediction, 1, axis=1), labels) for prediction, labels in PAIRS]
CLASS_PREDS = torch.cat([PREDS, PREDS.roll(1, dims=3), PREDS], dim=1)
CLASS_TARGETS = torch.stack([TARGETS, TARGETS, torch.zeros_like(TARGETS)], dim=1)

METRIC_CLASSES = {"edge": BoundaryScore, "skeleton": SkeletonScore, "saliency": SaliencyScore}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TIMEOUT_SECONDS = 60


def compute_reference(task="edge", protocol="crisp", pairs=PAIRS):
    return evaluate(make_cases(pairs), task, protocols=[protocol]).scores(protocol)


def assert_scores_equal(actual, expected):
    actual = {name: score.item() for name, score in actual.items()}
    assert actual == pytest.approx(expected, abs=1e-12, nan_ok=True)


def assert_class_scores_equal(actual, task="edge", protocol="crisp"):
    first, second = (compute_reference(task, protocol, pairs) for pairs in (PAIRS, SHIFTED_PAIRS))
    assert actual.keys() == {*first, *(f"{name}_per_class" for name in first)}
    for name in first:
        expected = [first[name], second[name], np.nan]
        np.testing.assert_allclose(actual[f"{name}_per_class"], expected, atol=1e-12)
        np.testing.assert_allclose(actual[name], (first[name] + second[name]) / 2, atol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", METRIC_CLASSES)
def test_scores_equal_evaluate(task, device):
    metric = METRIC_CLASSES[task](workers=1).to(device)
    preds, targets = PREDS.to(device), TARGETS.to(device)
    metric.update(preds[:4].half(), targets[:4], ids=torch.arange(4, device=device))
    metric.update([preds[4, 0].clone().requires_grad_()], [targets[4, 0].float()], ids=[4])
    scores = metric.to(torch.half).compute()
    assert_scores_equal(scores, compute_reference(task, "standard"))
    assert {score.device.type for score in scores.values()} == {device}


def test_forward_returns_batch_scores_and_accumulates():
    metric = BoundaryScore("crisp")
    metric.update(PREDS[:1], TARGETS[:1])
    assert_scores_equal(metric(PREDS[1:3], TARGETS[1:3]), compute_reference(pairs=PAIRS[1:3]))
    metric.update(PREDS[3:4], TARGETS[3:4])
    metric = pickle.loads(pickle.dumps(metric))
    metric(PREDS[4:], TARGETS[4:])
    assert_scores_equal(metric.compute(), compute_reference())
    assert np.array_equal(metric.curve(), evaluate(make_cases(PAIRS)).curve("crisp"))
    metric.reset()
    metric.update(PREDS[0, 0], TARGETS[0], ids="a")
    assert_scores_equal(metric.compute(), compute_reference(pairs=PAIRS[:1]))


@pytest.mark.parametrize("ids", [list(range(5)), torch.arange(5), np.arange(5), tuple("abcde")])
def test_repeated_ids_count_once(ids):
    metric = create_metric("edge", "crisp", None)
    metric.update(PREDS, TARGETS, ids)
    metric.update(PREDS[:2], TARGETS[:2], list(ids[:2]))
    assert_scores_equal(metric.compute(), compute_reference())


def test_collection_does_not_share_states():
    protocols = {"a": "crisp", "b": "standard", "c": "crisp"}
    metrics = MetricCollection(
        {name: BoundaryScore(protocol) for name, protocol in protocols.items()}
    )
    metrics.update(torch.zeros_like(PREDS[:1]), TARGETS[:1])  # Equal counts under all protocols.
    metrics.reset()
    for index in range(5):
        metrics.update(PREDS[index : index + 1], TARGETS[index : index + 1], ids=[index])
    assert_scores_equal(metrics["c"].compute(), compute_reference())
    scores = metrics.compute()
    for name, protocol in protocols.items():
        actual = {key[2:]: score for key, score in scores.items() if key[0] == name}
        assert_scores_equal(actual, compute_reference(protocol=protocol))


def test_merge_state_and_state_dict_include_queued_images():
    first, second, restored = (BoundaryScore("crisp") for _ in range(3))
    first.update(PREDS[:2], TARGETS[:2])
    second.update(PREDS[2:], TARGETS[2:])
    first.merge_state(second)
    first.persistent(True)
    restored.load_state_dict(first.state_dict())
    assert len(restored.result().rows) == 5
    assert_scores_equal(first.compute(), compute_reference())
    with pytest.raises(EdgekitError, match="Cannot merge"):
        first.merge_state(BoundaryScore("standard"))


def test_thick_labels_are_thinned_as_in_evaluate(caplog):
    thick_labels = binary_dilation(PAIRS[0][1][0], iterations=2)[None]
    scores = BoundaryScore("crisp")(PREDS[:1], [thick_labels])
    assert "Thick labels were thinned" in caplog.text
    assert_scores_equal(scores, compute_reference(pairs=[(PAIRS[0][0], thick_labels)]))


@pytest.mark.parametrize("task", METRIC_CLASSES)
def test_classes_are_scored_separately_and_absent_class_is_excluded(task, caplog):
    metric = METRIC_CLASSES[task](num_classes=3)
    metric.update(CLASS_PREDS[:2], CLASS_TARGETS[:2])
    metric.update(CLASS_PREDS[2:3], CLASS_TARGETS[2:3, :, 0])
    metric.update(list(CLASS_PREDS[3:]), [CLASS_TARGETS[3], CLASS_TARGETS[4, :, 0]])
    assert_class_scores_equal(metric.compute(), task, "standard")
    assert "Class 2 has no label in any image" in caplog.text
    expected_curve = evaluate(make_cases(SHIFTED_PAIRS), task).curve("standard")
    np.testing.assert_allclose(metric.curve(class_index=1), expected_curve)


def test_false_positives_count_on_images_without_class_labels():
    line = torch.zeros(16, 16, dtype=torch.bool)
    line[:, 8] = True
    targets = line.repeat(2, 2, 1, 1)
    targets[1, 1] = False
    scores = create_metric("edge", "crisp", num_classes=2)(line.repeat(2, 2, 1, 1).float(), targets)
    assert scores["ods_per_class"].tolist() == pytest.approx([1, 2 / 3])
    assert scores["ods"].item() == pytest.approx(5 / 6)


def test_ignore_mask_applies_to_all_classes_and_permits_nan():
    ignore = torch.zeros(5, 1, 48, 64, dtype=torch.bool)
    ignore[..., 36:] = True
    metric = BoundaryScore("crisp", num_classes=3)
    targets = CLASS_TARGETS.long().masked_fill(ignore[:, None], -1)
    metric.update(CLASS_PREDS.masked_fill(ignore, torch.nan), targets, ignore=ignore)
    for class_index, pairs in enumerate([PAIRS, SHIFTED_PAIRS]):
        expected = compute_reference(pairs=[(*pair, ignore[0, 0].numpy()) for pair in pairs])
        assert metric.result(class_index).scores("crisp") == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("class_index", [None, -1, 3])
def test_result_requires_valid_class_index(class_index):
    with pytest.raises(EdgekitError, match="class_index must be from 0 to 2"):
        BoundaryScore(num_classes=3).result(class_index)


@pytest.mark.parametrize(
    ("num_classes", "batch", "message"),
    [
        (1, (PREDS * 255, TARGETS), "divide gray levels by 255"),
        (1, (PREDS * torch.nan, TARGETS), "NaN"),
        (1, (PREDS, TARGETS * 0.4), "binary"),
        (1, (PREDS, TARGETS[..., 1:]), "48x64.*48x63"),
        (1, (PREDS, TARGETS, None, TARGETS[..., 1:]), "ignore mask"),
        (1, (PREDS, TARGETS, [1]), "1 ids"),
        (1, (CLASS_PREDS, TARGETS), r"num_classes=1.*prediction.*got \(3, 48, 64\)"),
        (1, (PREDS, CLASS_TARGETS), r"num_classes=1.*target.*got \(3, 1, 48, 64\)"),
        (3, (PREDS, CLASS_TARGETS), r"num_classes=3.*prediction"),
        (3, (CLASS_PREDS, TARGETS), r"num_classes=3.*target"),
        (0, (PREDS, TARGETS), "positive integer"),
    ],
)
def test_invalid_batch_raises(num_classes, batch, message):
    with pytest.raises(EdgekitError, match=message):
        BoundaryScore(num_classes=num_classes).update(*batch)


def test_update_returns_before_scoring_and_copies_inputs(monkeypatch):
    expected, measure = compute_reference(pairs=PAIRS[:2]), ScoreSettings.measure
    update_returned = threading.Event()

    def measure_after_update(*arguments):
        assert update_returned.wait(TIMEOUT_SECONDS)
        return measure(*arguments)

    monkeypatch.setattr(ScoreSettings, "measure", measure_after_update)
    metric, preds, targets = BoundaryScore("crisp"), PREDS[:2].clone(), TARGETS[:2].clone()
    metric.update(preds, targets)
    preds.zero_()
    targets.zero_()
    update_returned.set()
    assert_scores_equal(metric.compute(), expected)


def test_update_bounds_queue_length(monkeypatch):
    measure, measured_count = ScoreSettings.measure, 0

    def count_and_measure(*arguments):
        nonlocal measured_count
        threading.Event().wait(0.01)
        measured_count += 1
        return measure(*arguments)

    monkeypatch.setattr(ScoreSettings, "measure", count_and_measure)
    metric = BoundaryScore("crisp", workers=1)
    metric.update(PREDS.repeat(3, 1, 1, 1), TARGETS.repeat(3, 1, 1, 1))
    assert measured_count >= 15 - 4
    assert len(metric.result().rows) == 15


def test_reset_cancels_running_and_queued_images(monkeypatch):
    started, exceptions = threading.Event(), []

    def measure_until_canceled(*_):
        try:
            with get_stop_flag() as stop_flag:
                started.set()
                while not stop_flag[0]:
                    threading.Event().wait(0.01)
        except CancelledError as error:
            exceptions.append(error)
            raise

    metric = BoundaryScore("crisp", workers=1)
    with monkeypatch.context() as patch:
        patch.setattr(ScoreSettings, "measure", measure_until_canceled)
        metric.update(PREDS[:3], TARGETS[:3])
        assert started.wait(TIMEOUT_SECONDS)
        metric.reset()
    assert len(exceptions) == 1
    assert_scores_equal(metric(PREDS, TARGETS), compute_reference())


def test_background_error_is_raised_by_every_compute():
    metric = SaliencyScore()
    metric.update(PREDS[:1], TARGETS[:1].expand(-1, 2, -1, -1))
    for _ in range(2):
        with pytest.raises(EdgekitError, match="one mask"):
            metric.compute()


@pytest.mark.cuda
def test_update_makes_one_synchronizing_call():
    metric = BoundaryScore(num_classes=3).cuda()
    preds, targets = list(CLASS_PREDS.cuda()), list(CLASS_TARGETS.cuda())
    ids, ignore = torch.arange(5).cuda(), TARGETS.cuda()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as records:
            metric.update(preds, targets, ids, ignore)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(record.message) for record in records) <= 1


def check_scores_on_rank(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=3)
    groups = {size: dist.new_group(list(range(size))) for size in (1, 2, 3)}
    # Image indices by rank. Two layouts are padded with image 0, and one has an empty rank.
    layouts = [
        [[0, 1, 2, 3, 4]],
        [[0, 2, 4], [1, 3, 0]],
        [[0, 3], [1, 4], [2, 0]],
        [[], [0, 1, 2], [3, 4]],
    ]
    for layout in (layout for layout in layouts if rank < len(layout)):
        group = groups[len(layout)]
        for task, protocol in (("edge", "crisp"), ("saliency", "standard")):
            metric = METRIC_CLASSES[task](protocol, process_group=group)
            class_metric = METRIC_CLASSES[task](protocol, num_classes=3, process_group=group)
            for index in layout[rank]:
                metric.update([PREDS[index]], [TARGETS[index]], [f"image {index}"])
                class_metric.update([CLASS_PREDS[index]], [CLASS_TARGETS[index]], [index])
            assert_scores_equal(metric.compute(), compute_reference(task, protocol))
            assert_class_scores_equal(class_metric.compute(), task, protocol)
            assert np.allclose(metric.curve(), evaluate(make_cases(PAIRS), task).curve(protocol))
            if rank == 0:  # The other ranks must not return a cached result.
                metric.update(PREDS[:1], TARGETS[:1])
            expected = compute_reference(task, protocol, [*PAIRS, PAIRS[0]])
            assert_scores_equal(metric.compute(), expected)
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_scores_are_independent_of_process_count(tmp_path, request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)
    run_on_forked_ranks(check_scores_on_rank, 3, tmp_path)
