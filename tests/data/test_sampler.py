import pytest

from edgekit.config.recipe import ScheduleConfig
from edgekit.data.sampler import CropDataset, CropSampler
from edgekit.recipe import load_recipe
from edgekit.training.optimizer import compute_lr_factor


class IndexDataset:
    def read(self, index, seed):
        return index


def list_crops(
    samples, batch, world_size=1, accumulation_steps=1, epoch=0, completed_steps=0, views=None
):
    """Return the (sample index, seed) of each crop, for each rank."""
    global_batch = batch * world_size * accumulation_steps
    crops = CropDataset(
        IndexDataset(), range(samples), lambda *arguments: arguments, 0, global_batch, views
    )
    return [
        [
            crops[position]
            for position in CropSampler(
                crops, batch, world_size, rank, lambda: (epoch, completed_steps)
            )
        ]
        for rank in range(world_size)
    ]


def test_each_epoch_shuffles_all_samples_with_new_seeds():
    (first,), (second,) = list_crops(10, 4), list_crops(10, 4, epoch=1)
    assert {sample for sample, _ in first} == {sample for sample, _ in second} == set(range(10))
    assert [sample for sample, _ in first] != [sample for sample, _ in second]
    assert len({seed for _, seed in first + second}) == 24


def test_global_batch_is_independent_of_world_size_and_accumulation():
    (global_batch,), divided = (
        list_crops(50, 12, completed_steps=3),
        list_crops(50, 2, 3, accumulation_steps=2, completed_steps=3),
    )
    assert sorted(global_batch[:12]) == sorted(
        crop for rank_crops in divided for crop in rank_crops[:4]
    )
    assert global_batch == list_crops(50, 12)[0][36:]


def test_views_limits_distinct_crops():
    distinct_crops = {
        crop for epoch in range(40) for crop in list_crops(4, 4, epoch=epoch, views=3)[0]
    }
    assert len(distinct_crops) == 4 * 3


def test_pidinet_lr_decays_after_epochs_8_and_12():
    schedule, epoch = load_recipe("bsds500/pidinet").schedule, 1200
    steps = (0, 8 * epoch - 1, 8 * epoch, 12 * epoch - 1, 12 * epoch)
    factors = [compute_lr_factor(schedule, 0, 14 * epoch, step) for step in steps]
    assert factors == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_delayed_schedule_reaches_peak_lr():
    factors = [
        compute_lr_factor(ScheduleConfig(warmup=0.1), 900, 1000, step) for step in range(900, 1000)
    ]
    assert max(factors) == factors[10] == 1
    assert factors[0] < 0.1
    assert factors[-1] < 0.01
