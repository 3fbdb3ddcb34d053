"""`edgekit compare --data`: several models on several data sets."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from edgekit import EdgekitError
from edgekit.cli import app
from edgekit.images import read_map, write_png
from edgekit.inference import benchmark
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import apply_model_overrides
from edgekit.reports.benchmark import Benchmark
from edgekit.scoring.evaluation import Case, evaluate
from tests.miniatures import write_miniature

SHAPES = "{name: shapes, size: 48, train: 1, val: 1, test: 4}"


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def save_canny(path, sigma):
    apply_model_overrides(Checkpoint.open("canny"), [f"detector.sigma={sigma}"]).save(path)


def test_table_equals_test_command_and_recomputes_only_changed_results(tmp_path, monkeypatch):
    root, output_directory = write_miniature("uded", tmp_path, "edge", 0)["root"], tmp_path / "out"
    save_canny(model_path := tmp_path / "sharp.ckpt", 1)
    evaluated, evaluate_checkpoint = [], benchmark.evaluate_checkpoint

    def record_evaluation(checkpoint, device):
        evaluated.append((checkpoint.recipe["data"]["name"], checkpoint.config.detector.sigma))
        return evaluate_checkpoint(checkpoint, device)

    def compare_models():
        evaluated.clear()
        datasets = "--data", f"uded={root}", "--data", SHAPES
        return run_command("compare", "canny", model_path, *datasets, "--out", output_directory)

    monkeypatch.setattr(benchmark, "evaluate_checkpoint", record_evaluation)
    table = compare_models()
    expected = run_command("test", model_path, "data.name=uded", f"data.root={root}")
    estimate = table["scores"]["sharp"]["standard"]["uded"]
    assert estimate["low"] <= estimate["value"] == expected["standard"]["ods"] <= estimate["high"]
    assert "| sharp | standard |" in (output_directory / "benchmark.md").read_text()
    assert run_command("compare", *sorted(output_directory.glob("shapes/*")))["baseline"] == "canny"
    assert (compare_models(), evaluated) == (table, [])

    save_canny(model_path, 3)
    compare_models()
    assert evaluated == [("uded", 3), ("shapes", 3)]

    label_path = next(tmp_path.rglob("gt/*.png"))
    write_png(label_path, np.roll(read_map(label_path), 1, axis=0))
    compare_models()
    assert evaluated == [("uded", 2), ("uded", 3)]

    (output_directory / "shapes/canny/scores.json").write_text("edited")
    with pytest.raises(EdgekitError, match="--overwrite"):
        compare_models()


def test_training_images_of_any_model_are_excluded_for_all():
    labels = np.eye(16, dtype=bool)[None]
    maps = {"hit": np.uint8(255 * labels[0]), "miss": np.zeros((16, 16), np.uint8)}

    def score_images(*names):
        return evaluate([Case(x, lambda x=x: (maps[x], labels)) for x in names], "edge")

    trained_result = replace(score_images("hit"), excluded_training_images=("miss",))
    results = {"all": score_images("hit", "miss"), "trained": trained_result}
    table = Benchmark({"set": results}, dict.fromkeys(results, ("crisp",))).build_table()
    assert [row[2] for row in table.rows] == ["1.000 ± 0.000"] * 2
    assert "without 1 that a model trained on" in table.caption


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["canny"], "Several models"),
        (["saliency"], "the same task"),
        (["--data", SHAPES], "Several data sets"),
        (["--data", "bsds50"], "Did you mean 'bsds500'"),
        (["--protocol", "suppressed"], "not scored under"),
        (["--mixed"], "does not apply with --data"),
    ],
)
def test_invalid_arguments_are_rejected_before_scoring(tmp_path, arguments, message):
    with pytest.raises(EdgekitError, match=message):
        run_command("compare", "canny", "--data", SHAPES, "--out", tmp_path, *arguments)
    assert not list(tmp_path.rglob("scores.json"))
