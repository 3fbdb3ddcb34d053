"""Reference implementations of matching: SciPy's dense solver on a full cost matrix."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

FORBIDDEN_COST = 1e7


def find_best_pairs(costs):
    """Return the rows and columns of a minimum-cost maximum matching over the allowed pairs."""
    rows, columns = linear_sum_assignment(costs)
    is_allowed = costs[rows, columns] < FORBIDDEN_COST
    return rows[is_allowed], columns[is_allowed]


def compute_pair_count_and_cost(costs):
    """Return the cardinality and the total cost of the matching of `find_best_pairs`."""
    pairs = find_best_pairs(costs)
    return len(pairs[0]), costs[pairs].sum()


def build_benchmark_costs(label_mask, prediction_mask, radius):
    """Return the boundary benchmark's costs: Euclidean distances in hundredths of a pixel."""
    distances = cdist(np.argwhere(label_mask), np.argwhere(prediction_mask))
    return np.where(distances <= radius, np.rint(100 * distances), FORBIDDEN_COST)


def build_target_costs(
    label_mask, candidate_mask, confidence, alpha, max_distance, distance="manhattan"
):
    """Return MatchED's costs, `distance - alpha * confidence`, from labels to candidates."""
    metric = {"manhattan": "cityblock", "euclidean": "euclidean"}[distance]
    distances = cdist(np.argwhere(label_mask), np.argwhere(candidate_mask), metric)
    costs = distances - alpha * confidence[candidate_mask].astype(np.float64)
    return np.where(distances <= max_distance, costs, FORBIDDEN_COST)
