"""`edgekit eval` and `edgekit compare` with a map for each class."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from typer.testing import CliRunner

from edgekit.cli import app
from edgekit.datasets.benchmarks.cityscapes import Cityscapes
from edgekit.errors import EdgekitError
from edgekit.labels import extract_class_edges
from edgekit.metrics import BoundaryScore
from tests.miniatures import make_texture, save_image, write_miniature

CLASS_OPTIONS = "--class-names", "2:=road,1:<b>river,7:rail", "--encoding", "regions=outline"


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def get_scores(*arguments):
    return json.loads(run_command("eval", *arguments, "--json"))


def write_class_maps(directory, name, maps):
    for number, class_map in enumerate(maps, 1):
        save_image(directory / f"class_{number:03}/{name}.png", class_map)


@pytest.fixture
def arrays(tmp_path):
    """Write three images' class masks and noisy predictions, and return the maps and labels."""
    rng, all_maps, all_labels = np.random.default_rng(0), [], []
    for seed in range(3):
        class_ids = make_texture(seed, 192)[:48, :56] // 90
        labels = extract_class_edges(class_ids, [2, 1, 7])
        noisy = gaussian_filter(labels + rng.random(labels.shape) ** 9, (0, 0.7, 0.7))
        maps = np.uint8(255 * noisy / noisy.max())
        save_image(tmp_path / f"labels/{seed}.png", class_ids)
        write_class_maps(tmp_path / "maps", seed, maps)
        all_maps.append(maps)
        all_labels.append(labels)
    return np.array(all_maps), np.array(all_labels)


def test_per_class_scores_match_single_class_scores(arrays, tmp_path):
    scores = get_scores(tmp_path / "maps", tmp_path / "labels", *CLASS_OPTIONS)
    maps, labels = arrays
    expected = [
        BoundaryScore()(torch.tensor(maps[:, [index]] / 255), labels[:, index])["ods"].item()
        for index in range(2)
    ]
    road, river, rail = scores["classes"].values()
    assert [road["standard"]["ods"], river["standard"]["ods"]] == pytest.approx(expected)
    assert rail is None
    assert scores["standard"]["ods"] == pytest.approx(np.mean(expected))


def test_report_and_comparison_show_each_class(arrays, tmp_path):
    labels, results = tmp_path / "labels", [tmp_path / "a", tmp_path / "b"]
    options = *CLASS_OPTIONS, "--protocol", "crisp", "--thresholds", 5
    run_command("eval", tmp_path / "maps", labels, *options, "--out", results[0])
    report = (results[0] / "report.html").read_text()
    assert "&lt;b&gt;river" in report
    assert "<b>river" not in report
    rows = list(csv.DictReader((results[0] / "per_image.csv").read_text().splitlines()))
    assert [row["class"] for row in rows[::3]] == ["'=road", "<b>river", "rail"]

    for seed, image_labels in enumerate(arrays[1]):
        write_class_maps(tmp_path / "maps", seed, image_labels)
    run_command("eval", tmp_path / "maps", labels, *options, "--out", results[1])
    row = json.loads(run_command("compare", *results, "--json"))["crisp"]["b"]
    assert row["classes"] == {"=road": 1, "<b>river": 1, "rail": None}
    assert 0 < row["differences"]["ods"]["low"] <= row["differences"]["ods"]["value"]
    assert "ODS of each class" in run_command("compare", results[0])


