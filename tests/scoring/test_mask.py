"""Mask scores against scikit-learn, scikit-image and the definition of clDice."""

import json

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage.measure import label as label_components
from skimage.morphology import skeletonize
from sklearn.metrics import f1_score, jaccard_score, precision_score, recall_score, roc_auc_score

from edgekit import EdgekitError
from edgekit.images import quantize, write_png
from edgekit.metrics import MaskScore
from edgekit.scoring.settings import ScoreSettings
from tests.processes import run_on_forked_ranks
from tests.training.runs import run_command


def generate_case(seed, shape=(40, 56)):
    """Return a noisy uint8 prediction, a label of curved bands, and an ignore mask."""
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=shape), 3)
    label = np.abs(field) < 0.3 * field.std()
    prediction = gaussian_filter(label + rng.normal(0, 0.6, shape), 1).clip(0, 1)
    ignore = np.zeros(shape, bool)
    ignore[: seed % 7, 10:] = True
    return quantize(prediction), label, ignore


def compute_expected_scores(cases, threshold):
    probabilities = np.concatenate([prediction[~ignore] / 255 for prediction, _, ignore in cases])
    targets = np.concatenate([label[~ignore] for _, label, ignore in cases])
    pairs = [((x / 255 >= threshold) & ~ignore, label & ~ignore) for x, label, ignore in cases]
    precision = np.concatenate([label[skeletonize(mask)] for mask, label in pairs]).mean()
    sensitivity = np.concatenate([mask[skeletonize(label)] for mask, label in pairs]).mean()
    counts = np.array([[label_components(x, connectivity=2).max() for x in pair] for pair in pairs])
    return {
        "dice": f1_score(targets, probabilities >= threshold),
        "iou": jaccard_score(targets, probabilities >= threshold),
        "cl_dice": 2 * precision * sensitivity / (precision + sensitivity),
        "auc": roc_auc_score(targets, probabilities),
        "mean_dice": np.mean([f1_score(label.ravel(), mask.ravel()) for mask, label in pairs]),
        "component_error": np.abs(counts[:, 0] - counts[:, 1]).mean(),
    }


def update_metric(metric, cases, ids=None):
    predictions, labels, ignore_masks = zip(*cases, strict=True)
    metric.update([x / 255 for x in predictions], list(labels), ids, list(ignore_masks))
    return metric


def compute_floats(metric):
    return {name: value.tolist() for name, value in metric.compute().items()}


@pytest.mark.parametrize("threshold", [0.2, 0.5, 130 / 255])
def test_scores_equal_reference_implementations(threshold):
    cases = [generate_case(seed, (30 + seed, 56)) for seed in range(4)]
    actual = compute_floats(update_metric(MaskScore(threshold), cases))
    assert actual == pytest.approx(compute_expected_scores(cases, threshold), abs=1e-12)


def test_gap_in_line_gives_analytic_scores():
    label = torch.zeros(9, 30, dtype=torch.bool)
    label[4, 5:25] = True
    prediction = label.float()
    prediction[4, 10:15] = 0
    scores = MaskScore()(prediction, label)
    assert scores["cl_dice"].item() == pytest.approx(2 * 0.75 / 1.75)
    assert scores["iou"].item() == pytest.approx(0.75)
    assert scores["component_error"].item() == 1


def test_empty_image_is_excluded_from_mean_dice():
    case, empty = generate_case(0), np.zeros((8, 8), bool)
    expected = compute_expected_scores([case], 0.5)
    actual = compute_floats(update_metric(MaskScore(), [case, (empty, empty, empty)]))
    assert actual["mean_dice"] == pytest.approx(expected["mean_dice"])
    assert actual["component_error"] == expected["component_error"] / 2
    only_empty = compute_floats(update_metric(MaskScore(), [(empty, empty, empty)]))
    assert only_empty["dice"] == 0
    assert np.isnan(only_empty["auc"])


