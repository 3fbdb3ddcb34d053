from copy import deepcopy

import pytest
import torch
from edgekit_sauge import SAUGE
from edgekit_sauge.features import Features
from edgekit_sauge.hub import _MODEL_SPECS
from PIL import Image
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

from edgekit import Batch, EdgekitError
from edgekit.labels import read_edges
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.recipe import load_recipe
from edgekit.testing import check_detector
from tests.commands import run_forked_edgekit

NARROW_OPTIONS = {"width": 8, "side_width": 4, "detail_width": 4, "prompt_grid": 2}


@pytest.fixture(params=["random", "dinov2-small", "sam-vit-base"])
def options(request, tmp_path, monkeypatch):
    """Options for a narrow detector, with a tiny random model in place of a pretrained one."""
    import transformers

    name = request.param
    if name == "random":
        return NARROW_OPTIONS | {"foundation": name}
    tiny_config = {
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "image_size": 56,
    }
    config = transformers.Dinov2Config(**tiny_config)
    if name == "sam-vit-base":
        config = transformers.SamConfig(
            vision_config=tiny_config | {"image_size": 64, "window_size": 2, "mlp_dim": 32},
            prompt_encoder_config={"image_size": 64},
            mask_decoder_config={"mlp_dim": 32},
        )
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    monkeypatch.setitem(_MODEL_SPECS, name, (32, "unused"))
    return NARROW_OPTIONS | {"foundation": name, "weights": tmp_path}


def train_one_step(detector, images, labels):
    annotators = torch.full((len(labels),), labels.shape[1], device=labels.device)
    batch = Batch(images, labels, annotators, torch.ones_like(labels[:, :1]))
    step = detector.train().training_step(batch, detector.default_loss("edge"))
    step.loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in detector.network.parameters())
    torch.optim.AdamW(detector.parameters()).step()
    return step


def test_detector_passes_interface_checks(options):
    check_detector("sauge", **options)


def test_frozen_model_is_not_trained_or_saved(options):
    detector, images = SAUGE(**options), torch.randn(2, 3, 32, 48)
    initial_detector = deepcopy(detector)
    features = detector.foundation(images)
    train_one_step(detector, images, torch.rand(2, 3, 32, 48) > 0.9)
    assert detector.foundation(images).embedding.equal(features.embedding)
    assert not detector.network.score.weight.equal(initial_detector.network.score.weight)
    saves_frozen = any(not key.startswith("network.") for key in detector.state_dict())
    assert saves_frozen == (options["foundation"] == "random")


def test_granularity_interpolates_side_outputs():
    detector, images = SAUGE("random", **NARROW_OPTIONS).eval(), torch.randn(1, 3, 32, 48)
    logits = detector.network(detector.foundation(images), images)
    coarse, medium, fine, fused = map(torch.sigmoid, logits)
    expected = {None: fused, 0: coarse, 0.5: medium, 1: fine}
    expected |= {0.1: 0.8 * coarse + 0.2 * medium, 0.75: (medium + fine) / 2}
    for detector.granularity, blend in expected.items():
        assert_close(detector.predict(images), blend)


def test_resize_to_images_crops_padding_without_shift():
    rows = (torch.arange(16.0).view(1, 1, 16, 1).expand(1, 1, 16, 16) + 0.5) * 3
    resized = Features(rows, rows, extent=(48, 48)).resize_to_images(
        rows, torch.zeros(1, 3, 30, 48)
    )
    assert_close(resized[0, 0, 2:, 0], torch.arange(2, 30) + 0.5)


@pytest.mark.parametrize("foundation", ["sam-vit-base", "dinov2-small"])
def test_pretrained_foundation_rejects_non_rgb_images(foundation):
    with pytest.raises(EdgekitError, match="requires RGB images, but in_channels is 4"):
        SAUGE(foundation, in_channels=4)


def test_random_foundation_accepts_any_channel_count():
    detector = SAUGE("random", in_channels=4, **NARROW_OPTIONS)
    assert detector(torch.randn(1, 4, 32, 48)).shape == (1, 1, 32, 48)


def test_parameter_count_matches_paper():
    assert sum(map(torch.numel, SAUGE().parameters())) == pytest.approx(1_409_272, rel=1e-3)


