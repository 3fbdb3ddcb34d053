import numpy as np
import pytest
from scipy.spatial.distance import cdist

from edgekit.ops.lattice import Lattice


@pytest.mark.parametrize("dimension_count", [1, 2, 3, 5])
@pytest.mark.parametrize("seed", range(5))
def test_filter_approximates_gaussian_with_unit_sigma(dimension_count, seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform(-2.5, 2.5, (2000, dimension_count))
    values, blur = np.sin(points[:, seed % dimension_count]), Lattice(points + rng.normal(0, 100))
    actual = blur(values) / blur(np.ones(2000))
    squared_distances = cdist(points, points, "sqeuclidean")
    errors = {}
    for sigma in 0.7, 1, 1.3:
        weights = np.exp(-squared_distances / (2 * sigma**2))
        errors[sigma] = abs(actual - weights @ values / weights.sum(1)).mean()
    assert errors[1] == min(errors.values()) < 0.04


@pytest.mark.parametrize("seed", range(10))
def test_distant_points_do_not_mix(seed):
    rng = np.random.default_rng(seed)
    points = 20 * np.unique(rng.integers(-50, 50, (3000, 1 + seed % 5)), axis=0)
    values, blur = rng.random(len(points)), Lattice(points)
    assert blur(values) / blur(np.ones(len(points))) == pytest.approx(values, abs=1e-5)


@pytest.mark.parametrize(
    ("points", "message"),
    [(np.zeros(3), "shape"), (np.zeros((3, 0)), "shape"), (np.full((3, 2), np.nan), "finite")],
)
def test_invalid_points_are_rejected(points, message):
    with pytest.raises(ValueError, match=message):
        Lattice(points)


def test_mismatched_value_count_is_rejected():
    with pytest.raises(ValueError, match=r"shape \(3,\), got \(4,\)"):
        Lattice(np.zeros((3, 2)))(np.ones(4))
