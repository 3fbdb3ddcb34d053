"""Time the ranking losses against their quadratic definitions, on a real 320 x 320 crop.

python -m tests.benchmarks.ranking
"""

from functools import partial
from itertools import accumulate

import torch

from edgekit.batch import Batch
from edgekit.losses.ranking import InterpolatedAP, Rank, RankSort, compute_certainty
from tests import quadratic_ranking as quadratic
from tests.benchmarks.target import load_real_crops, measure_milliseconds


def measure_peak_megabytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return max(accumulate(event.self_cpu_memory_usage for event in events)) / 1e6


def main():
    torch.set_num_threads(1)
    ((scores, labels),) = load_real_crops(1)
    annotators = torch.tensor([labels.shape[1]])
    batch = Batch(scores, labels, annotators, torch.ones_like(labels[:, :1]))
    logits = scores.logit(1e-3).requires_grad_()
    certainty = compute_certainty(labels, annotators, RankSort().radius).flatten()
    print(f"320 x 320, {certainty.count_nonzero()} positives, one core, value and gradient")
    for loss, reference in [
        (Rank(), quadratic.compute_rank_loss),
        (RankSort(), quadratic.compute_rank_sort_loss),
        (InterpolatedAP(), partial(quadratic.compute_rank_loss, interpolated=True)),
    ]:

        def run_step(loss=loss):
            loss(logits, batch).backward()

        fast_time = measure_milliseconds(run_step, [()], 20)
        quadratic_time = measure_milliseconds(
            reference, [(scores.flatten(), certainty, loss.delta)], 1
        )
        print(
            f"  {type(loss).__name__:16}{fast_time:5.1f} ms against {quadratic_time:5.0f}: "
            f"{quadratic_time / fast_time:5.0f} x, in {measure_peak_megabytes(run_step):.0f} MB"
        )


if __name__ == "__main__":
    main()
