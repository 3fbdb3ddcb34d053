"""`evaluate` and its result, on in-memory cases."""

import json
import pickle
import weakref

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation
from skimage.morphology import thin

from edgekit.errors import EdgekitError
from edgekit.scoring import curves
from edgekit.scoring.evaluation import Case, evaluate
from edgekit.scoring.folders import pair_folders
from edgekit.scoring.result import merge_results
from edgekit.scoring.settings import ScoreSettings
from tests.synthetic_maps import make_cases, make_circle_pair


def test_curve_scores_match_hand_computed_values():
    counts = np.array([[8, 10, 4, 10], [4, 10, 8, 10]])
    assert curves.find_best_point(counts) == pytest.approx((0.5, 0.6, 0.6, 0.6), abs=3e-3)
    recall, precision = curves.compute_recall_precision(counts)
    assert curves.compute_average_precision(recall, precision) == pytest.approx(41 * 0.6 / 100)
    assert curves.compute_r50(recall, precision) == pytest.approx(0.7)
    assert np.isnan(curves.compute_r50(recall, precision / 2))


@pytest.mark.parametrize(("side_length", "expected_workers"), [(100, 1), (101, None)])
def test_only_tiny_maps_default_to_one_thread(tmp_path, side_length, expected_workers):
    Image.fromarray(255 * np.eye(side_length, dtype=np.uint8)).save(tmp_path / "a.png")
    assert pair_folders(tmp_path, tmp_path).workers == expected_workers


def test_protocols_accept_separate_predictions():
    blurred, labels = make_circle_pair(0)
    predictions = {"standard": blurred, "crisp": labels[0] * np.uint8(255)}
    combined = evaluate(make_cases([(predictions, labels)])).as_json()
    raw, crisp = (
        evaluate(make_cases([(prediction, labels)])).as_json()
        for prediction in predictions.values()
    )
    assert combined["standard"] == raw["standard"]
    assert combined["crisp"]["ods"] == 1
    assert combined["ac"] == crisp["ac"] != raw["ac"]


def test_ac_is_mean_fraction_retained_by_nms():
    line, ridge = np.zeros((2, 41, 41), np.uint8)
    line[:, 20], ridge[:, 19:22] = 90, (100, 200, 100)
    labels = line[None] > 0
    actual = [
        evaluate(make_cases([(prediction, labels) for prediction in predictions])).as_json()["ac"]
        for predictions in ([line], [ridge], [line, ridge])
    ]
    border_factor = 1 - 6 / 41  # NMS scales the five rows at each end by 0, 1/5, ..., 4/5.
    assert actual == pytest.approx(np.array([1, 0.5, 0.75]) * border_factor)


def test_undefined_r50_is_null():
    empty_prediction = np.zeros((48, 64), np.uint8)
    scores = evaluate(make_cases([(empty_prediction, make_circle_pair(0)[1])])).as_json()
    assert json.loads(json.dumps(scores, allow_nan=False))["crisp"]["r50"] is None


def test_thick_labels_are_thinned_and_logged(caplog):
    prediction, labels = make_circle_pair(0)
    thick_label = binary_dilation(labels[0], iterations=2)
    actual, expected = (
        evaluate(make_cases([(prediction, label[None])]))
        for label in (thick_label, thin(thick_label))
    )
    assert actual.scores("crisp") == expected.scores("crisp")
    assert caplog.text.count("Thick labels were thinned") == 1


@pytest.mark.parametrize(("shift", "expected"), [(0, 1), (2, 1), (3, 0)])
def test_skeleton_tolerance_is_one_percent_of_diagonal(shift, expected):
    labels = np.zeros((1, 200, 200), bool)
    labels[0, 50:150, 100] = True
    # The gray level 1 exceeds the thresholds only after division by the maximum.
    prediction = np.roll(labels[0], shift, axis=1).astype(np.uint8)
    prediction[10, 10] = 1  # An isolated pixel is removed, so it is no false positive.
    result = evaluate(make_cases([(prediction, labels)]), "skeleton")
    assert result.scores("crisp")["ods"] == expected


@pytest.mark.parametrize("task", ["edge", "skeleton"])
@pytest.mark.parametrize("protocol", ["standard", "suppressed", "crisp"])
def test_outcome_masks_agree_with_counts(task, protocol):
    settings = ScoreSettings.create(task, [protocol], 0.03, thresholds=1)
    predictions, labels, _ = settings.prepare(*make_circle_pair(1, noise=1))
    counts = settings.measure(predictions, labels)[protocol][0, 0]
    matched_labels, label_count, true_positives, prediction_count = counts
    masks = settings.scorers[protocol].compute_outcome_masks(predictions[protocol], labels, 0.5)
    expected = [true_positives, label_count - matched_labels, prediction_count - true_positives]
    assert masks.sum(axis=(1, 2)).tolist() == expected


def test_predictions_are_released_after_scoring():
    references = []

    def read_pair():
        assert sum(reference() is not None for reference in references) < 4
        prediction, labels = make_circle_pair(0)
        references.append(weakref.ref(prediction))
        return prediction, labels

    cases = (Case(str(index), read_pair) for index in range(12))
    assert len(evaluate(cases, workers=2).rows) == 12


def test_merged_shards_equal_single_evaluation():
    pairs = [make_circle_pair(seed) for seed in range(5)]
    pairs[3] += (np.ones((48, 64), bool),)
    cases = make_cases(pairs)
    shards = [evaluate(shard, allow_empty=True) for shard in ([], cases[1::2], cases[::2])]
    actual = merge_results(pickle.loads(pickle.dumps(shards)), [case.name for case in cases])
    expected = evaluate(cases)
    assert actual.as_json() == expected.as_json()
    assert actual.names == expected.names == ("0", "1", "2", "4")
    assert actual.rows.tobytes() == expected.rows.tobytes()


def test_label_checksum_ignores_annotator_order_and_padding():
    prediction, first = make_circle_pair(0)
    second, empty = make_circle_pair(1)[1], np.zeros_like(first)
    annotator_lists = [first, second], [second, empty, first], [first[:, ::-1], second]
    cases = make_cases([(prediction, np.concatenate(labels)) for labels in annotator_lists])
    original, reordered, flipped = evaluate(cases).rows["label_checksum"]
    assert original == reordered != flipped


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tolerance": 4}, "2px"),
        ({"tolerance": float("nan")}, "fraction"),
        ({"thresholds": 10**9}, "1 to 1000"),
        ({"protocols": ["crips"]}, "Did you mean 'crisp'"),
        ({"task": "edges"}, "Did you mean 'edge'"),
        ({"task": "saliency", "tolerance": 0.01}, "cannot use tolerance=0.01"),
        ({"task": "saliency", "thresholds": 9}, "cannot use thresholds=9"),
        ({"task": "saliency", "protocols": ["standard", "unstretched"]}, "one protocol"),
        ({}, "no images"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(EdgekitError, match=message):
        evaluate([], **settings)
