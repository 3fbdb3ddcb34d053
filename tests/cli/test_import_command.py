import shutil
from functools import partial

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from edgekit.cli import app
from edgekit.detectors.ranked import RankED
from edgekit.errors import EdgekitError
from edgekit.io.ownership import write_owned_files
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import load_recipe
from tests.official_pidinet import MEAN, STD, OfficialPiDiNet


def run_import(file, out, *options, detector="pidinet"):
    arguments = ["import", detector, str(file), "--out", str(out), *options]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return Checkpoint.open(out)


@pytest.fixture
def untrained_file(tmp_path):
    torch.save(OfficialPiDiNet(20, None).state_dict(), tmp_path / "untrained.pth")
    return tmp_path / "untrained.pth"


@pytest.mark.parametrize(
    ("name", "misleading_name", "conv_types"),
    [("table5_baseline", "table5_pidinet", "VVVV"), ("table5_pidinet", "table5_baseline", "CARV")],
)
@torch.no_grad()
def test_schedule_is_inferred_from_weights_not_file_name(
    shared_data, tmp_path, name, misleading_name, conv_types
):
    file = shutil.copy(
        shared_data / f"pidinet/weights/{name}.pth", tmp_path / f"{misleading_name}.pth"
    )
    checkpoint = run_import(file, tmp_path / "new directory" / "model.ckpt")
    assert checkpoint.config.head is None
    assert checkpoint.config.trained_on == ("bsds500: train and val", "pascal: train")
    assert (round(checkpoint.config.threshold, 1), checkpoint.config.working_size) == (0.5, 393)
    images = torch.rand(1, 3, 37, 50)
    expected = OfficialPiDiNet(conv_types=conv_types).load(file)((images - MEAN) / STD)[-1]
    torch.testing.assert_close(checkpoint.build_model()(images), expected, rtol=0, atol=1e-4)


def test_ambiguous_weights_require_schedule_option(untrained_file, tmp_path):
    with pytest.raises(EdgekitError, match="Add --schedule"):
        run_import(untrained_file, tmp_path / "model.ckpt")
    checkpoint = run_import(untrained_file, tmp_path / "model.ckpt", "--schedule", "carv4")
    assert checkpoint.config.detector.options == {
        "size": "tiny",
        "light": True,
        "schedule": "carv4",
    }


def test_out_replaces_only_unchanged_earlier_import(untrained_file, tmp_path):
    out = tmp_path / "model.ckpt"
    run_import(untrained_file, out, "--schedule", "baseline")
    imported = run_import(untrained_file, out, "--schedule", "carv4")
    assert imported.config.detector.options["schedule"] == "carv4"

    trained = Checkpoint(imported.config, imported.weights, load_recipe("quickstart").to_dict())
    write_owned_files({tmp_path / "trained.ckpt": trained.to_bytes()})
    shutil.copy(out, tmp_path / "copy.ckpt")
    (tmp_path / "link.ckpt").symlink_to(out)
    edited_config = imported.config.model_copy(update={"threshold": 0.25})
    out.write_bytes(Checkpoint(edited_config, imported.weights, imported.recipe).to_bytes())
    for name in (untrained_file.name, "trained.ckpt", "copy.ckpt", "link.ckpt", out.name):
        contents = (tmp_path / name).read_bytes()
        with pytest.raises(EdgekitError, match="Choose another --out"):
            run_import(untrained_file, tmp_path / name, "--schedule", "carv4")
        assert (tmp_path / name).read_bytes() == contents


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda state: [1, 2], "does not contain the weights"),
        (lambda state: {"weight": torch.zeros(3)}, "does not contain the weights"),
        (lambda state: state | {"classifier.bias": None}, "fusion.bias is missing"),
        (lambda state: state | {"head.weight": torch.zeros(1)}, "head.weight is not part"),
        (lambda state: state | {"classifier.bias": torch.tensor([torch.nan])}, "not finite"),
        (lambda state: state | {"block1_2.conv1.weight": torch.zeros(20, 1, 5, 5)}, "conversion"),
    ],
)
def test_invalid_checkpoints_are_rejected(untrained_file, tmp_path, transform, message):
    torch.save(transform(torch.load(untrained_file)), untrained_file)
    with pytest.raises(EdgekitError, match=message):
        run_import(untrained_file, tmp_path / "model.ckpt", "--schedule", "carv4")
    assert not (tmp_path / "model.ckpt").exists()


