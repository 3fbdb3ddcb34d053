"""Ignored pixels affect no score."""

import numpy as np
import pytest

from edgekit.errors import EdgekitError
from edgekit.metrics import create_metric
from edgekit.scoring.evaluation import evaluate
from tests.synthetic_maps import make_cases, make_circle_pair

RIGHT_MASK = np.broadcast_to(np.arange(64) >= 36, (48, 64))
FULL_MASK = np.ones((48, 64), bool)


@pytest.mark.parametrize("task", ["edge", "skeleton", "saliency"])
@pytest.mark.parametrize("seed", range(3))
def test_values_of_ignored_pixels_do_not_change_scores(task, seed):
    prediction, labels = make_circle_pair(seed, filled=task == "saliency")
    noise = np.random.default_rng(seed).integers(0, 256, RIGHT_MASK.shape, np.uint8)
    noisy_prediction = np.where(RIGHT_MASK, noise, prediction)
    noisy_labels = labels ^ (RIGHT_MASK & (noise > 99))
    expected = evaluate(make_cases([(prediction, labels, RIGHT_MASK)]), task)
    actual = evaluate(make_cases([(noisy_prediction, noisy_labels, RIGHT_MASK)]), task)
    assert actual.as_json() == expected.as_json()

    protocol = expected.settings.final_protocol
    metric = create_metric(task, protocol)
    metric.update([noisy_prediction / 255], [noisy_labels], ignore=[RIGHT_MASK])
    metric_scores = {name: score.item() for name, score in metric.compute().items()}
    assert metric_scores == pytest.approx(expected.scores(protocol), nan_ok=True)


@pytest.mark.parametrize(("task", "tolerance"), [("edge", "2px"), ("saliency", None)])
def test_ignoring_region_equals_cropping(task, tolerance):
    prediction, labels = make_circle_pair(0, filled=task == "saliency")
    prediction = prediction // 2 + 20  # Narrow the range, so that min-max normalization matters.
    pairs = (prediction, labels, RIGHT_MASK), (prediction[:, :36], labels[..., :36])
    masked, cropped = (evaluate(make_cases([pair]), task, tolerance) for pair in pairs)
    protocol = cropped.settings.final_protocol
    actual, expected = masked.scores(protocol), cropped.scores(protocol)
    # AC and weighted F use neighboring pixels, which the cropped image lacks on that side.
    for key in expected.keys() - {"ac", "weighted_f"}:
        assert actual[key] == pytest.approx(expected[key], nan_ok=True), key


def test_fully_ignored_image_is_skipped_and_recorded():
    pairs = [make_circle_pair(0, filled=True), (*make_circle_pair(1, filled=True), FULL_MASK)]
    actual = evaluate(make_cases(pairs), "saliency").as_json()
    assert actual.pop("skipped_images") == {"all_pixels_ignored": ["1"]}
    assert actual == evaluate(make_cases(pairs[:1]), "saliency").as_json()
    with pytest.raises(EdgekitError, match="All pixels of all 1 images are ignored"):
        evaluate(make_cases(pairs[1:]), "saliency")
