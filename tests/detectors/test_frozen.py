"""Frozen backbones from the Hugging Face Hub."""

from functools import cache
from unittest import mock

import huggingface_hub.utils
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from edgekit import Batch, EdgekitError
from edgekit.detectors import frozen, hub
from edgekit.detectors.frozen import FrozenViT
from edgekit.detectors.gearnet import GearNet
from edgekit.detectors.outline import Outline
from edgekit.testing import check_detector

MODEL_NAME = "vit_small_patch14_reg4_dinov2.lvd142m"
NO_NORMALIZATION = (0, 0, 0), (1, 1, 1)
FROZEN_DETECTORS = pytest.mark.parametrize(
    ("detector_class", "options"),
    [(Outline, {"frozen": True}), (GearNet, {"backbone": "test_resnet", "widths": [8]})],
)


@pytest.fixture
def _downloaded_weights(hub):
    hub(f"timm/{MODEL_NAME}")


@pytest.mark.usefixtures("_downloaded_weights")
@torch.no_grad()
def test_last_block_features_match_timm():
    images = F.interpolate(torch.rand(1, 3, 6, 8), (42, 56), mode="bilinear")
    oracle = timm.create_model(MODEL_NAME, pretrained=True, dynamic_img_size=True).eval()
    oracle.norm = torch.nn.LayerNorm(384, elementwise_affine=False)
    mean, std = (torch.tensor(oracle.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = oracle.forward_features((images - mean) / std)[0, 5:]
    actual = FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION)(images)[0, -384:].flatten(1).T
    assert F.cosine_similarity(actual, expected).min() > 0.99  # Allows for bfloat16 rounding.


@pytest.mark.usefixtures("_downloaded_weights")
@pytest.mark.parametrize("adapted_blocks", [3, 4, 12])
def test_adapters_equal_timm_with_merged_weights(adapted_blocks, tmp_path):
    images = F.interpolate(torch.rand(1, 3, 6, 8), (42, 56), mode="bilinear")
    network = FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION, None, 4, adapted_blocks)
    plain_network = FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION)
    plain_features = plain_network(images)
    assert torch.equal(network(images), plain_features)

    oracle = timm.create_model(MODEL_NAME, pretrained=True, dynamic_img_size=True).eval()
    oracle.norm = torch.nn.LayerNorm(384, elementwise_affine=False)
    for block, adapters in zip(oracle.blocks[-adapted_blocks:], network.adapters, strict=True):
        layers = block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2
        for layer, update in zip(layers, adapters.values(), strict=True):
            layer.weight.data += torch.nn.init.normal_(update.up, std=0.3) @ update.down
    mean, std = (torch.tensor(oracle.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = oracle.forward_features((images - mean) / std)[0, 5:]
    network.enable_cache(tmp_path)
    for _ in range(2):  # The second iteration reads the cache.
        actual = network(images)[0, -384:].flatten(1).T
        assert F.cosine_similarity(actual, expected).min() > 0.99
    assert F.cosine_similarity(plain_features[0, -384:].flatten(1).T, expected).mean() < 0.97
    assert all(map(torch.any, torch.autograd.grad(actual[:, 0].sum(), [*network.parameters()])))
    assert torch.equal(plain_network(images), plain_features)  # It shares the frozen network.


@FROZEN_DETECTORS
def test_adapters_can_be_added_to_trained_detector(detector_class, options):
    options = options | {"pretrained": False, "adapter_rank": 2}
    state = detector_class(foundation=MODEL_NAME, **options | {"adapter_rank": 0}).state_dict()
    detector = detector_class(foundation=MODEL_NAME, **options)
    detector.load_state_dict(state)
    added_keys = detector.state_dict().keys() - state.keys()
    assert len(added_keys) == 3 * 4 * 2
    with pytest.raises(RuntimeError, match="Missing key"):
        detector.load_state_dict({k: v for k, v in detector.state_dict().items() if k[-2:] != "up"})
    with pytest.raises(EdgekitError, match="adapter_rank requires `foundation`"):
        detector_class(**options)


@pytest.mark.usefixtures("_downloaded_weights")
def test_cache_reuses_entries_and_recomputes_truncated_ones(tmp_path, monkeypatch):
    network, images = FrozenViT(MODEL_NAME, 8, NO_NORMALIZATION), torch.rand(2, 3, 24, 16)
    expected = torch.cat([network(image[None]) for image in images])
    network.enable_cache(tmp_path)
    assert torch.equal(network(images), expected)

    monkeypatch.setattr(frozen, "_compute_tokens", spy := mock.Mock(wraps=frozen._compute_tokens))
    assert torch.equal(network(images.flip(0)), expected.flip(0))
    assert spy.call_count == 0

    path, _ = tmp_path.iterdir()
    contents = path.read_bytes()
    for call_count, length in enumerate((0, 20, len(contents) - 1), 1):
        path.write_bytes(contents[:length])
        assert torch.equal(network(images), expected)
        assert spy.call_count == call_count
        assert path.read_bytes() == contents


@pytest.mark.usefixtures("_downloaded_weights")
def test_cache_is_keyed_by_weight_contents(tmp_path):
    images, cache_directory = torch.rand(1, 3, 14, 28), tmp_path / "cache"

    def extract_features(weights, use_cache):
        network = FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION, weights)
        if use_cache:
            network.enable_cache(cache_directory)
        return network(images)

    features = [extract_features(None, use_cache=True)]
    hub_directory = FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION).pretrained.fetch()
    state = load_file(hub_directory / "model.safetensors")
    for _ in range(2):  # The second iteration replaces the weights under the same path.
        state["patch_embed.proj.bias"] = torch.randn(384)
        save_file(state, tmp_path / "model.safetensors")
        features.append(extract_features(tmp_path, use_cache=True))
        assert torch.equal(features[-1], extract_features(tmp_path, use_cache=False))
        assert not torch.allclose(features[-1], features[-2], atol=0.1)
    assert len(list(cache_directory.iterdir())) == 3