def test_classes_are_scored_separately():
    cases = [generate_case(0), generate_case(7)]  # Neither ignores a pixel.
    predictions, labels, _ = map(np.stack, zip(*cases, strict=True))
    metric = MaskScore(num_classes=2)
    metric.update(predictions[None] / 255, labels[None])
    actual = compute_floats(metric)
    class_scores = [compute_expected_scores([case], 0.5) for case in cases]
    for name in class_scores[0]:
        expected = [scores[name] for scores in class_scores]
        assert actual[f"{name}_per_class"] == pytest.approx(expected)
        assert actual[name] == pytest.approx(np.mean(expected))


def test_best_point_maximizes_dice():
    prediction, label, _ = case = generate_case(0)
    masks = [prediction >= level for level in range(1, 256)]
    dice = [2 * (mask & label).sum() / (mask.sum() + label.sum()) for mask in masks]
    point = update_metric(MaskScore(), [case]).result().find_best_point("standard")
    assert dice[round(255 * point["threshold"]) - 1] == pytest.approx(max(dice))


def check_scores_on_rank(rank, directory):
    init_method = (directory / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method, rank=rank, world_size=2)
    cases = [generate_case(seed) for seed in range(3)]
    ids = [[0, 2], [1, 0]][rank]  # A DistributedSampler repeats image 0.
    actual = compute_floats(update_metric(MaskScore(), [cases[index] for index in ids], ids))
    assert actual == compute_floats(update_metric(MaskScore(sync_on_compute=False), cases))
    torch.distributed.destroy_process_group()


def test_two_ranks_equal_one_process(tmp_path):
    run_on_forked_ranks(check_scores_on_rank, 2, tmp_path)


def test_eval_and_compare_report_fixed_thresholds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [generate_case(seed) for seed in range(3)]
    for index, (prediction, label, ignore) in enumerate(cases):
        write_png(tmp_path / f"maps/{index}.png", prediction)
        write_png(tmp_path / f"labels/{index}.png", label * np.uint8(255))
        write_png(tmp_path / f"valid/{index}.png", ~ignore * np.uint8(255))
    command = "eval", "maps", "labels", "--task", "mask", "--mask", "valid", "--json"
    default = json.loads(run_command(*command, "--out", "default"))
    low = json.loads(run_command(*command, "--out", "low", "--threshold", 0.3))
    rows = json.loads(run_command("compare", "default", "low", "--json"))["standard"]

    for name, scores, threshold in ("default", default, 0.5), ("low", low, 0.3):
        expected = compute_expected_scores(cases, threshold)
        assert {key: scores[key] for key in expected} == pytest.approx(expected)
        assert {key: rows[name][key] for key in expected} == pytest.approx(expected)
        assert rows[name]["thresholds"] == [scores["threshold"]] == [threshold]
    targets = np.concatenate([label[~ignore] for _, label, ignore in cases])
    positives = np.concatenate([x[~ignore] / 255 >= 0.3 for x, _, ignore in cases])
    assert low["precision"] == pytest.approx(precision_score(targets, positives))
    assert low["recall"] == pytest.approx(recall_score(targets, positives))
    difference = rows["low"]["differences"]["cl_dice"]["value"]
    assert difference == pytest.approx(low["cl_dice"] - default["cl_dice"])
    assert "threshold" in run_command("compare", "default", "low", "--out", "comparison")


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("mask", {"threshold": 0}, "above 0 and at most 1"),
        ("mask", {"threshold": 128}, "above 0 and at most 1"),
        ("mask", {"threshold": float("nan")}, "above 0 and at most 1"),
        ("mask", {"tolerance": "2px"}, "cannot use tolerance"),
        ("edge", {"threshold": 0.5}, "cannot use threshold"),
    ],
)
def test_invalid_settings_are_rejected(task, options, message):
    with pytest.raises(EdgekitError, match=message):
        ScoreSettings.create(task, **options)


def test_several_annotators_are_rejected():
    with pytest.raises(EdgekitError, match="got 2 annotators"):
        MaskScore()(torch.zeros(1, 1, 8, 8), torch.ones(1, 2, 8, 8))
