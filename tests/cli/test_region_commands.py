import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from skimage.metrics import adapted_rand_error
from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from edgekit.errors import EdgekitError
from edgekit.models.checkpoint import Checkpoint
from tests.geometry.test_regions import assert_valid_partition, make_voronoi_cells

CELLS, LINES = make_voronoi_cells()


def run_command(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


def render_cells(cells, seed=0):
    colors = (np.indices((3, 3, 3)).reshape(3, -1).T * 120).astype(np.uint8)
    return np.random.default_rng(seed).permutation(colors)[cells]


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = LINES * np.uint8(255)
    arrays = {
        "images": render_cells(CELLS),
        "ids": CELLS.astype(np.uint16) * 1000,
        "lines": lines,
        "membranes": ~lines,
    }
    for name, array in arrays.items():
        (tmp_path / name).mkdir()
        Image.fromarray(array).save(tmp_path / name / "a.png")
    (tmp_path / "bsds").mkdir()
    annotators = np.empty((1, 2), object)
    annotators[0] = [{"Segmentation": CELLS.astype(np.uint16), "Boundaries": LINES}] * 2
    savemat(tmp_path / "bsds/a.mat", {"groundTruth": annotators})


def test_predict_regions_match_python_api():
    expected = edgekit.load().segment_regions("images/a.png")
    assert_valid_partition(expected)
    assert adapted_rand_error(CELLS, expected)[0] < 0.2
    for options in "", "", "--format json --simplify 1", "--format svg":  # Outputs are replaceable.
        run_command(f"predict images --out out --regions {options}")
    assert np.array_equal(Image.open("out/a.png"), expected)
    areas = [region["area"] for region in json.loads(Path("out/a.json").read_text())["regions"]]
    assert areas == np.bincount(expected.ravel())[1:].tolist()
    assert len(ElementTree.parse("out/a.svg").findall(".//{*}path")) == expected.max()
    scores = json.loads(run_command("eval out ids --regions --json"))
    assert scores["rand_error"] == pytest.approx(adapted_rand_error(CELLS, expected)[0])

    run_command("predict images --out maps --raw")
    level = edgekit.load().config.region_level
    map_scores = json.loads(run_command(f"eval maps ids --regions --level {level} --json"))
    assert map_scores == pytest.approx(scores | {"level": level})
    run_command("predict images --out out --regions --overlay --level 1")
    assert np.array_equal(Image.open("out/a.png"), Image.open("images/a.png"))


@pytest.mark.parametrize("detail", [0.4, 2])
def test_regions_match_image_size_at_any_detail(detail):
    cells = make_voronoi_cells(320 if detail < 1 else 96)[0]
    regions = edgekit.load(detail=detail).segment_regions(render_cells(cells))
    assert_valid_partition(regions)
    assert adapted_rand_error(cells, regions)[0] < 0.25


@pytest.mark.parametrize("name", ["default", "large"])
def test_shipped_model_has_region_level(name):
    assert Checkpoint.open(name).config.region_level is not None


def test_pixels_without_data_belong_to_no_region():
    image = render_cells(CELLS).astype(np.float32) / 255
    image[:, :20] = np.nan
    regions = edgekit.load().segment_regions(image)
    assert not regions[:, :20].any()
    assert_valid_partition(regions[:, 20:])


@pytest.mark.parametrize(
    "labels", ["ids", "lines", "membranes", "bsds", "ids --encoding kind=classes"]
)
def test_eval_reads_each_label_form(labels, tmp_path):
    scores = json.loads(run_command(f"eval ids {labels} --regions --json --out scores"))
    assert (scores["rand_error"], scores["covering"], scores["object_f1"]) == (0, 1, 1)
    assert json.loads((tmp_path / "scores/regions.json").read_text()) == scores
    command = f"eval membranes {labels} --regions --level best --invert --json"
    assert json.loads(run_command(command))["object_f1"] == 1


def test_calibrate_stores_best_val_level(tmp_path):
    for split, seed in ("train", 1), ("val", 2), ("test", 3):
        cells, lines = make_voronoi_cells(seed=seed)
        for name, array in ("images", render_cells(cells, seed)), ("labels", lines * np.uint8(255)):
            (tmp_path / "data" / name / split).mkdir(parents=True)
            Image.fromarray(array).save(tmp_path / "data" / name / split / f"{split}.png")
    actual = run_command("calibrate default data.name=folder data.root=data --out my.ckpt --json")
    run_command("predict data/images/val --out maps --raw")
    expected = json.loads(run_command("eval maps data/labels/val --regions --level best --json"))
    assert json.loads(actual) == expected
    calibrated, original = Checkpoint.open("my.ckpt"), Checkpoint.open("default")
    assert calibrated.config == original.with_config(region_level=expected["level"]).config
    assert calibrated.recipe == original.recipe


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict images --out out --level 0.2", "Add --regions"),
        ("predict images --out out --regions --level 2", "from 0 to 1"),
        ("predict images --out out --regions --binary", "do not apply"),
        ("predict images --out out --regions --format csv", "png, tif, svg, json or geojson"),
        ("eval lines ids --regions", "looks like a boundary map"),
        ("eval membranes ids --regions --level 0.3", "dark on white"),
        ("eval ids ids --regions --tolerance 2px", "--tolerance"),
        ("eval ids ids --level best", "Add --regions"),
        ("calibrate default --out images/a.png", "a.png"),
    ],
)
def test_invalid_options_are_rejected(command, message):
    with pytest.raises(EdgekitError, match=message):
        run_command(command)