@pytest.mark.usefixtures("_downloaded_weights")
@FROZEN_DETECTORS
def test_detectors_pass_checks_and_omit_frozen_weights(detector_class, options, monkeypatch):
    # bfloat16 exceeds the tolerance of the checks, so load a separate float32 network.
    monkeypatch.setattr(frozen, "_has_native_bfloat16", lambda _: False)
    monkeypatch.setattr(hub, "_load_network", cache(hub._load_network.__wrapped__))
    check_detector(detector_class, foundation=MODEL_NAME, pretrained=False, **options)
    state = detector_class(foundation=MODEL_NAME, pretrained=False, **options).state_dict()
    assert not any("attn" in name for name in state)


@pytest.mark.usefixtures("_downloaded_weights")
@FROZEN_DETECTORS
def test_training_step_compiles_as_one_graph(detector_class, options, tmp_path):
    torch.compiler.reset()
    detector = detector_class(foundation=MODEL_NAME, pretrained=False, **options)
    labels = torch.rand(2, 1, 32, 48) < 0.1
    batch = Batch(torch.randn(2, 3, 32, 48), labels, torch.tensor([1, 1]), torch.ones_like(labels))

    def run_step(training_step):
        torch.manual_seed(0)
        loss = training_step(batch, detector.default_loss("edge")).loss
        return loss, torch.autograd.grad(loss, list(detector.parameters()))

    expected = run_step(detector.training_step)
    detector.cache_features(tmp_path)
    actual = run_step(torch.compile(detector.training_step, fullgraph=True, backend="eager"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.usefixtures("_downloaded_weights")
def test_token_operator_metadata_matches_output():
    arguments = torch.rand(2, 3, 20, 30), MODEL_NAME, 8, 8, None, None
    torch.library.opcheck(frozen._token_operator, arguments, test_utils="test_faketensor")


@pytest.mark.usefixtures("_downloaded_weights")
@pytest.mark.parametrize(("in_channels", "color_indices"), [(2, [0, 0, 0]), (4, [0, 1, 2])])
@torch.no_grad()
def test_transformer_sees_only_color_channels(in_channels, color_indices):
    images = torch.rand(1, in_channels, 14, 28)
    actual = frozen.FrozenViT(MODEL_NAME, 14, ([0] * in_channels, [1] * in_channels))(images)
    expected = frozen.FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION)(images[:, color_indices])
    torch.testing.assert_close(actual, expected)


def test_missing_or_truncated_weights_report_download_command(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # huggingface_hub before 1.0 reads that flag only when it creates its cached session.
    http = huggingface_hub.utils._http
    if get_session := getattr(http, "_get_session_from_cache", None):
        monkeypatch.setattr(http, "_get_session_from_cache", get_session.__wrapped__)
    network = FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION)
    with pytest.raises(EdgekitError, match=f"hf download timm/{MODEL_NAME} .* --revision c04b5193"):
        network.pretrained.fetch()
    (tmp_path / "model.safetensors").write_text("truncated")
    with pytest.raises(EdgekitError, match="cannot be read"):
        FrozenViT(MODEL_NAME, 14, NO_NORMALIZATION, tmp_path)(torch.rand(1, 3, 14, 14))
