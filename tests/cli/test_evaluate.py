"""`edgekit eval`, from files to printed scores and output files."""

import csv
import itertools
import json
import os
import shutil

import matplotlib
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from scipy.io import savemat
from scipy.ndimage import binary_dilation, binary_erosion
from skimage.draw import disk, line
from typer.testing import CliRunner

from edgekit.cli import app
from edgekit.errors import EdgekitError
from tests.commands import run_edgekit
from tests.synthetic_maps import write_circle_pairs

LEFT_HALF = np.broadcast_to(np.arange(64) < 32, (48, 64))
GDAL_NODATA_TAG = 42113


def run_eval(*arguments):
    invocation = CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)
    assert invocation.exit_code == 0, invocation.output
    return invocation.stdout


def get_scores(*arguments):
    return json.loads(run_eval(*arguments, "--json"))


def replace_images(directory, save):
    """Delete each image in `directory`, and call `save(path, pixels)` to replace it."""
    for path in list(directory.iterdir()):
        pixels = np.array(Image.open(path))
        path.unlink()
        save(path, pixels)


def save_image(path, pixels):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path)


def save_inverted(path, pixels):
    ImageOps.invert(Image.fromarray(pixels)).save(path)


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def directories(tmp_path):
    """The prediction directory and the label directory of the images a, b and c."""
    return write_circle_pairs(tmp_path)


def test_json_is_sole_output_and_heavy_packages_are_not_imported(directories):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_edgekit("eval", *directories, "--json", env=environment)
    scores = json.loads(process.stdout)
    assert scores == get_scores(*directories, "--workers", 1)
    assert scores == get_scores(*directories, "--workers", 3)
    assert (scores["images"], scores["tolerance"]) == (3, 0.0075)
    assert {"ods", "ois", "ap", "r50"} <= scores["standard"].keys() & scores["crisp"].keys()
    imported = {record.split("|")[-1].strip() for record in process.stderr.splitlines()}
    assert "numba" in imported
    assert not imported & {"torch", "matplotlib", "jinja2"}


def test_dataset_and_task_set_default_tolerance(directories):
    preset = *directories, "--dataset", "nyudv2"
    assert "0.011 of the diagonal (0.88 px)" in run_eval(*preset)
    assert get_scores(*preset, "--tolerance", 0.02)["tolerance"] == 0.02
    assert get_scores(*directories, "--task", "skeleton")["tolerance"] == 0.01
    with pytest.raises(EdgekitError, match="has no saliency labels"):
        run_eval(*preset, "--task", "saliency")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task", "saliency", "--tolerance", "2px"], "cannot use tolerance=2px"),
        (["--task", "saliency", "--thresholds", 9], "cannot use thresholds=9"),
        (["--task", "saliency", "--protocol", "crisp"], "no protocol 'crisp'"),
        (["--thresholds", 0], "from 1 to 1000"),
        (["--nodata", "skip"], "'ignore' or 'zero'"),
        (["--overwrite"], "without --out"),
    ],
)
def test_unusable_option_raises(directories, options, message):
    with pytest.raises(EdgekitError, match=message):
        run_eval(*directories, *options)


def test_toolbox_files_agree_with_matlab(shared_data, tmp_path):
    sample = shared_data / "bsds-bench-sample"
    options = "--protocol", "suppressed", "--thresholds", 5, "--out", tmp_path
    run_eval(sample / "png", sample / "groundTruth", *options)
    # Ties trade recall against precision, so those two differ more than the scores do.
    summary_errors = np.array([1e-6, 1e-3, 1e-3, 3e-4, 1e-3, 1e-3, 3e-4, 3e-4])
    for name, max_error in (("bdry", summary_errors), ("bdry_thr", 1e-3), ("bdry_img", 2e-3)):
        actual = np.loadtxt(tmp_path / f"eval_{name}.txt")
        expected = np.loadtxt(sample / "matlab-scores" / f"eval_{name}.txt")
        assert (abs(actual - expected) <= max_error).all()


