"""`edgekit info` shows the private data in a checkpoint, and `edgekit push` removes it."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

import edgekit
from edgekit.config.bands import BandConfig
from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.io.yaml import parse_yaml
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.privacy import find_absolute_paths
from tests.inference.toys import make_checkpoint, make_image
from tests.training.runs import run_command

LATIN_1_NAME = os.fsdecode(b"secret-caf\xe9")
TRAIN_NAMES = [LATIN_1_NAME, *(f"secret-{index}" for index in range(11))]
HASHES = {"train": "/" * 42 + "8="}  # Base64 that looks like an absolute path.
RECIPE = {
    "init": "~/secret/best.ckpt",
    "data": {
        "name": "folder",
        "root": f"/home/{LATIN_1_NAME}",
        "labels": "secret/<name>.png",
        "split_file": "secret",
        "plugin_option": ["secret.csv"],
        "class_names": {"1": "road/street"},
        "held_out": [{"name": "uded", "root": "secret"}],
        "extra": [
            {"name": "photos", "root": r"D:\secret"},
            {"name": "pairs", "train": "secret", "photo_root": "secret", "label_root": "secret"},
        ],
    },
    "wandb": {"entity": "secret"},
    "distill": {"teacher": "wandb://secret/edges/model:v1", "detector": {"weights": "secret"}},
    "trainer": {"max_steps": 5, "loggers": [{"name": "csv", "prefix": "secret"}]},
    "imported_from": "secret.pth",
}


@pytest.fixture
def model_path(tmp_path):
    fingerprint = DatasetFingerprint(split={"train": TRAIN_NAMES}, hashes=HASHES)
    trained_on = "a\n# <b>title", "unknown data (imported from secret.pth)"
    checkpoint = make_checkpoint().with_config(seen=fingerprint, trained_on=trained_on)
    replace(checkpoint, recipe=RECIPE).save(tmp_path / "best.ckpt")
    return tmp_path / "best.ckpt"


def test_info_shows_absolute_paths_and_file_names(model_path):
    expected_paths = {
        "recipe.init": "~/secret/best.ckpt",
        "recipe.data.root": f"/home/{LATIN_1_NAME}",
        "recipe.data.extra.0.root": r"D:\secret",
    }
    info = json.loads(run_command("info", model_path, "--json"))
    assert info["absolute_paths"] == expected_paths
    assert info["seen"]["split"]["train"] == TRAIN_NAMES

    info = parse_yaml(run_command("info", model_path), "info")
    assert info["absolute_paths"] == expected_paths
    assert info["file_names"]["train"] == [*TRAIN_NAMES[:10], "and 2 more, which --json lists"]


def test_push_removes_private_data_and_preserves_predictions(model_path, tmp_path):
    run_command("push", model_path, output_directory := tmp_path / "public")
    assert not any(b"secret" in path.read_bytes() for path in output_directory.iterdir())

    published = Checkpoint.open(output_directory / "model.ckpt")
    assert published.config.seen.hashes == HASHES
    assert published.recipe["data"]["class_names"] == RECIPE["data"]["class_names"]
    assert published.recipe["trainer"] == {"max_steps": 5}
    actual = edgekit.load(output_directory / "model.ckpt")(make_image())
    np.testing.assert_array_equal(actual, edgekit.load(model_path)(make_image()))

    card_lines = (output_directory / "README.md").read_text().splitlines()
    assert f"    weights_sha256: {published.compute_digest()}" in card_lines
    assert [line[:4] for line in card_lines if "<b>title" in line] == ["    "]


def test_published_config_has_no_patterns_of_extra_band_files():
    bands = BandConfig(counts=(2, 1), extra_files={"patterns": ["secret/<name>.png"]})
    published = make_checkpoint().with_config(bands=bands).without_private_data()
    assert published.config.bands == BandConfig(counts=(2, 1))


def test_push_replaces_own_files_but_not_edited_card(model_path, tmp_path):
    for _ in range(2):
        run_command("push", model_path, tmp_path)
    (tmp_path / "README.md").write_text("edited")
    with pytest.raises(edgekit.EdgekitError, match=r"--overwrite:\n.*README\.md"):
        run_command("push", model_path, tmp_path)
    assert (tmp_path / "README.md").read_text() == "edited"
    run_command("push", model_path, tmp_path, "--overwrite")
    assert "# An edgekit model" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("target", [["s3://a/b"], ["wandb://a/b/c"], ["directory", "--public"]])
def test_push_rejects_unsupported_target(model_path, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(edgekit.EdgekitError, match="hf://OWNER/NAME"):
        run_command("push", model_path, *target)
    assert list(tmp_path.iterdir()) == [model_path]


@pytest.mark.parametrize(
    "path", ["/a", "~", "~ada/a", "C:/a", r"\\server\a", "file:///a", "local-dir:/a"]
)
def test_absolute_path_forms_are_detected(path):
    values = [path, "val/crisp/ods", "~1.jpg", "hf-hub:timm/resnet18", 3, None]
    assert list(find_absolute_paths(values)) == [("0", path)]