def test_info_shows_training_data_of_import(untrained_file, tmp_path):
    def import_and_get_info(*options):
        run_import(untrained_file, out := tmp_path / "model.ckpt", "--schedule", "carv4", *options)
        return CliRunner().invoke(app, ["info", str(out)]).stdout

    assert "unknown data (imported from untrained.pth)" in import_and_get_info()
    assert "- our cracks" in import_and_get_info("--trained-on", "our cracks")


RANKED_OPTIONS = ["detector.backbone=test_resnet", "detector.width=4"]


@pytest.fixture(scope="module")
def weights():
    return RankED(backbone="test_resnet", width=4).state_dict()


def save_with_torch(wrap):
    return lambda weights, path: torch.save(wrap(weights), path)


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        save_with_torch(lambda x: add_prefix("module._orig_mod.", x)),
        save_with_torch(lambda x: {"epoch": 3, "state_dict": add_prefix("segmenter.", x)}),
        save_with_torch(lambda x: {"loss": torch.ones(()), "net": x, "optimizer": {"state": {}}}),
        save_with_torch(lambda x: {key: x[key] for key in x if "num_batches" not in key}),
    ],
)
def test_state_dict_of_any_detector_is_imported(weights, tmp_path, save):
    save(dict(weights), tmp_path / "weights.bin")
    options = [*RANKED_OPTIONS, "task=mask", "class_names=[crack]", "--threshold", "0.3"]
    checkpoint = run_import(
        tmp_path / "weights.bin", tmp_path / "a.ckpt", *options, detector="ranked"
    )
    torch.testing.assert_close(checkpoint.build_model().detector.state_dict(), weights)
    config = checkpoint.config
    assert (config.task, config.class_names, config.threshold) == ("mask", ("crack",), 0.3)


def test_several_state_dicts_require_key_option(weights, tmp_path):
    zeros = {key: value * 0 for key, value in weights.items()}
    torch.save({"model": zeros, "ema": weights}, file := tmp_path / "weights.pth")
    run = partial(run_import, file, tmp_path / "a.ckpt", *RANKED_OPTIONS, detector="ranked")
    with pytest.raises(EdgekitError, match="Choose one with --key"):
        run()
    with pytest.raises(EdgekitError, match="no state dict in an entry named 'emma'"):
        run("--key", "emma")
    torch.testing.assert_close(run("--key", "ema").build_model().detector.state_dict(), weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["detector.width=8"], r"has shape \(4, "),
        (["--schedule", "carv4"], "Unknown key 'schedule'"),
        (["detector.name=pidinet"], "already 'ranked'"),
        (["data.name=biped"], "cannot set 'data'"),
    ],
)
def test_inapplicable_options_are_rejected(weights, tmp_path, options, message):
    torch.save(weights, file := tmp_path / "weights.pth")
    with pytest.raises(EdgekitError, match=message):
        run_import(file, tmp_path / "model.ckpt", *RANKED_OPTIONS, *options, detector="ranked")


def test_pickled_modules_and_edgekit_checkpoints_are_rejected(tmp_path):
    torch.save(torch.nn.Conv2d(3, 1, 1), file := tmp_path / "weights.pth")
    with pytest.raises(EdgekitError, match="contains Python objects"):
        run_import(file, tmp_path / "model.ckpt")
    Checkpoint.open("canny").save(file)
    with pytest.raises(EdgekitError, match="already an edgekit checkpoint"):
        run_import(file, tmp_path / "model.ckpt")
