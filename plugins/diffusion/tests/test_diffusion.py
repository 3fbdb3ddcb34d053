import pytest
import torch
from edgekit_diffusion import DiffusionEdge

from edgekit import Batch, EdgekitError
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.recipe import load_recipe
from edgekit.testing import check_detector
from edgekit.training.run import train
from tests.commands import run_forked_edgekit

TINY_OPTIONS = {"backbone": None, "widths": (8, 16), "stride": 2, "size": 32}
SMALL_DATA_OVERRIDES = [
    "data.train=16",
    "data.val=2",
    "data.test=2",
    "data.size=48",
    "data.batch_size=2",
]


def make_random_batch(device="cpu"):
    labels = torch.rand(2, 3, 64, 64, device=device) > 0.9
    images, annotators = torch.randn_like(labels, dtype=torch.float32), torch.tensor([3, 3])
    return Batch(images, labels, annotators.to(device), torch.ones_like(labels[:, :1]))


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 3},
        {"steps": 1, "in_channels": 1},
        {"steps": 1, "backbone": "resnet10t", "stride": 8, "in_channels": 4},
        {"steps": 1, "codec": "autoencoder", "codec_width": 8, "stage": "codec"},
    ],
)
def test_detector_passes_interface_checks(options):
    check_detector("diffusion", **TINY_OPTIONS | options)


@pytest.mark.parametrize("suffix", ["", "-codec", "-matched", "-small"])
def test_bsds500_recipes_build(suffix):
    with torch.device("meta"):
        model = Model.from_config(load_recipe(f"bsds500/diffusion{suffix}").to_model_config())
    assert model.detector.window == ((192, 144) if suffix == "-small" else (320, 240))


def test_prediction_depends_on_seed_and_steps():
    images, weights = torch.randn(1, 3, 32, 48), DiffusionEdge(**TINY_OPTIONS).state_dict()

    def predict(**options):
        detector = DiffusionEdge(**TINY_OPTIONS | options).eval()
        detector.load_state_dict(weights)
        return detector.predict(images)

    assert torch.equal(predict(), predict())
    assert not torch.equal(predict(), predict(seed=1))
    assert not torch.equal(predict(), predict(steps=2))


def test_head_input_is_independent_of_labels():
    detector, batch = DiffusionEdge(**TINY_OPTIONS, steps=1), make_random_batch()
    inverted = Batch(batch.images, ~batch.labels, batch.annotators, batch.valid)

    def compute_head_input(batch):
        torch.manual_seed(0)
        return detector.training_step(batch, detector.default_loss("edge")).probabilities

    assert torch.equal(compute_head_input(batch), compute_head_input(inverted))
    detector.steps = 2
    assert compute_head_input(batch) is None


def test_invalid_options_are_rejected():
    with pytest.raises(EdgekitError, match="requires feature maps at strides"):
        DiffusionEdge("resnet10t", stride=8)
    with pytest.raises(EdgekitError, match="codec=autoencoder"):
        DiffusionEdge(**TINY_OPTIONS, stage="codec")
    untrained = DiffusionEdge(**TINY_OPTIONS, codec="autoencoder", codec_width=8)
    with pytest.raises(EdgekitError, match="has not been trained"):
        untrained.training_step(make_random_batch(), untrained.default_loss("edge"))


def test_stages_train_codec_then_denoiser_then_head(tmp_path):
    def train_stage(name, *overrides):
        base_overrides = [
            "detector.codec=autoencoder",
            "detector.codec_width=8",
            "data.crop=32",
            *SMALL_DATA_OVERRIDES,
        ]
        train("quickstart/diffusion", [*base_overrides, *overrides], tmp_path / name)
        return Checkpoint.open(tmp_path / name / "best.ckpt")

    def find_changed_modules(before, after):
        shared_keys = before.weights.keys() & after.weights.keys()
        return {
            k.split(".")[1] for k in shared_keys if (before.weights[k] != after.weights[k]).any()
        }

    codec = train_stage(
        "codec",
        *("detector.stage=codec", "matched=null"),
        *("trainer.max_steps=100", "trainer.limit_val_batches=0"),
    )
    edges = torch.zeros(1, 1, 32, 32)
    edges[..., 8:10, 4:28] = edges[..., 4:28, 20:22] = 1
    autoencoder = codec.build_model().detector.codec
    reconstruction = autoencoder.decode(autoencoder.encode(edges)) > 0.5
    assert (reconstruction != edges).sum() < 0.2 * edges.sum()

    denoiser = train_stage(
        "denoiser",
        f"init={tmp_path}/codec/best.ckpt",
        "detector.stage=denoiser",
        "matched=null",
        "trainer.max_steps=2",
    )
    assert find_changed_modules(codec, denoiser) == {"encoder", "denoiser"}
    head = train_stage(
        "head",
        f"init={tmp_path}/denoiser/best.ckpt",
        "freeze_detector=true",
        "matched.start=0",
        "trainer.max_steps=2",
    )
    assert not find_changed_modules(denoiser, head)
    assert head.build_model().is_crisp


def test_recipe_trains_on_two_processes(tmp_path):
    ddp_overrides = ["trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_steps=4"]
    run_forked_edgekit(
        "train", "quickstart/diffusion", *SMALL_DATA_OVERRIDES, *ddp_overrides, "--out", tmp_path
    )
    assert Checkpoint.open(tmp_path / "best.ckpt").build_model().is_crisp
    assert torch.load(tmp_path / "last.ckpt")["global_batch"] == 4


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gpu_matches_cpu_and_trains_in_half_precision(dtype):
    detector, batch = DiffusionEdge(**TINY_OPTIONS, steps=2).eval(), make_random_batch("cuda")
    cpu_maps = detector.predict(batch.images.cpu())
    assert (detector.cuda().predict(batch.images).cpu() - cpu_maps).abs().mean() < 0.01
    with torch.autocast("cuda", dtype):
        loss = detector.train().training_step(batch, detector.default_loss("edge")).loss
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())
