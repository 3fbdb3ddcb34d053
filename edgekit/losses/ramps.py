"""Matrix-free products with the pairwise ramp H(x) = clamp(1/2 + x / (2 delta), 0, 1).

H is piecewise linear, so its sum over ascending scores is a difference of prefix sums. All values
are float64, because those differences suffer from cancellation in float32.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class RampMatrix:
    """The matrix H(scores[j] - queries[i]), where row i covers one ascending segment of `scores`.

    Row i is 0 before column `ramp_start[i]`, rises linearly up to `ramp_end[i]`, is 1 from there
    up to `segment_end[i]`, and is 0 after that.
    """

    scores: Tensor
    queries: Tensor
    delta: float
    ramp_start: Tensor
    ramp_end: Tensor
    segment_end: Tensor

    @classmethod
    def from_sorted(cls, scores: Tensor, queries: Tensor, delta: float) -> Self:
        """Build the matrix of `queries` (M,) against all ascending `scores` (N,)."""
        start, end = (torch.searchsorted(scores, queries + shift) for shift in (-delta, delta))
        return cls(scores, queries, delta, start, end, torch.full_like(end, len(scores)))

    def sum_above(self, weights: Tensor) -> Tensor:
        """Return H @ `weights`: for each query, the total weight of the scores ranked above it."""
        mass = F.pad(weights.cumsum(0), (1, 0))
        moment = F.pad((weights * self.scores).cumsum(0), (1, 0))
        mass_at_end = mass[self.ramp_end]
        ramp_sums = moment[self.ramp_end] - moment[self.ramp_start]
        ramp_sums -= (self.queries - self.delta) * (mass_at_end - mass[self.ramp_start])
        return mass[self.segment_end] - mass_at_end + ramp_sums / (2 * self.delta)

    def sum_below(self, weights: Tensor) -> Tensor:
        """Return H.T @ `weights`: for each score, the total weight of the queries below it."""
        slope = weights / (2 * self.delta)
        offset = slope * (self.delta - self.queries)
        slopes = self._accumulate((self.ramp_start, slope), (self.ramp_end, -slope))
        offsets = self._accumulate(
            (self.ramp_start, offset),
            (self.ramp_end, weights - offset),
            (self.segment_end, -weights),
        )
        return offsets.addcmul_(slopes, self.scores)

    def _accumulate(self, *increments: tuple[Tensor, Tensor]) -> Tensor:
        """Return the prefix sums of a difference array given as (indices, values) pairs."""
        differences = self.scores.new_zeros(len(self.scores) + 1)
        for indices, values in increments:
            differences.index_add_(0, indices, values)
        return differences[:-1].cumsum_(0)


class LowerCertaintyRampMatrix:
    """A square `RampMatrix`, restricted to entries whose score is less certain than their query.

    The distinct certainties are the leaves of a binary tree. The paths of such a pair diverge at
    exactly one node, the score to the left and the query to the right. Each node is therefore one
    segment of a larger `RampMatrix`, and each element is in one segment per tree level.

    Args:
        matrix: N ascending scores against themselves.
        certainty: (N,), the certainty of each score.
    """

    def __init__(self, matrix: RampMatrix, certainty: Tensor) -> None:
        self.size = size = len(certainty)
        sorted_values, order = certainty.sort()
        is_new_value = sorted_values.diff(prepend=sorted_values[:1]) != 0
        leaves = torch.empty_like(order).scatter_(0, order, is_new_value.cumsum(0))
        heights = torch.arange(size.bit_length(), device=certainty.device)[:, None]
        is_right_child = ((leaves >> heights) & 1).bool()
        # Both sizes are read together, so that a GPU synchronizes only once.
        last_leaf, query_count = torch.stack([leaves.max(), is_right_child.sum()]).tolist()
        depth = last_leaf.bit_length()
        is_right_child = is_right_child[:depth].flatten()
        queries = is_right_child.nonzero_static(size=query_count)[:, 0]
        members = (~is_right_child).nonzero_static(size=depth * size - query_count)[:, 0]

        segment_keys = (((leaves + 2**depth) >> (heights[:depth] + 1)) * size).flatten()
        keys = (segment_keys[members] + members % size).sort().values
        self.score_indices, self.query_indices = keys % size, queries % size
        start, end, segment_end = (
            torch.searchsorted(keys, segment_keys[queries] + columns[self.query_indices])
            for columns in (matrix.ramp_start, matrix.ramp_end, matrix.segment_end)
        )
        scores, query_scores = matrix.scores[self.score_indices], matrix.scores[self.query_indices]
        self.segments = RampMatrix(scores, query_scores, matrix.delta, start, end, segment_end)

    def sum_above(self, weights: Tensor) -> Tensor:
        """For each element, sum the weights of the less certain elements ranked above it."""
        sums = self.segments.sum_above(weights[self.score_indices])
        return sums.new_zeros(self.size).index_add_(0, self.query_indices, sums)

    def sum_below(self, weights: Tensor) -> Tensor:
        """For each element, sum the weights of the more certain elements ranked below it."""
        sums = self.segments.sum_below(weights[self.query_indices])
        return sums.new_zeros(self.size).index_add_(0, self.score_indices, sums)
