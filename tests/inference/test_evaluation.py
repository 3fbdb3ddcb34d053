"""`edgekit test`: overlapped stages, training images, and its output directory."""

import json
import threading
from dataclasses import replace

import pytest

from edgekit import EdgekitError
from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.config.recipe import DataConfig
from edgekit.datasets.recipe_data import RecipeData
from edgekit.datasets.splits.fingerprint import encode_hashes
from edgekit.inference.backends.torch import TorchBackend
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.scoring.settings import ScoreSettings
from tests.inference.toys import make_checkpoint
from tests.miniatures import write_miniature
from tests.training.runs import run_command


def make_trained_checkpoint(root, dataset_name, split, trained_count):
    """Return a model that trained on the first images of `split`, and the split's sources."""
    data = {"name": dataset_name, "report_split": split, **write_miniature(dataset_name, root)}
    sources = RecipeData(DataConfig(**data), "edge").sources(split)
    fingerprint = DatasetFingerprint(hashes={"train": encode_hashes(sources[:trained_count])})
    return replace(make_checkpoint(), recipe={"data": data}).with_config(seen=fingerprint), sources


@pytest.mark.parametrize(("dataset_name", "split"), [("bsds500", "test"), ("folder", "val")])
def test_training_images_are_excluded_and_recorded(dataset_name, split, tmp_path):
    checkpoint, (trained, held_out) = make_trained_checkpoint(tmp_path, dataset_name, split, 1)
    result = evaluate_checkpoint(checkpoint, "cpu")
    assert result.names == (held_out.name,)
    assert result.as_json()["excluded_training_images"] == [trained.name]


@pytest.mark.parametrize(
    ("dataset_name", "trained_count", "message"),
    [("bsds500", 2, "trained on 2 of the test"), ("folder", 1, "trained on 1 of the test")],
)
def test_fully_trained_benchmark_or_leaking_user_split_is_rejected(
    dataset_name, trained_count, message, tmp_path
):
    checkpoint, _ = make_trained_checkpoint(tmp_path, dataset_name, "test", trained_count)
    with pytest.raises(EdgekitError, match=message):
        evaluate_checkpoint(checkpoint, "cpu")


def test_training_images_of_fused_model_are_excluded(tmp_path):
    fused, (trained, held_out) = make_trained_checkpoint(tmp_path, "bsds500", "test", 1)
    result = evaluate_checkpoint(fused.with_config(seen=None), "cpu", [fused])
    assert (result.names, result.excluded_training_images) == ((held_out.name,), (trained.name,))


def test_inference_is_batched_and_overlaps_scoring(monkeypatch):
    is_scoring, batch_sizes = threading.Event(), []
    submit, measure = TorchBackend.submit, ScoreSettings.measure

    def submit_batch(self, images, *arguments):
        batch_sizes.append(len(images))
        if sum(batch_sizes) == 48:
            assert is_scoring.wait(timeout=60), "Scoring did not start before the last batch."
        return submit(self, images, *arguments)

    def measure_image(self, *arguments):
        is_scoring.set()
        return measure(self, *arguments)

    monkeypatch.setattr(TorchBackend, "submit", submit_batch)
    monkeypatch.setattr(ScoreSettings, "measure", measure_image)
    monkeypatch.setattr("edgekit._utils.parallel.count_compute_threads", lambda: 1)
    data = {"name": "shapes", "size": 64, "test": 48, "annotators": 1}
    checkpoint = replace(make_checkpoint(), recipe={"data": data})
    assert len(evaluate_checkpoint(checkpoint, "cpu").names) == 48
    assert batch_sizes == [32, 16]


def test_out_option_writes_printed_scores_and_protects_user_files(tmp_path):
    arguments = "test", "default", "data={name: shapes, size: 48, test: 2}", "--out", tmp_path
    (scores_path := tmp_path / "scores.json").write_text("the user's file")
    with pytest.raises(EdgekitError, match="--overwrite"):
        run_command(*arguments)
    assert scores_path.read_text() == "the user's file"
    printed = json.loads(run_command(*arguments, "--overwrite", "--json"))
    assert json.loads(scores_path.read_text()) == printed
