"""`paper/matched-bsds500` reproduces the schedule of the official MatchED code."""

from types import SimpleNamespace

import pytest

from edgekit.recipe import load_recipe
from edgekit.training import AttachHead
from edgekit.training.optimizer import compute_lr_factor


@pytest.mark.parametrize("steps_per_epoch", [1200, 300, 1])  # The recipe has 28,800 / 24 = 1,200.
def test_head_attaches_after_epoch_8_when_learning_rate_first_drops(steps_per_epoch):
    recipe = load_recipe("paper/matched-bsds500")
    total_steps = recipe.trainer.max_epochs * steps_per_epoch
    trainer = SimpleNamespace(lightning_module=None, estimated_stepping_batches=total_steps)

    start_step = AttachHead(recipe.matched.start).get_start_step(trainer)

    assert start_step == 8 * steps_per_epoch
    steps = start_step - 1, start_step, 12 * steps_per_epoch - 1, 12 * steps_per_epoch
    factors = [compute_lr_factor(recipe.schedule, 0, total_steps, step) for step in steps]
    assert factors == pytest.approx([1, 0.1, 0.1, 0.01])
    assert (recipe.matched.schedule, recipe.matched.alpha) == ("shared", 25)
