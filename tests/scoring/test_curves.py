"""Curve scores against hand-computed values. Points are in ascending threshold order."""

import numpy as np
import pytest

from edgekit.scoring.curves import compute_average_precision, compute_interpolated_ap, compute_r50


@pytest.mark.parametrize(
    ("recall", "precision", "expected"),
    [
        ([0.9, 0.7, 0.2], [0.4, 0.6, 0.9], 0.8),
        ([0.962, 0.5, 0], [0.529, 0.9, 0], 0.962),  # The highest threshold selects no pixel.
        ([0.9, 0.8, 0.3, 0.1], [0.3, 0.5, 0.4, 0.9], 0.8),
        ([0.9, 0.2], [0.1, 0.4], np.nan),
    ],
)
def test_r50_interpolates_highest_recall_at_half_precision(recall, precision, expected):
    actual = compute_r50(np.array(recall), np.array(precision))
    assert actual == pytest.approx(expected, nan_ok=True)


def test_dominating_curve_has_higher_iap_but_lower_ap():
    high_recall_curve = np.array([1, 0.9]), np.array([0.9, 1])
    wide_recall_curve = np.array([1, 0.0001]), np.array([0.5, 1])
    assert compute_average_precision(*high_recall_curve) < compute_average_precision(
        *wide_recall_curve
    )
    assert compute_interpolated_ap(*high_recall_curve) == pytest.approx(0.9 + 0.1 * 0.95)
    assert compute_interpolated_ap(*wide_recall_curve) == pytest.approx(0.75, abs=1e-3)