@pytest.mark.parametrize(
    "save",
    [
        lambda path, pixels: np.save(path.with_suffix(".npy"), pixels[None] / 255),
        lambda path, pixels: savemat(path.with_suffix(".mat"), {"img": pixels / 255}),
        lambda path, pixels: Image.fromarray(pixels * np.uint16(257)).save(path),
        lambda path, pixels: Image.fromarray(pixels).convert("RGB").save(path.with_suffix(".BMP")),
    ],
)
def test_scores_are_independent_of_prediction_format(directories, save):
    expected = get_scores(*directories)
    replace_images(directories[0], save)
    assert get_scores(*directories) == expected


@pytest.mark.parametrize(
    "save",
    [
        lambda path, mask: Image.fromarray(mask * np.uint8(1)).save(path),
        lambda path, mask: Image.fromarray(mask * np.uint8(254)).convert("RGB").save(path),
        lambda path, mask: savemat(path.with_suffix(".mat"), {"groundTruth": {"Boundaries": mask}}),
        lambda path, mask: savemat(path.with_suffix(".mat"), {"groundTruth": mask}),
    ],
)
def test_scores_are_independent_of_label_format(directories, save):
    expected = get_scores(*directories)
    replace_images(directories[1], save)
    assert get_scores(*directories) == expected


@pytest.mark.parametrize("colormap", ["jet", "viridis"])
def test_colormapped_predictions_score_as_grayscale(directories, colormap):
    arguments = *directories, "--tolerance", "2px"
    expected = get_scores(*arguments)
    lookup_table = matplotlib.colormaps[colormap](np.arange(256), bytes=True)[:, :3]
    replace_images(directories[0], lambda path, pixels: save_image(path, lookup_table[pixels]))
    actual = get_scores(*arguments)
    assert expected["standard"]["ods"] > 0.95
    assert actual["standard"]["ods"] == pytest.approx(expected["standard"]["ods"], abs=0.002)
    assert actual["ac"] == pytest.approx(expected["ac"], abs=0.002)


def test_true_outlines_match_labels_with_ignored_border(tmp_path):
    """As in PASCAL VOC, an ignored band of 4 pixels is centered on each object's outline."""
    for index, radius in enumerate((18, 24, 30)):
        region = np.zeros((96, 96), bool)
        region[disk((48, 46 + index), radius)] = True
        border = binary_dilation(region, iterations=2) & ~binary_erosion(region, iterations=2)
        outline = region & ~binary_erosion(region)
        save_image(tmp_path / f"labels/{index}.png", np.uint8(np.where(border, 255, region)))
        save_image(tmp_path / f"maps/{index}.png", outline * np.uint8(255))
    options = "--encoding", "regions=outline", "--encoding", "ignore=255", "--tolerance", "4px"
    assert get_scores(tmp_path / "maps", tmp_path / "labels", *options)["crisp"]["ods"] >= 0.95


def test_lines_match_coco_polygons_without_area(tmp_path):
    """Tracing the contour of a line that is one pixel wide gives a polygon that retraces itself."""
    document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "crack"}]}
    for index in range(3):
        points = [(5, 8 + index), (30, 40), (58, 20 + 4 * index)]
        pixels = np.zeros((48, 64), np.uint8)
        for (start_x, start_y), (end_x, end_y) in itertools.pairwise(points):
            pixels[line(start_y, start_x, end_y, end_x)] = 255
        save_image(tmp_path / f"maps/{index}.png", pixels)
        polygon = np.ravel([*points, points[1]]).tolist()
        document["images"].append(
            {"id": index, "file_name": f"{index}.png", "height": 48, "width": 64}
        )
        document["annotations"].append(
            {"id": index, "image_id": index, "category_id": 1, "segmentation": [polygon]}
        )
    (tmp_path / "labels.json").write_text(json.dumps(document))
    scores = get_scores(tmp_path / "maps", tmp_path / "labels.json", "--tolerance", "2px")
    assert scores["crisp"]["ods"] >= 0.95