def test_frozen_model_is_downloaded_lazily(tmp_path, monkeypatch):
    requested_files = []

    def fail_download(*file, revision):
        requested_files.append(file)
        raise FileNotFoundError

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("edgekit.io.hub_files.hf_hub_download", fail_download)
    detector = SAUGE("sam-vit-large")
    with pytest.raises(EdgekitError, match=f"is not in {tmp_path}"):
        SAUGE(weights=tmp_path).load_pretrained()
    assert not requested_files
    with pytest.raises(EdgekitError, match="hf download facebook/sam-vit-large"):
        detector.predict(torch.zeros(1, 3, 8, 8))
    with pytest.raises(EdgekitError, match="could not be downloaded"):
        detector.load_pretrained()


@pytest.mark.parametrize("options", ["dinov2-small"], indirect=True)
def test_mismatched_or_truncated_weights_are_rejected(options):
    images = torch.zeros(1, 3, 16, 16)
    with pytest.raises(EdgekitError, match="is not facebook/dinov2-base"):
        SAUGE(**options | {"foundation": "dinov2-base"}).predict(images)
    (options["weights"] / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(EdgekitError, match="cannot be read"):
        SAUGE(**options).predict(images)


@pytest.mark.parametrize("name", ["bsds500/sauge", "bsds500/sauge-light"])
def test_bsds500_recipes_build(name):
    assert isinstance(Model.from_config(load_recipe(name).to_model_config()).detector, SAUGE)


def test_recipe_trains_on_two_processes(tmp_path):
    data_overrides = ["data.train=16", "data.val=2", "data.test=2", "data.batch_size=2"]
    ddp_overrides = ["trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_steps=4"]
    run_forked_edgekit(
        "train", "quickstart/sauge", *data_overrides, *ddp_overrides, "--out", tmp_path
    )
    assert Checkpoint.open(tmp_path / "best.ckpt").build_model().is_crisp
    assert torch.load(tmp_path / "last.ckpt")["global_batch"] == 4


@pytest.mark.parametrize("foundation", ["sam-vit-base", "dinov2-small"])
def test_pretrained_weights_train_and_predict_on_bsds500_image(
    foundation, hub, shared_data, monkeypatch
):
    hub(f"facebook/{foundation}")
    # SAM's cost is independent of the image size, so only DINOv2 gets a crop.
    crop = (..., *[slice(None) if foundation == "sam-vit-base" else slice(80, 240)] * 2)
    image = to_tensor(Image.open(shared_data / "bsds500/images/train/100075.jpg"))[None][crop]
    annotations = read_edges([shared_data / "bsds500/groundTruth/train/100075.mat"])
    labels = torch.tensor(annotations)[None][crop]
    model = Model(SAUGE(foundation, prompt_grid=3))
    model.detector.load_pretrained()
    captured_features = []
    model.detector.foundation.register_forward_hook(
        lambda *call: captured_features.append(call[-1])
    )

    train_one_step(model.detector, model.preprocess(image), labels)
    if foundation == "sam-vit-base":  # The frozen features of the same image, which take a minute.
        monkeypatch.setattr(model.detector.foundation, "forward", lambda _: captured_features[0])
    with torch.no_grad():
        edges = model.eval()(image)
    assert edges.shape == (1, 1, *image.shape[-2:])
    assert 0 < edges.min() < edges.max() < 1
    if foundation == "sam-vit-base":
        # SAM's outlines match the labels only if the weights, prompts and geometry are correct.
        is_near_label = F.max_pool2d(labels.any(1, keepdim=True).float(), 5, 1, 2)
        assert (
            is_near_label[captured_features[0].outline_counts > 0].mean()
            > 0.8
            > 2 * is_near_label.mean()
        )


@pytest.mark.cuda
def test_detector_trains_on_gpu_in_half_precision(options):
    images, labels = torch.randn(2, 3, 32, 48).cuda(), torch.rand(2, 3, 32, 48).cuda() > 0.9
    with torch.autocast("cuda", torch.bfloat16):
        step = train_one_step(SAUGE(**options).cuda(), images, labels)
    assert step.probabilities.dtype == torch.float32
