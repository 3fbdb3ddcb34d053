"""Training: its commands, the MatchED target, a ranking loss and a step of PiDiNet."""

import itertools
from functools import partial

from tests.benchmarks.rows import Row, make_command_job


def prepare_quickstart(command, size_key, options, directory, size):
    arguments = command, "quickstart", "data.val=1", "data.test=1", *options, f"{size_key}={size}"
    run_numbers = itertools.count()
    return lambda: make_command_job(*arguments, "--out", directory / str(next(run_numbers)))()


def prepare_targets(is_peer, _, count):
    from edgekit.matched import matching_target
    from tests.benchmarks.target import compute_dense_tiled_target, load_real_crops

    compute_target = compute_dense_tiled_target if is_peer else matching_target
    crops = list(itertools.islice(itertools.cycle(load_real_crops(min(count, 10))), count))
    return lambda: [compute_target(edges, labels[:, :1]) for edges, labels in crops]


def prepare_rank_loss(is_peer, _, row_count):
    import torch

    from edgekit.batch import Batch
    from edgekit.losses.ranking import Rank, RankSort, compute_certainty
    from tests.benchmarks.target import load_real_crops
    from tests.quadratic_ranking import compute_rank_loss

    ((scores, labels),) = load_real_crops(1)
    scores, labels = (
        crop.tile(row_count // 320 + 1, 1)[..., :row_count, :] for crop in (scores, labels)
    )
    annotators, loss = torch.tensor([labels.shape[1]]), Rank()
    if is_peer:
        certainty = compute_certainty(labels, annotators, RankSort().radius).flatten()
        return partial(compute_rank_loss, scores.flatten(), certainty, loss.delta)
    batch = Batch(scores, labels, annotators, torch.ones_like(labels[:, :1]))
    logits = scores.logit(1e-3).requires_grad_()
    return lambda: loss(logits, batch).backward()


def prepare_pidinet_step(is_peer, _, row_count):
    import torch

    from edgekit.batch import Batch
    from edgekit.detectors.pidinet import PiDiNet
    from tests.official_pidinet import OfficialPiDiNet, compute_official_loss

    images, labels = torch.randn(1, 3, row_count, 320), torch.rand(1, 1, row_count, 320) < 0.02
    if is_peer:
        official = OfficialPiDiNet()
        return lambda: compute_official_loss(official(images), labels.float()).backward()
    network = PiDiNet().to(memory_format=torch.channels_last)
    images = images.contiguous(memory_format=torch.channels_last)
    batch = Batch(images, labels, torch.ones(1, dtype=torch.int64), torch.ones_like(labels))
    loss = network.default_loss("edge")
    return lambda: network.training_step(batch, loss).loss.backward()


def make_row(name, prepare, size, unit, peer, min_size=1):
    return Row(name, partial(prepare, False), size, unit, peer, partial(prepare, True), min_size)


ROWS = [
    Row("`train`", partial(prepare_quickstart, "train", "trainer.max_steps", []), 20, "steps"),
    Row(
        "`data`", partial(prepare_quickstart, "data", "data.train", ["data.size=320"]), 50, "images"
    ),
    make_row("`matching_target`", prepare_targets, 10, "crops", "Dense matching on tiles"),
    make_row("The `rank` loss", prepare_rank_loss, 160, "rows", "Its quadratic definition", 32),
    make_row("A step of `PiDiNet`", prepare_pidinet_step, 160, "rows", "Official PiDiNet", 32),
]
