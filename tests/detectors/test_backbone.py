import logging
import os
import subprocess
import sys

import pytest
import timm
import torch
from torchvision.models.swin_transformer import shifted_window_attention

from edgekit.detectors.backbone import Backbone
from edgekit.errors import EdgekitError

SWIN = "swin_tiny_patch4_window7_224.ms_in1k"


@pytest.mark.parametrize(
    ("name", "options", "strides"),
    [
        ("vgg11", {"levels": 5, "output_stride": 8}, [1, 2, 4, 8, 8]),
        ("test_resnet", {"levels": 9, "output_stride": 16}, [2, 4, 8, 16, 16]),
        ("test_efficientnet", {"levels": 3}, [2, 4, 8]),
        ("mobilenetv3_small_050", {"levels": 4}, [2, 4, 8, 16]),
        ("test_vit", {"levels": 2}, [16, 16]),
        (SWIN, {"levels": 2, "output_stride": 4, "drop_path": 0.1}, [4, 8]),
    ],
)
def test_feature_shapes_match_metadata_and_use_all_parameters(name, options, strides):
    backbone = Backbone(name, **options)
    maps = backbone(torch.rand(2, 3, 32, 48))
    assert backbone.strides == strides
    assert [level.shape for level in maps] == [
        (2, channels, 32 // stride, 48 // stride)
        for channels, stride in zip(backbone.channels, strides, strict=True)
    ]
    sum(level.sum() for level in maps).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


@pytest.mark.parametrize("freeze_norm", [False, True])
def test_freeze_norm_keeps_statistics_in_train_mode(freeze_norm):
    backbone = Backbone("test_resnet", levels=1, freeze_norm=freeze_norm).eval().train()
    backbone(torch.rand(2, 3, 16, 16))
    assert backbone.features.bn1.running_mean.any() != freeze_norm


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("resnt18", "Did you mean 'resnet18'"),
        ("resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("hf-hub:timm/resnet18.a1_in1k", "no backbone named"),
        ("resnet18.a/hf-hub:b", "no backbone named"),
        ("local-dir:models", "no backbone named"),
        ("", "no backbone named"),
    ],
)
def test_unregistered_names_are_rejected_before_timm(name, hint, monkeypatch):
    monkeypatch.setattr(
        timm, "create_model", lambda *_, **__: pytest.fail("timm.create_model was called")
    )
    with pytest.raises(EdgekitError, match=hint):
        Backbone(name)


def test_offline_backbone_builds_and_reports_missing_weights(tmp_path):
    script = "from edgekit.detectors.backbone import Backbone as B; B('resnet18').load_pretrained()"
    offline_env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=offline_env, capture_output=True)
    assert b"EdgekitError: Cannot get the pretrained weights of 'resnet18'" in result.stderr


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", SWIN])
@torch.no_grad()
def test_pretrained_features_match_timm(hub, name):
    hub(f"timm/{name}")
    backbone, images = Backbone(name, levels=2).eval(), torch.rand(1, 3, 224, 224)
    backbone.load_pretrained()
    reference = timm.create_model(name, pretrained=True).eval()
    expected = reference.forward_intermediates(
        images, [0, 1], stop_early=True, intermediates_only=True
    )
    torch.testing.assert_close(backbone(images), expected, rtol=1e-4, atol=1e-4)


def test_pretrained_stem_is_adapted_to_channel_count(hub, caplog):
    hub("timm/resnet18.a1_in1k")
    rgb, gray = (Backbone("resnet18.a1_in1k", in_channels=count, levels=1) for count in (3, 1))
    rgb.load_pretrained()
    gray.load_pretrained()
    expected = rgb.features.conv1.weight.sum(1, keepdim=True)
    torch.testing.assert_close(gray.features.conv1.weight, expected)
    assert (*gray.mean, *gray.std) == pytest.approx((0.449, 0.226))
    assert "Unexpected keys" not in caplog.text
    assert not logging.getLogger("timm.models._builder").filters


@torch.no_grad()
def test_swin_attention_matches_torchvision_for_indivisible_sizes():
    block = Backbone(SWIN, levels=1).eval().features.layers_0.blocks[1]
    maps, attention = torch.randn(2, 12, 18, 96), block.attn
    attended = maps + shifted_window_attention(
        block.norm1(maps),
        attention.qkv.weight,
        attention.proj.weight,
        attention._get_rel_pos_bias(),
        window_size=[7, 7],
        num_heads=3,
        shift_size=[3, 3],
        qkv_bias=attention.qkv.bias,
        proj_bias=attention.proj.bias,
    )
    torch.testing.assert_close(block(maps), attended + block.mlp(block.norm2(attended)))
