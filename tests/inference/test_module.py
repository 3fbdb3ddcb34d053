import copy

import numpy as np
import pytest
import torch
from skimage import data
from torch import nn

import edgekit
from edgekit import EdgekitError
from edgekit.inference.predictor import Predictor
from edgekit.models.checkpoint import Checkpoint
from tests.inference.toys import make_checkpoint, to_tensor
from tests.scenes import make_disc_distance, render_scene

IMAGE = data.astronaut()[60:157, 150:280]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "create_checkpoint",
    [
        lambda: Checkpoint.open("default"),
        lambda: make_checkpoint(predict={"scales": [0.5, 1]}),
        lambda: make_checkpoint(task="saliency", head=False),
    ],
)
def test_module_matches_predictor_and_has_input_gradients(create_checkpoint):
    model = Predictor(create_checkpoint(), "cpu", precision="float32")
    images = torch.cat([to_tensor(IMAGE), torch.rand(1, 3, *IMAGE.shape[:2])]).requires_grad_()
    for raw in False, True:
        maps = model.module(raw=raw)(images)
        assert_close(maps, model(images, raw=raw))
        (gradient,) = torch.autograd.grad(maps.sum(), images)
        assert 0 < gradient.norm() < np.inf


def test_module_stays_frozen_inside_training_module():
    module, images = edgekit.load(device="cpu").module(), to_tensor(IMAGE)
    expected = module(images)
    parent = copy.deepcopy(nn.Sequential(module)).train()
    assert torch.equal(parent(images), expected)
    assert not any(weight.requires_grad for weight in parent.parameters())
    assert_close(parent.double()[0].float()(images.double()), expected)
    with pytest.raises(EdgekitError, match=r"\(B, 3, H, W\)"):
        module(images[0])


def test_module_matches_predictor_lines_on_downscaled_image():
    model, image = (
        edgekit.load(device="cpu", precision="float32"),
        render_scene(make_disc_distance(500, 520, 300), (1000, 1100)),
    )
    images = to_tensor(image).requires_grad_()
    actual = model.module()(images)
    actual_mask, expected_mask = actual[0, 0].detach().numpy() > 0.3, model(image) > 0.3
    assert (actual_mask & expected_mask).sum() > 0.9 * (actual_mask | expected_mask).sum() > 1000
    assert torch.autograd.grad(actual.sum(), images)[0].any()
    np.testing.assert_allclose(
        model.module(raw=True)(images)[0, 0].detach(), model(image, raw=True), atol=0.05
    )


@pytest.mark.parametrize("detail", [None, 0.1])
def test_module_compiles_to_one_graph(detail):
    module = edgekit.load(device="cpu", detail=detail).module()
    images = to_tensor(IMAGE)
    assert_close(torch.compile(module, backend="eager", fullgraph=True)(images), module(images))


def test_gradient_passes_through_frozen_transformer(hub):
    name = "vit_small_patch14_reg4_dinov2.lvd142m"
    hub(f"timm/{name}")
    module = Predictor(
        make_checkpoint({"name": "outline", "foundation": name, "frozen": True})
    ).module()
    transformer = module.model.detector.foundation.transformer
    images = torch.rand(1, 3, 32, 32, device=module.model.mean.device)
    assert not transformer(images).requires_grad
    (gradient,) = torch.autograd.grad(transformer(images.requires_grad_())[:, 0].sum(), images)
    assert 0 < gradient.norm() < np.inf