def test_unknown_classes_and_missing_files_are_rejected(arrays, tmp_path):
    paths = tmp_path / "maps", tmp_path / "labels"
    for options, message in [
        ((), "add --class-names"),
        (("--class-names", "1:a,2:b"), "class_003"),
        ((*CLASS_OPTIONS, "--protocol", "raw"), "--dataset sbd"),
        ((*CLASS_OPTIONS, "--dataset", "sbd"), "defines the classes"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            get_scores(*paths, *options)
    (tmp_path / "maps/class_002/1.png").unlink()
    with pytest.raises(EdgekitError, match=r"missing from .*class_002"):
        get_scores(*paths, *CLASS_OPTIONS)
    scores = get_scores(*paths, *CLASS_OPTIONS, "--subset")
    assert (scores["images"], scores["skipped_images"]) == (2, {"missing_prediction": ["1"]})


def test_faint_maps_are_rejected_only_if_no_map_exceeds_one(arrays, tmp_path):
    arguments = tmp_path / "maps", tmp_path / "labels", *CLASS_OPTIONS, "--protocol", "crisp"
    faint_maps = arrays[1].astype(np.uint8)
    write_class_maps(tmp_path / "maps", 0, faint_maps[0])
    assert get_scores(*arguments)["images"] == 3
    for seed in 1, 2:
        write_class_maps(tmp_path / "maps", seed, faint_maps[seed])
    with pytest.raises(EdgekitError, match="only the gray levels 0 and 1"):
        get_scores(*arguments)


def test_sbd_sample_matches_matlab_benchmark(shared_data):
    sample = shared_data / "sbd-sample"
    options = "--dataset", "sbd", "--protocol", "pre-seal"
    scores = get_scores(sample / "indir", sample / "datadir", *options)["classes"]
    expected = np.loadtxt(sample / "outdir/eval_bdry.txt")[[3, 6, 7]]
    actual = [scores["person"]["pre-seal"][key] for key in ("ods", "ois", "ap")]
    assert actual == pytest.approx(expected, abs=5e-4)


def test_cityscapes_protocols_differ_in_labels_and_absent_classes(tmp_path):
    write_miniature("cityscapes", root := tmp_path / "cityscapes")
    sources = Cityscapes("edge", root).sources("test")
    for source in sources:
        write_class_maps(
            tmp_path / "maps", f"ulm/{source.name}_leftImg8bit", source.read().labels[:, 0]
        )
    shutil.rmtree(root / "leftImg8bit")
    # The second image no longer has a person, but its prediction does.
    for path in root.glob(f"gtFine/val/ulm/{sources[1].name}*"):
        ids = np.array(Image.open(path))
        ids[(ids == 24) | (ids == 24000)] = 7
        save_image(path, ids)

    run_command("eval", tmp_path / "maps", root, "--dataset", "cityscapes", "--out", tmp_path / "r")
    with pytest.raises(EdgekitError, match="scored on Cityscapes"):
        run_command("compare", tmp_path / "r", "--labels", root)

    def get_class_scores(protocol, labels=root):
        options = "--dataset", "cityscapes", "--protocol", protocol
        classes = get_scores(tmp_path / "maps", labels, *options)["classes"]
        return classes["car"][protocol], classes["person"][protocol]

    car, person = get_class_scores("crisp", root / "gtFine/val")
    assert (car["ods"], person["precision"]) == (1, 0.5)
    car, person = get_class_scores("pre-seal")
    assert car["precision"] > 0.95  # The border between two cars is inside the class's mask.
    assert person["precision"] == 1
    car, _ = get_class_scores("raw")
    assert car["precision"] == 1
    assert car["recall"] == pytest.approx(0.25, abs=0.05)


def test_example_figure_uses_class_colors(arrays, tmp_path):
    labels, result, out = arrays[1], tmp_path / "result", tmp_path / "paper"
    for seed in range(3):
        save_image(tmp_path / f"images/{seed}.png", make_texture(seed, 56)[:48])
        write_class_maps(tmp_path / "maps", seed, labels[seed])
    shutil.rmtree(tmp_path / "maps/class_001")
    run_command("eval", tmp_path / "maps", tmp_path / "labels", *CLASS_OPTIONS, "--out", result)
    options = "--show", 1, "--images", tmp_path / "images", "--labels", tmp_path / "labels"
    run_command("compare", result, *options, "--maps", tmp_path / "maps", "--out", out)
    figure = np.array(Image.open(out / "examples.png"))
    expected = np.where(labels[1, 1, ..., None], (255, 32, 32), 255)
    for column in 1, 2:  # The labels and the prediction, each enlarged four times.
        panel = figure[22:, 4 + column * 228 :][:192:4, :224:4]
        np.testing.assert_array_equal(panel, expected)
