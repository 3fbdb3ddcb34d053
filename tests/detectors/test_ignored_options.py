"""A new run refuses detector options without an effect, but stored models keep them."""

import pytest
import torch

from edgekit import EdgekitError
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import Recipe
from edgekit.training.initialization import build_initial_model


def build_model(options, start=None, is_new_run=True):
    recipe = Recipe.from_dict({"detector": {"pretrained": False, **options}}, "The recipe")
    return build_initial_model(recipe, start, None, is_new_run)


@pytest.mark.parametrize(
    ("name", "backbone", "option", "reason"),
    [
        ("ranked", "vgg11", {"drop_path": 0.2}, "no stochastic depth"),
        ("gearnet", "test_vit", {"output_stride": 8}, "cannot be dilated"),
        ("outline", "test_resnet", {"patch": 8}, "detector.foundation is not set"),
        ("outline", "test_resnet", {"adapted_blocks": 1}, "detector.adapter_rank is not set"),
    ],
)
def test_ignored_option_is_rejected(name, backbone, option, reason):
    with torch.device("meta"), pytest.raises(EdgekitError, match=reason):
        build_model({"name": name, "backbone": backbone} | option)


@pytest.mark.parametrize("options", [{"backbone": "vgg11"}, {"drop_path": 0.1}])
def test_default_or_supported_drop_path_is_accepted(options):
    with torch.device("meta"):
        model = build_model({"name": "ranked", "backbone": "test_resnet"} | options)
    assert model.detector.backbone.has_drop_path == ("drop_path" in options)


def test_stored_model_with_ignored_option_resumes_opens_and_serves_as_init():
    options = {"name": "outline", "backbone": "test_resnet", "patch": 8}
    model = build_model(options, is_new_run=False)
    checkpoint = Checkpoint(model.get_config(), model.state_dict())
    torch.testing.assert_close(build_model(options, checkpoint).state_dict(), model.state_dict())
