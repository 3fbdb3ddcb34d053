"""Graphs from models, in Python and on the command line."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import edgekit
from edgekit import EdgekitError
from edgekit.cli import app
from edgekit.config.model import ModelConfig
from edgekit.geometry.graph_options import GraphOptions
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.prediction import Prediction, PreprocessedImage
from tests.scenes import (
    compute_rms_distance,
    make_disc_distance,
    make_half_plane_distance,
    render_scene,
)

DISC = make_disc_distance(70.3, 58.8, 33.4)
ROWS, COLUMNS = np.mgrid[:120, :140]


def make_postprocessor(**fields):
    return PostProcessor(ModelConfig(detector={"name": "pidinet"}, **fields))


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Run the command with the default model, in a directory that holds disc.png."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(render_scene(DISC, ROWS.shape)).save("disc.png")

    def run_predict(*arguments):
        arguments = ["predict", "--out", "out", "--device", "cpu", *arguments]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    return run_predict


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("detail", ["native", 0.2])
def test_line_model_measures_circumference_without_widths(detail):
    model = edgekit.load(device="cpu", detail=detail)
    graph = model.extract_graph(render_scene(DISC, ROWS.shape), pixel_size=0.2)
    (branch,) = graph.branches
    assert branch.length == pytest.approx(0.2 * 2 * np.pi * 33.4, rel=0.01)
    assert compute_rms_distance(DISC, branch.points) < 0.2
    assert (branch.mean_width, branch.max_width, branch.widths) == (None, None, None)
    assert [node.kind for node in graph.nodes] == ["loop"]


@pytest.mark.parametrize("scale", [1, 2])
def test_filled_prediction_gives_widths_at_image_resolution(scale):
    probabilities = (4.2 + 0.5 - abs(DISC(COLUMNS, ROWS))).clip(0, 1).astype(np.float32)
    resized = np.zeros((*ROWS.shape, 3), np.uint8)
    source = PreprocessedImage(resized.repeat(scale, 0).repeat(scale, 1), resized, False)
    prediction = Prediction(source, probabilities, probabilities)
    postprocessor = make_postprocessor(task="mask")
    (branch,) = postprocessor.extract_graph(prediction, GraphOptions(1 / scale)).branches
    assert branch.length == pytest.approx(2 * np.pi * 33.4, rel=0.01)
    assert branch.mean_width == pytest.approx(8.4, abs=0.1)


def test_line_graph_closes_gaps_prunes_and_skips_invalid_pixels():
    lines = ((ROWS == 60) & (abs(COLUMNS - 50) > 5)) | ((COLUMNS == 90) & (abs(ROWS - 66) <= 6))
    image = np.zeros((*ROWS.shape, 3), np.uint8)
    source = PreprocessedImage(image, image, False, valid=COLUMNS < 120)
    prediction = Prediction(source, *[lines.astype(np.float32)] * 2)
    postprocessor = make_postprocessor(head={})
    assert len(postprocessor.extract_graph(prediction, GraphOptions()).branches) == 4
    graph = postprocessor.extract_graph(prediction, GraphOptions(max_gap=12, min_branch_length=20))
    assert [branch.length for branch in graph.branches] == pytest.approx([119], abs=1.5)
    assert sorted(node.kind for node in graph.nodes) == ["border", "endpoint"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"task": "skeleton"}, False),
        ({"line_profile": "ridge"}, False),
        ({"line_profile": "ridge", "predict": {"line_profile": "step"}}, True),
        ({"line_profile": "step", "predict": {"line_profile": "ridge"}}, False),
    ],
)
def test_profile_precedence_is_recipe_measurement_task(fields, expected):
    assert make_postprocessor(**fields).config.snaps_to_edges == expected


def test_ridge_model_does_not_pull_line_to_wall():
    center = make_half_plane_distance(70, 60, 0.3)
    image = render_scene(lambda x, y: 6.5 - abs(center(x, y)), ROWS.shape)
    edges = np.exp(-((center(COLUMNS, ROWS) - 3) ** 2)).astype(np.float32)
    offsets = {}
    for profile in "step", "ridge":
        model = edgekit.load(device="cpu", overrides=[f"predict.line_profile={profile}"])
        prediction = Prediction(model.preprocess(image), edges, edges)
        (line,) = model.create_postprocessor(raw=True).trace_polylines(prediction)
        offsets[profile] = np.median(center(*line.points.T))
    assert offsets == pytest.approx({"step": 6.5, "ridge": 3}, abs=0.3)


def test_csv_has_one_row_per_branch_and_escapes_image_name(predict):
    name = '=SUM(1,"2").png'
    Path("disc.png").rename(name)
    predict(name, "--format", "csv", "--pixel-size", "0.2mm")
    (row,) = read_rows('out/=SUM(1,"2").csv')
    assert (row["image"], row["unit"], row["mean_width"]) == (f"'{name}", "mm", "")
    assert float(row["length"]) == pytest.approx(0.2 * 2 * np.pi * 33.4, rel=0.01)


def test_table_without_branches_is_replaced(predict):
    predict("disc.png", "--format", "csv", "--min-branch-length", "1", "--threshold", "1")
    assert read_rows("out/disc.csv") == []
    predict("disc.png", "--format", "csv")
    assert len(read_rows("out/disc.csv")) == 1


@pytest.mark.parametrize("file_format", ["csv", "json"])
def test_graph_file_is_replaced_only_if_unmodified(predict, file_format):
    arguments, path = (
        ("disc.png", "--graph", "--format", file_format),
        Path(f"out/disc.{file_format}"),
    )
    predict(*arguments)
    predict(*arguments, "--pixel-size", "2mm")
    edited = path.read_bytes().replace(b"mm", b"cm")
    path.write_bytes(edited)
    with pytest.raises(EdgekitError, match="--overwrite"):
        predict(*arguments)
    assert path.read_bytes() == edited
    predict(*arguments, "--overwrite")


def test_graph_is_written_as_json_and_as_overlay(predict):
    predict("disc.png", "--graph", "--format", "json")
    predict("disc.png", "--graph")
    (branch,) = json.loads(Path("out/disc.json").read_text())["branches"]
    assert compute_rms_distance(DISC, branch["points"]) < 0.2
    is_colored = np.ptp(np.array(Image.open("out/disc.png")), axis=2) > 0
    assert is_colored.sum() > 150
    assert abs(DISC(COLUMNS, ROWS))[is_colored].max() < 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--pixel-size 1mm", "are for graphs"),
        ("--format csv --pixel-size mm", "`pixel_size` must"),
        ("--format csv --max-side 64", "changes the size of a pixel"),
        ("--format csv --simplify 1", "do not apply to a graph"),
        ("--format svg --graph", "csv, json, geojson or png"),
    ],
)
def test_invalid_graph_option_is_rejected_before_writing(predict, arguments, message):
    with pytest.raises(EdgekitError, match=message):
        predict("disc.png", *arguments.split())
    assert not list(Path().glob("out/*"))
