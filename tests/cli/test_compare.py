"""`edgekit compare`: reading, grouping and comparing stored results."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_ind
from typer.testing import CliRunner

from edgekit.cli import app
from edgekit.errors import EdgekitError
from edgekit.images import read_image, read_map, write_png
from edgekit.reports.comparison import compare
from edgekit.reports.outputs import write_result
from edgekit.reports.tables import build_score_table
from edgekit.reports.toolbox import render_toolbox_files
from edgekit.scoring.bootstrap import estimate_difference
from edgekit.scoring.evaluation import evaluate
from tests.synthetic_maps import make_cases, make_circle_pair, write_circle_pairs


@pytest.fixture(autouse=True)
def _reduce_resample_count(monkeypatch):
    monkeypatch.setattr("edgekit.scoring.bootstrap.RESAMPLE_COUNT", 500)


def run_command(*arguments):
    invocation = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert invocation.exit_code == 0, invocation.output
    return invocation.stdout


def save_result(directory, seeds=range(4), noise=0.3, reverse=False, **settings):
    pairs = [make_circle_pair(seed, noise, settings.get("task") == "saliency") for seed in seeds]
    result = evaluate(make_cases(pairs)[:: -1 if reverse else 1], **settings)
    result.save_json(directory / "scores.json")
    return result


def save_run(directory, seed, loss="a", noise=0.3):
    """Write the scores and the recipe of a run, and return its ODS."""
    result = save_result(directory, range(20), noise, protocols=["crisp"], thresholds=9)
    (directory / "recipe.yaml").write_text(f"seed: {seed}\nloss: {loss}\nwandb:\n  name: {seed}\n")
    return result.scores("crisp")["ods"]


def test_bootstrap_is_paired_by_image_name(tmp_path):
    settings = {"seeds": range(20), "protocols": ["crisp"], "thresholds": 9}
    save_result(tmp_path / "base", **settings)
    save_result(tmp_path / "same", reverse=True, **settings)
    save_result(tmp_path / "worse", noise=1, **settings)
    differences = compare(sorted(tmp_path.iterdir())).differences["crisp"]
    assert differences["same"]["ods"] == (0, 0, 0)
    value, low, high = differences["worse"]["ods"]
    assert low < value < high < 0


def test_interval_of_mean_agrees_with_standard_error(tmp_path):
    first = save_result(tmp_path / "a", range(60), task="saliency")
    second = save_result(tmp_path / "b", range(60), noise=0.6, task="saliency")
    differences = second.rows["mae"] - first.rows["mae"]
    value, low, high = compare([tmp_path / "a", tmp_path / "b"]).differences["standard"]["b"]["mae"]
    assert value == pytest.approx(differences.mean())
    assert high - low == pytest.approx(2 * 1.96 * differences.std() / np.sqrt(60), rel=0.15)


def test_tables_and_plot_escape_method_names(tmp_path):
    directories = [tmp_path / "[red]a|b", tmp_path / r"_$\x$ 5%"]
    for noise, directory in enumerate(directories):
        save_result(directory, noise=noise, thresholds=9)
    assert "[red]a|b" in run_command("compare", *directories, "--out", tmp_path)
    assert r"| \[red\]a\|b | **" in (tmp_path / "comparison.md").read_text()
    assert r"\_\$\textbackslash{}x\$ 5\% &" in (tmp_path / "comparison.tex").read_text()
    assert json.loads((tmp_path / "comparison.json").read_text())["baseline"] == "[red]a|b"
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"protocols": ["standard"]}, "protocols"),
        ({"tolerance": 0.011}, "tolerances"),
        ({"thresholds": 5}, "thresholds"),
        ({"seeds": range(3)}, "image sets"),
        ({"seeds": range(4, 8)}, "labels"),
        ({"seeds": [1, 0, 2, 3]}, r"labels \(checksum\)"),  # The total pixel count is equal.
        ({"task": "skeleton"}, "tasks"),
    ],
)
def test_incomparable_results_raise(tmp_path, overrides, message):
    save_result(tmp_path / "a", protocols=["crisp"])
    save_result(tmp_path / "b", **{"protocols": ["crisp"]} | overrides)
    with pytest.raises(EdgekitError, match=f"different.* {message}"):
        compare([tmp_path / "a", tmp_path / "b"])


def test_masked_and_unmasked_results_are_incomparable(tmp_path):
    pair, ignore = make_circle_pair(0), np.zeros((48, 64), bool)
    ignore[:2] = True  # These rows have no label pixels.
    for name, arrays in ("a", pair), ("b", (*pair, ignore)):
        evaluate(make_cases([arrays])).save_json(tmp_path / name / "scores.json")
    with pytest.raises(EdgekitError, match="different numbers of ignored pixels"):
        compare([tmp_path / "a", tmp_path / "b"])


def test_toolbox_files_round_trip(tmp_path):
    directories = [tmp_path / "edgekit", tmp_path / "matlab"]
    directories[1].mkdir()
    for name, text in render_toolbox_files(save_result(directories[0], tolerance=0.03)).items():
        (directories[1] / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    expected, actual = compare(directories).as_json()["standard"].values()
    for key in ("ods", "ois", "ap"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-5)
    # Among thresholds with equal recall, the toolbox file keeps only the one of lowest precision.
    assert -1e-5 < expected["r50"] - actual["r50"] < 0.005
    with pytest.raises(EdgekitError, match="no protocol 'crips'"):
        compare(directories[1:], "crips")
    (directories[1] / "eval_bdry_thr.txt").write_text("0.1 0.2 0.3 0.4\n0,1 0,2\n")
    with pytest.raises(EdgekitError, match="line 2"):
        compare(directories)


def test_published_files_without_threshold_column(shared_data):
    scores = compare([shared_data / "pidinet/matlab-scores"]).as_json()["standard"]["matlab-scores"]
    assert (scores["ods"], scores["ois"], scores["ap"]) == (0.806598, 0.822788, 0.834477)


def test_stale_corrupt_and_newer_files_raise(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    save_result(first)
    result = save_result(second, noise=1)
    shutil.copy(first / "scores.npz", second)
    with pytest.raises(EdgekitError, match="does not hold the counts"):
        compare([second])
    (second / "scores.npz").unlink()
    assert compare([first, second]).as_json()["crisp"]["b"]["ods"] == result.scores("crisp")["ods"]
    for text, message in (('{"format": 99}', "format 99"), ("[1]", "corrupt"), ("{", "corrupt")):
        (second / "scores.json").write_text(text)
        with pytest.raises(EdgekitError, match=message):
            compare([second])


@pytest.mark.parametrize(
    ("file_name", "argument", "message"),
    [
        ("model.ckpt", "model.ckpt", r"model\.ckpt is a model.*edgekit test"),
        ("run/last.ckpt", "run", "has not finished"),
        ("image.png", "image.png", "is not a scores file"),
    ],
)
def test_path_without_scores_reports_actual_cause(tmp_path, file_name, argument, message):
    save_result(tmp_path / "a")
    (tmp_path / "run").mkdir()
    (tmp_path / file_name).write_bytes(b"\xff" * 2**21)
    with pytest.raises(EdgekitError, match=message):
        run_command("compare", tmp_path / "a", tmp_path / argument)


@pytest.mark.parametrize("version", [1, 2])
def test_older_formats_compare_with_current_format(shared_data, tmp_path, version):
    directory = shared_data.parent / f"format-{version}/finished"
    stored_scores = json.loads((directory / "scores.json").read_text())
    assert stored_scores["format"] == version
    (result,) = compare([directory]).methods["finished"].results
    assert result.scores("crisp")["ods"] == pytest.approx(stored_scores["crisp"]["ods"])
    assert (result.as_json()["ignored_pixels"], result.is_clean) == (0, True)

    rows = result.rows.copy()
    rows["label_checksum"] = 1
    replace(result, rows=rows).save_json(tmp_path / "current/scores.json")
    differences = compare([directory, tmp_path / "current"]).differences
    assert differences["crisp"]["current"]["ods"] == (0, 0, 0)


@pytest.mark.parametrize("has_counts", [True, False])
def test_training_images_appear_in_every_output(tmp_path, has_counts):
    result = evaluate(make_cases([make_circle_pair(seed) for seed in range(4)]), thresholds=9)
    filtered = replace(result, excluded_training_images=("x", "y"))
    leaked = replace(result, included_training_images=("1",))
    assert "Excluded 2 training images" in build_score_table(filtered).caption
    assert "NOT CLEAN: includes 1 training image" in build_score_table(leaked).caption
    assert filtered.as_json() == result.as_json() | {"excluded_training_images": ["x", "y"]}
    leak_keys = {"clean": False, "included_training_images": ["1"]}
    assert leaked.as_json() == result.as_json() | leak_keys

    filtered.save_json(tmp_path / "filtered/scores.json")
    write_result(tmp_path / "leaked", leaked, (), "leaked")
    assert "NOT CLEAN" in (tmp_path / "leaked/report.html").read_text(encoding="utf-8")
    if not has_counts:
        (tmp_path / "leaked/scores.npz").unlink()
    comparison = compare([tmp_path / "filtered", tmp_path / "leaked"])
    rows = comparison.as_json()["crisp"]
    assert rows["filtered"]["excluded_training_images"] == ["x", "y"]
    assert "clean" not in rows["filtered"]
    assert rows["leaked"].items() >= leak_keys.items()
    table = comparison.build_tables()[0]
    assert table.header[-2:] == ["training images excluded", "training images scored"]
    cells = [[row[0], *row[-2:]] for row in table.rows]
    assert cells == [["filtered", "2", "-"], ["leaked (NOT CLEAN)", "-", "1"]]


def test_image_set_error_names_excluded_training_images(tmp_path):
    save_result(tmp_path / "a")
    result = save_result(tmp_path / "b", range(3))
    replace(result, excluded_training_images=("3",)).save_json(tmp_path / "b/scores.json")
    with pytest.raises(EdgekitError, match=r"b: 3 images \(excluding 1 that the model trained on"):
        compare([tmp_path / "a", tmp_path / "b"])


def test_out_replaces_only_unmodified_edgekit_files(tmp_path):
    save_result(tmp_path / "a", thresholds=9)
    arguments = "compare", tmp_path / "a", "--out", tmp_path
    run_command(*arguments)
    run_command(*arguments, "--name", "renamed")
    assert "renamed" in (tmp_path / "comparison.tex").read_text()
    (tmp_path / "comparison.tex").write_text("user content")
    with pytest.raises(EdgekitError, match=r"comparison\.tex"):
        run_command(*arguments)
    assert (tmp_path / "comparison.tex").read_text() == "user content"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--images", "maps"], "--images requires --show"),
        (["--maps", "maps"], "--maps requires --show"),
        (["--show", "a", "--images", "maps"], "--show requires --out"),
        (["--show", "a", "--out", "out"], "--show requires --images"),
        (["--overwrite"], "--overwrite requires --out"),
        (["--cost"], "no result has one"),
        (["--labels", "labels"], "several annotators"),
        (["--name", "a", "--name", "b"], "got 2 names"),
        (["result/scores.json"], "more than once"),
    ],
)
def test_unusable_option_raises(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_circle_pairs(tmp_path, "0123")
    save_result(tmp_path / "result", thresholds=9)
    with pytest.raises(EdgekitError, match=message):
        run_command("compare", "result", *options)


def test_labels_are_decoded_with_stored_encoding(tmp_path):
    maps, labels = write_circle_pairs(tmp_path, "ab")
    for path in list(labels.iterdir()):
        label = read_map(path) // 255
        path.unlink()
        # The annotators agree on class 1, and disagree on class 2.
        for number, row in (1, 1), (2, 46):
            pixels = label.copy()
            pixels[row] = 2
            write_png(path.with_suffix(f".{number}.png"), pixels)
    run_command("eval", maps, labels, "--encoding", "classes=1", "--out", tmp_path / "result")
    output = run_command("compare", tmp_path / "result", "--labels", labels, "--json")
    assert json.loads(output)["human"]["precision"] == 1


def test_seeds_form_one_row_with_welch_interval(tmp_path):
    noise_levels = {"a": [0.1, 0.6, 1.0], "b": [0.3, 0.8, 1.0]}
    ods = {
        loss: [
            save_run(tmp_path / f"{loss}{seed}", seed, loss, noise)
            for seed, noise in enumerate(levels)
        ]
        for loss, levels in noise_levels.items()
    }
    rows = compare(sorted(tmp_path.iterdir())).as_json()["crisp"]
    assert list(rows) == ["a0", "b0"]
    assert rows["b0"]["ods"] == pytest.approx(np.mean(ods["b"]))
    assert rows["b0"]["std"]["ods"] == pytest.approx(np.std(ods["b"], ddof=1))
    expected = ttest_ind(ods["b"], ods["a"], equal_var=False).confidence_interval()
    actual = rows["b0"]["differences"]["ods"]
    assert [actual["low"], actual["high"]] == pytest.approx(list(expected), rel=0.05)
    assert "ap" not in rows["b0"]["differences"]

    single_method = compare([tmp_path / "a0", tmp_path / "a2"])
    assert not single_method.differences["crisp"]
    assert "±" in single_method.build_tables()[0].to_markdown()


def test_recipes_are_compared_as_yaml_data(tmp_path):
    recipes = {
        "block": "seed: 0\ndata:\n  name: shapes\n  crop: 64\n",
        "flow": "# A comment.\r\n{data: {crop: 64, name: 'shapes'}, seed: 1}",
        "nested": "seed: 2\ndata:\n  name: shapes\n  crop: 64\ndetector:\n  draw: 2\n",
    }
    for name, text in recipes.items():
        save_result(tmp_path / name, thresholds=9)
        (tmp_path / name / "recipe.yaml").write_text(text)
    methods = compare(sorted(tmp_path.iterdir())).methods
    assert {name: len(method.paths) for name, method in methods.items()} == {
        "block": 2,
        "nested": 1,
    }


@pytest.mark.parametrize(
    ("file_name", "key", "values"),
    [
        ("digests.json", "images and labels", ["1f", "1f", "2e"]),
        ("digests.json", "teacher", ["1f", "1f", "2e"]),
        ("split.json", "train", [["a"], ["a"], ["a", "b"]]),
    ],
)
def test_runs_on_different_data_are_not_averaged(tmp_path, file_name, key, values):
    runs = [tmp_path / f"seed-{seed}" for seed in range(3)]
    for seed, (run, value) in enumerate(zip(runs, values, strict=True)):
        save_run(run, seed)
        (run / file_name).write_text(json.dumps({key: value}))
    (tmp_path / "sweep.json").write_text(
        json.dumps({"settings": {"a": [run.name for run in runs]}})
    )
    for paths in runs, [tmp_path]:
        with pytest.raises(EdgekitError, match=rf"seed-0 and .*seed-2 .*different data \({key}"):
            compare(paths)
    methods = compare(runs, names=["old", "old", "new"]).methods
    assert {name: len(method.paths) for name, method in methods.items()} == {"old": 2, "new": 1}


def test_name_prefixes_sweep_rows_and_cannot_join_different_recipes(tmp_path):
    for loss in "ab":
        save_run(tmp_path / loss, 0, loss)
    (tmp_path / "sweep.json").write_text(json.dumps({"settings": {"x": ["a"], "y": ["b"]}}))
    assert list(compare([tmp_path], names=["sweep"]).methods) == ["sweep: x", "sweep: y"]
    with pytest.raises(EdgekitError, match="not another seed"):
        compare([tmp_path / "a", tmp_path / "b"], names=["same", "same"])


def test_false_positive_rate_is_below_five_percent():
    rng = np.random.default_rng(0)
    bootstrap_differences = rng.normal(0, 0.001, 100)
    differences = [
        estimate_difference(*rng.normal(0.8, 0.01, (2, 3)), bootstrap_differences)
        for _ in range(1000)
    ]
    assert np.mean([difference.is_significant for difference in differences]) < 0.05


def test_published_curves_and_annotator_agreement(shared_data):
    curves, labels = shared_data / "published-curves/bsds500", shared_data / "bsds500/groundTruth"
    comparison = json.loads(run_command("compare", curves, "--labels", labels / "test", "--json"))
    assert len(comparison["standard"]) == 24
    assert comparison["standard"]["HED"]["ods"] == 0.787788
    assert comparison["human"]["f"] == pytest.approx(0.803, abs=0.001)


def test_cost_columns_and_example_figure(tmp_path):
    from tests.inference.toys import make_checkpoint, make_image  # This imports torch.

    for directory_name, noise in ("run", 0.3), ("other", 1):
        name = save_result(tmp_path / directory_name, noise=noise, thresholds=9).names[0]
    make_checkpoint().save(tmp_path / "run/best.ckpt")
    write_png(tmp_path / f"images/{name}.png", make_image(64, 64))
    write_png(tmp_path / f"maps/{name}.png", np.full((64, 64), 55, np.uint8))
    options = "--show", name, "--images", tmp_path / "images", "--out", tmp_path / "paper"
    arguments = "compare", tmp_path / "run", tmp_path / "other", *options
    with pytest.raises(EdgekitError, match="--maps for each of other"):
        run_command(*arguments)
    run_command(*arguments, "--maps", tmp_path / "maps", "--cost")
    assert read_image(tmp_path / "paper/examples.png")[100, -100].tolist() == [255 - 55] * 3
    assert "GFLOPs" in (tmp_path / "paper/comparison.md").read_text()


def test_split_draws_form_one_row_if_all_methods_have_them(tmp_path):
    def save_draw(loss, draw):
        directory = tmp_path / f"{loss}{draw}"
        noise = 0.2 if loss == "a" else 0.7
        result = save_result(directory, range(4 * draw, 4 * draw + 4), noise)
        (directory / "recipe.yaml").write_text(f"seed: 0\nloss: {loss}\ndata:\n  draw: {draw}\n")
        (directory / "digests.json").write_text(json.dumps({"images and labels": str(draw)}))
        return result.scores("crisp")["ods"]

    ods = {loss: [save_draw(loss, draw) for draw in (1, 2, 3)] for loss in "ab"}
    directories = sorted(tmp_path.iterdir())
    rows = compare(directories).as_json()["crisp"]
    assert [row["ods"] for row in rows.values()] == pytest.approx([*map(np.mean, ods.values())])
    with pytest.raises(EdgekitError, match="different draws"):
        compare(directories[:-1])


def test_mixed_protocols_share_one_table_and_baseline(tmp_path):
    settings = {"seeds": range(20), "thresholds": 9}
    first = save_result(tmp_path / "a", **settings)
    second = save_result(tmp_path / "b", noise=1, **settings)
    arguments = "compare", tmp_path / "a", tmp_path / "b", "--mixed", "--json"
    output = run_command(*arguments, "--baseline", "b, standard", "--out", tmp_path / "out")
    rows = json.loads(output)["mixed"]
    assert list(rows) == ["a, standard", "a, crisp", "b, standard", "b, crisp"]
    difference = rows["a, crisp"]["differences"]["ods"]
    expected = first.scores("crisp")["ods"] - second.scores("standard")["ods"]
    assert difference["value"] == pytest.approx(expected)
    assert difference["low"] < difference["value"] < difference["high"]
    assert not rows["b, standard"]["differences"]
    with pytest.raises(EdgekitError, match=r"No row .* 'b'"):
        run_command(*arguments, "--baseline", "b")