def test_vote_map_scores_equal_separate_annotators(directories):
    def save_two_annotators(path, label):
        for number, mask in enumerate([label, label & (np.arange(64) % 2 == 0)], 1):
            Image.fromarray(mask).save(path.with_suffix(f".{number}.png"))

    prediction_directory, label_directory = directories
    vote_directory = shutil.copytree(label_directory, label_directory.with_name("votes"))
    vote_levels = np.tile(np.uint8([255, 128]), 32)
    replace_images(vote_directory, lambda path, label: save_image(path, label * vote_levels))
    replace_images(label_directory, save_two_annotators)
    actual, expected = get_scores(prediction_directory, vote_directory), get_scores(*directories)
    assert actual.pop("encoding") == {"kind": "votes", "invert": False, "annotators": 2}
    assert expected.pop("encoding") == {"kind": "binary", "invert": False}
    assert actual == expected


@pytest.mark.parametrize(
    ("index", "message", "reason"),
    [(0, "Predictions", "missing_prediction"), (1, "Labels", "missing_label")],
)
def test_unpaired_file_requires_subset_and_is_recorded(directories, index, message, reason):
    (directories[index] / "b.png").unlink()
    with pytest.raises(EdgekitError, match=rf"(?s){message} for 1 of 3 .*--subset.*b\.png"):
        run_eval(*directories)
    scores = get_scores(*directories, "--subset")
    assert (scores["images"], scores["skipped_images"]) == (2, {reason: ["b"]})
    assert "Skipped 1 image without a" in run_eval(*directories, "--subset")


def test_error_lists_all_invalid_predictions(directories):
    maps = directories[0]
    Image.open(maps / "a.png").resize((32, 24)).save(maps / "a.png")
    (maps / "b.png").write_bytes(b"")
    Image.open(maps / "c.png").convert("F").save(maps / "c.tif")
    (maps / "c.png").unlink()
    message = r"(?s)3 of 3.*a\.png.*24x32.*48x64.*b\.png.*c\.tif.*255"
    with pytest.raises(EdgekitError, match=message):
        run_eval(*directories)


