"""Saliency scores against pixel-by-pixel definitions and reference values."""

import numpy as np
import pytest
from scipy import ndimage

from edgekit.scoring.evaluation import evaluate
from edgekit.scoring.folders import pair_folders
from tests.synthetic_maps import make_cases

EPS = 2.0**-52


def compute_f_and_e(positives, mask):
    true_positives = (positives & mask).sum()
    precision, recall = (
        true_positives / max(positives.sum(), 1),
        true_positives / max(mask.sum(), 1),
    )
    prediction_bias, mask_bias = positives - positives.mean(), mask - mask.mean()
    alignment = (
        1
        + 2
        * prediction_bias
        * mask_bias
        / (prediction_bias * prediction_bias + mask_bias * mask_bias + EPS)
    ) ** 2 / 4
    alignment = positives if mask.all() else alignment if mask.any() else ~positives
    f_measure = true_positives and 1.3 * precision * recall / (0.3 * precision + recall)
    return f_measure, alignment.sum() / (mask.size - 1)


def compute_reference_s_measure(saliency, mask):
    if mask.all() or not mask.any():
        return saliency.mean() if mask.any() else 1 - saliency.mean()
    total = 0
    for values in (saliency[mask], 1 - saliency[~mask]):
        deviation = values.std(ddof=1) if len(values) > 1 else 0
        total += len(values) * 2 * values.mean() / (values.mean() ** 2 + 1 + deviation)
    row, column = np.argwhere(mask).mean(axis=0).round().astype(int) + 1
    for rows in (slice(row), slice(row, None)):
        for columns in (slice(column), slice(column, None)):
            x, y = saliency[rows, columns].ravel(), mask[rows, columns].ravel()
            if len(x):
                covariance = np.cov(x, y, ddof=min(len(x) - 1, 1)).round(20)
                numerator = 4 * x.mean() * y.mean() * covariance[0, 1]
                denominator = (x.mean() ** 2 + y.mean() ** 2) * covariance.trace()
                total += len(x) * (numerator / denominator if numerator else denominator == 0)
    return max(0, total / 2 / mask.size)


def compute_reference_weighted_f(saliency, mask):
    if not mask.any():
        return 0
    distance, nearest = ndimage.distance_transform_edt(~mask, return_indices=True)
    error = abs(saliency - mask)
    blurred_error = ndimage.gaussian_filter(error[*nearest], 5, mode="constant", radius=3)
    true_positives = mask.sum() - np.minimum(error, blurred_error)[mask].sum()
    precision = true_positives / (
        true_positives + (error * (2 - 0.5 ** (distance / 5)))[~mask].sum() + EPS
    )
    return (
        2
        * precision
        * (true_positives / mask.sum())
        / (precision + true_positives / mask.sum() + EPS)
    )


@pytest.mark.parametrize("protocol", ["standard", "unstretched"])
@pytest.mark.parametrize("seed", range(15))
def test_scores_agree_with_pixel_by_pixel_definitions(seed, protocol):
    rng = np.random.default_rng(seed)
    shape = rng.integers((1, 2), 30)
    mask = rng.random(shape) < [0, 1, 0.02, 0.1, 0.6][seed % 5]
    prediction = rng.integers(*[(0, 256), (40, 90), (77, 78)][seed % 3], shape, np.uint8)
    saliency = prediction / 255
    if protocol == "standard" and np.ptp(saliency):
        saliency = (saliency - saliency.min()) / np.ptp(saliency)
    f_measure, e_measure = np.transpose(
        [compute_f_and_e((saliency * 255).astype(int) >= level, mask) for level in range(256)]
    )
    adaptive_f, adaptive_e = compute_f_and_e(saliency >= min(2 * saliency.mean(), 1), mask)
    expected = {
        "max_f": f_measure.max(),
        "mean_f": f_measure.mean(),
        "max_e": e_measure.max(),
        "mean_e": e_measure.mean(),
    }
    expected |= {"max_f_image_first": f_measure.max(), "mean_f_image_first": f_measure.mean()}
    expected |= {
        "adaptive_f": adaptive_f,
        "adaptive_e": adaptive_e,
        "mae": abs(saliency - mask).mean(),
    }
    expected |= {
        "s_measure": compute_reference_s_measure(saliency, mask),
        "weighted_f": compute_reference_weighted_f(saliency, mask),
    }
    result = evaluate(make_cases([(prediction, mask[None])]), "saliency", protocols=[protocol])
    scores = result.scores(protocol)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert result.as_json()["empty_labels"] == (not mask.any())


def test_reference_values_on_sod(shared_data):
    directories = shared_data / "sod/predictions/DSS", shared_data / "sod/masks"
    scores = evaluate(pair_folders(*directories, "saliency"), "saliency").as_json()
    expected = {"images": 300, "mae": 0.121322, "s_measure": 0.751368, "threshold": 2 / 255}
    expected |= {"max_f": 0.843922, "mean_f": 0.831666, "adaptive_f": 0.794789}
    expected |= {"max_f_image_first": 0.803765, "mean_f_image_first": 0.786864}
    expected |= {"max_e": 0.820684, "mean_e": 0.787434, "adaptive_e": 0.794708}
    expected |= {
        "weighted_f": 0.718244,
        "adaptive_precision": 0.914478,
        "adaptive_recall": 0.654442,
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)
