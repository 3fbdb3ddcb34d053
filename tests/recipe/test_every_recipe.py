"""Every installed recipe, including the plugins', trains on a miniature of its data set."""

import json
import re
from itertools import count

import pytest
import torch

from edgekit.config.matched import MatchEDConfig
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.recipe import list_recipe_files, load_recipe
from edgekit.recipe.loading import resolve_recipe
from edgekit.registry import list_shipped_models
from edgekit.training import train
from tests.miniatures import write_miniature

_SMALL_BACKBONE = {"backbone": "test_resnet", "pretrained": False}
SMALL_DETECTOR_OPTIONS = {
    "pidinet": {"size": "tiny"},
    "gearnet": {**_SMALL_BACKBONE, "widths": [4]},
    "ranked": {**_SMALL_BACKBONE, "width": 4, "window": 64},
    "outline": {"pretrained": False, "widths": [4, 4, 4]},
    "sauge": {"foundation": "random", "width": 4, "side_width": 2, "detail_width": 2},
    "diffusion": {"backbone": None, "widths": [8, 8], "codec_width": 8, "size": 32, "steps": 2},
}
SMALL_FOUNDATION = "vit_small_patch14_reg4_dinov2.lvd142m"


def get_expected_tolerance(recipe):
    task_default = {"edge": 0.0075, "skeleton": 0.01}.get(recipe.task)
    tolerances = {"nyudv2": 0.011, "shapes": 0.02, "sbd": 0.02, "cityscapes": 0.0035}
    return task_default and tolerances.get(recipe.data.name, task_default)


@pytest.mark.parametrize("name", list_recipe_files())
def test_recipe_contains_no_absolute_path(name):
    assert not re.search(r'"(/|~|[A-Z]:)', json.dumps(resolve_recipe(name)))


def select_teacher(distill, hub):
    """Return a shipped teacher unchanged, or `default` in place of an earlier stage's output."""
    if distill["teacher"] not in list_shipped_models():
        return "default"
    if foundation := Checkpoint.open(distill["teacher"]).config.detector.options.get("foundation"):
        hub(f"timm/{foundation}")
    return distill["teacher"]


def shrink_network(name, directory, hub):
    """Return the changes that shrink a recipe's network and replace its earlier stages."""
    data, changes = resolve_recipe(name), {}
    if data.get("distill"):
        changes["distill"] = {"teacher": select_teacher(data["distill"], hub)}
    if "detector" not in data:
        return changes | {"init": "default"}
    recipe = load_recipe(name, ["init=null", "freeze_detector=false"])
    with torch.device("meta"):
        Model.from_config(recipe.to_model_config())  # The full-size network must be constructible.
    changes["detector"] = {**SMALL_DETECTOR_OPTIONS.get(recipe.detector.name, {})}
    if "dinov2.lvd" in (recipe.detector.options.get("foundation") or ""):
        hub(f"timm/{SMALL_FOUNDATION}")
        changes["detector"]["foundation"] = SMALL_FOUNDATION
    if recipe.detector.options.get("stage") == "denoiser":  # The plugin tests both stages.
        changes["detector"]["codec"] = "unshuffle"
    if data.get("init"):
        small = load_recipe(
            name, ["init=null", "freeze_detector=false", *format_overrides(changes)]
        )
        model = Model.from_config(small.to_model_config().without_head())
        Checkpoint(model.get_config(), model.state_dict()).save(directory / "init.ckpt")
        changes["init"] = str(directory / "init.ckpt")
    return changes


def format_overrides(changes):
    return [f"{section}={json.dumps(values)}" for section, values in changes.items()]


@pytest.mark.parametrize("name", list_recipe_files())
def test_recipe_trains_and_is_scored_on_miniature(name, tmp_path, hub):
    network = format_overrides(shrink_network(name, tmp_path, hub))
    recipe = load_recipe(name, network)

    start_indices = count(step=100)

    def write_dataset(section):
        start_index = next(start_indices)
        return write_miniature(section.name, tmp_path / str(start_index), recipe.task, start_index)

    changes = {
        "data": {
            **write_dataset(recipe.data),
            "extra": [
                {"name": section.name, **write_dataset(section)} for section in recipe.data.extra
            ],
            "held_out": [
                {"name": section.name, **write_dataset(section)} for section in recipe.data.held_out
            ],
            "train_on_val": 1 if recipe.data.moved_val_count else recipe.data.train_on_val,
            "drop_leaks": True,
            "crop": recipe.data.crop and 32,
            "batch_size": 2 if recipe.data.crop else 1,
            "workers": 0,
        },
        "trainer": {"max_steps": 2, "accumulate_grad_batches": 1, "accelerator": "cpu"},
    }
    changes["trainer"]["feature_cache"] = recipe.trainer.feature_cache and str(tmp_path / "cache")
    run = train(name, [*network, *format_overrides(changes)], tmp_path / "run")

    assert run.result.as_json()["images"] > 0
    assert run.result.settings.tolerance == get_expected_tolerance(recipe)
    has_validation = recipe.trainer.limit_val_batches != 0
    assert not has_validation or "val" in (run.folder / "metrics.csv").read_text()
    assert Checkpoint.open(run.folder / "best.ckpt").build_model().is_crisp == bool(recipe.matched)


@pytest.mark.parametrize("name", list_recipe_files())
def test_recipe_settings_prevent_head_collapse(name):
    matched = MatchEDConfig(**resolve_recipe(name).get("matched") or {})
    assert matched.alpha >= 20
    assert matched.min_confidence <= 0.1