def test_resize_restores_label_size_but_rejects_transposed_prediction(directories):
    files = directories[0] / "a.png", directories[1] / "a.png"
    original = Image.open(files[0]).copy()
    original.resize((128, 96)).save(files[0])
    assert get_scores(*files, "--resize", "--tolerance", "2px")["standard"]["ods"] > 0.95
    original.transpose(Image.Transpose.ROTATE_90).save(files[0])
    with pytest.raises(EdgekitError, match="rotated or transposed"):
        run_eval(*files, "--resize")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path, pixels: None, "No predictions"),
        (lambda path, pixels: Image.fromarray(pixels // 128).save(path), "levels 0 and 1"),
        (lambda path, pixels: save_image(path, pixels // 128 * (path.stem == "a")), "0 and 1"),
        (lambda path, pixels: np.save(path.with_suffix(".npy"), pixels * np.nan), r"a\.npy.*NaN"),
        (lambda path, pixels: np.save(path.with_suffix(".npy"), [{}]), "Cannot read"),
        (lambda path, pixels: np.save(path.with_name(f"x{path.stem}"), pixels), "paired by"),
    ],
)
def test_invalid_prediction_directory_raises(directories, save, message):
    replace_images(directories[0], save)
    with pytest.raises(EdgekitError, match=message):
        run_eval(*directories)


def test_all_empty_labels_raise(directories):
    replace_images(directories[1], lambda path, label: save_image(path, np.zeros_like(label)))
    with pytest.raises(EdgekitError, match="recall is undefined"):
        run_eval(*directories)


def save_with_nan(path, pixels):
    np.save(path.with_suffix(".npy"), np.where(LEFT_HALF, pixels / 255, np.nan))


def save_with_nodata_tag(path, pixels):
    values = np.where(LEFT_HALF, pixels / 255, -9999).astype(np.float32)
    tags = [(GDAL_NODATA_TAG, "s", 0, "-9999", True)]
    tifffile.imwrite(path.with_suffix(".tif"), values, extratags=tags)


@pytest.mark.parametrize("save", [save_with_nan, save_with_nodata_tag])
def test_invalid_prediction_pixels_are_masked_or_require_nodata(directories, tmp_path, save):
    save_image(tmp_path / "mask.png", LEFT_HALF)
    mask_option = "--mask", tmp_path / "mask.png"
    replace_images(directories[0], lambda path, pixels: save_image(path, pixels * LEFT_HALF))
    zeroed_scores, masked_scores = get_scores(*directories), get_scores(*directories, *mask_option)
    assert zeroed_scores["crisp"]["ods"] < masked_scores["crisp"]["ods"]

    replace_images(directories[0], save)
    with pytest.raises(EdgekitError, match=r"1,536 pixels .* --nodata ignore .* --nodata zero"):
        run_eval(*directories)
    assert get_scores(*directories, "--nodata", "zero") == zeroed_scores
    assert get_scores(*directories, "--nodata", "ignore") == masked_scores
    assert get_scores(*directories, *mask_option) == masked_scores


def test_nan_label_pixels_are_ignored(directories, tmp_path):
    def save_label(path, label):
        tifffile.imwrite(path.with_suffix(".tif"), np.float32(np.where(LEFT_HALF, label, np.nan)))

    save_image(tmp_path / "mask.png", LEFT_HALF)
    expected = get_scores(*directories, "--mask", tmp_path / "mask.png")
    replace_images(directories[1], save_label)
    actual = get_scores(*directories)
    assert (actual["crisp"], actual["ignored_pixels"]) == (expected["crisp"], 3 * 48 * 32)


def test_inverted_predictions_require_explicit_polarity(directories):
    expected = get_scores(*directories)
    with pytest.raises(EdgekitError, match="Omit --invert"):
        run_eval(*directories, "--invert")
    replace_images(directories[0], save_inverted)
    with pytest.raises(EdgekitError, match="dark on white"):
        run_eval(*directories)
    assert get_scores(*directories, "--invert") == expected
    assert get_scores(*directories, "--no-invert")["crisp"]["ods"] < 0.1


def test_single_inverted_prediction_raises(tmp_path):
    directories = write_circle_pairs(tmp_path, "abcdefghijkl")
    save_inverted(directories[0] / "e.png", np.array(Image.open(directories[0] / "e.png")))
    with pytest.raises(EdgekitError, match=r"(?s)1 of 12 .*e\.png is dark on white.*--no-invert"):
        run_eval(*directories)


@pytest.mark.parametrize("level", [0, 1, 128, 255])
def test_constant_predictions_are_scored(directories, level):
    replace_images(directories[0], lambda path, pixels: save_image(path, pixels * 0 + level))
    # If any threshold selects the whole image, recall is 1 and precision is the label density.
    density = np.mean([np.array(Image.open(path)) for path in directories[1].iterdir()])
    expected = 2 * density / (1 + density) if level > 2 else 0
    assert get_scores(*directories)["crisp"]["ods"] == pytest.approx(expected)


@pytest.mark.parametrize("task", ["edge", "saliency"])
def test_output_files_escape_image_names(tmp_path, task):
    names = ["<img src=x onerror=f()>", "=1+1", 'é, "b" {{ 7 }}']
    directories = write_circle_pairs(tmp_path, names, filled=task == "saliency")
    Image.new("L", (64, 48)).save(directories[0] / "=1+1.png")
    Image.new("L", (64, 48)).save(directories[1] / f"{names[0]}.png")
    output_directory = tmp_path / "out"
    scores = get_scores(*directories, "--task", task, "--out", output_directory)
    assert json.loads((output_directory / "scores.json").read_text()) == scores
    rows = read_csv(output_directory / "per_image.csv")
    assert [row["image"] for row in rows] == [names[0], "'=1+1", names[2]]
    html = (output_directory / "report.html").read_text(encoding="utf-8")
    assert "&lt;img src=x" in html
    assert html.count("<img ") == html.count('<img src="data:') > 9
    assert (output_directory / "pr_curve.pdf").read_bytes().startswith(b"%PDF")


def test_csv_tables_agree_with_latest_scores(directories):
    # The first run's plot is inside the prediction directory, and must not count as a prediction.
    output_directory = directories[0] / "scores"
    arguments = *directories, "--protocol", "crisp", "--out", output_directory
    first_ods = get_scores(*arguments)["crisp"]["ods"]
    Image.open(directories[1] / "b.png").convert("L").save(directories[0] / "b.png")
    second_ods = get_scores(*arguments)["crisp"]["ods"]
    assert second_ods > first_ods
    image_rows = read_csv(output_directory / "per_image.csv")
    assert [row["image"] for row in image_rows if float(row["crisp_f"]) == 1] == ["b"]
    curve = read_csv(output_directory / "per_threshold.csv")
    assert [float(row["threshold"]) for row in curve] == pytest.approx(np.arange(1, 100) / 100)
    assert max(float(row["f"]) for row in curve) == pytest.approx(second_ods, abs=0.005)


def test_out_replaces_only_unmodified_edgekit_files(directories, tmp_path):
    output_directory = tmp_path / "out"
    arguments = *directories, "--out", output_directory
    run_eval(*arguments)
    assert (output_directory / "crisp_bdry.txt").exists()
    run_eval(*arguments, "--protocol", "crisp")
    assert not (output_directory / "crisp_bdry.txt").exists()

    edited_path, user_path = output_directory / "per_image.csv", tmp_path / "eval_bdry.txt"
    for path in edited_path, user_path:
        path.write_text("user content")
        with pytest.raises(EdgekitError, match=path.name):
            run_eval(*directories, "--out", path.parent)
        assert path.read_text() == "user content"
    run_eval(*arguments, "--overwrite")
    assert len(read_csv(edited_path)) == 3


def test_tolerance_in_pixels(tmp_path):
    label = np.zeros((40, 300), np.uint8)
    label[20] = 255
    save_image(tmp_path / "label.png", label)
    save_image(tmp_path / "map.png", np.roll(label, 2, axis=0))
    arguments = tmp_path / "map.png", tmp_path / "label.png", "--protocol", "crisp"
    inside, outside = (get_scores(*arguments, "--tolerance", radius) for radius in ("2px", "1.9px"))
    assert (inside["tolerance"], inside["tolerance_pixels"]) == ("2px", [2, 2])
    assert (inside["crisp"]["ods"], outside["crisp"]["ods"]) == (1, 0)
    with pytest.raises(EdgekitError, match="2px"):
        run_eval(*arguments, "--tolerance", 2)


def test_label_pattern_and_mask_directory(directories, tmp_path):
    maps, labels = directories
    for path in list(labels.iterdir()):
        path.rename(labels / f"{path.stem}-by-ann.png")
        save_image(tmp_path / f"fov/{path.stem}_mask.gif", LEFT_HALF)
    with pytest.raises(EdgekitError, match=r"<name>-by-ann\.png"):
        run_eval(*directories)
    arguments = maps, labels / "<name>-by-*.png", "--mask", tmp_path / "fov"
    expected = get_scores(*arguments)
    replace_images(maps, lambda path, pixels: save_image(path, np.where(LEFT_HALF, pixels, 255)))
    assert get_scores(*arguments) == expected
    assert expected["ignored_pixels"] == 3 * 48 * 32
    (tmp_path / "fov/b_mask.gif").unlink()
    with pytest.raises(EdgekitError, match=r"(?s)no mask for.*b"):
        run_eval(*arguments)


def test_all_pages_of_stack_are_scored(tmp_path):
    labels = np.stack([np.eye(32, k=page, dtype=np.uint8) * 255 for page in range(6)])
    predictions = labels * np.uint8([1, 0, 0, 0, 0, 0])[:, None, None]
    arguments = tmp_path / "maps", tmp_path / "labels", "--protocol", "crisp"
    for directory, stack in (arguments[0], predictions[:5]), (arguments[1], labels[:5]):
        directory.mkdir()
        tifffile.imwrite(directory / "stack.tif", stack)
    scores = get_scores(*arguments)
    assert scores["images"] == 5
    assert scores["crisp"]["recall"] == pytest.approx(32 / 150)
    tifffile.imwrite(tmp_path / "maps/stack.tif", predictions)
    with pytest.raises(EdgekitError, match=r"(?s)Labels for 1 of 6.*page 6"):
        run_eval(*arguments)
