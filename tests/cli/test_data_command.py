import gzip
import shlex

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from scipy import ndimage
from typer.testing import CliRunner

from edgekit import EdgekitError
from edgekit.cli import app
from edgekit.config.recipe import DataConfig
from edgekit.datasets.recipe_data import RecipeData
from edgekit.images import read_image, read_map
from tests.inference.toys import make_checkpoint
from tests.miniatures import make_texture, save_image, write_miniature

GDAL_NODATA_TAG = 42113
LINE_LABEL = np.eye(48, k=9, dtype=bool)


@pytest.fixture
def run_data(tmp_path):
    """Return a function that runs `edgekit data` on the files under `tmp_path`."""
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("detector: {name: pidinet}\ndata: {name: folder, crop: 48}")

    def run(*arguments):
        defaults = [str(recipe), f"data.root={tmp_path}", "--out", str(tmp_path / "out")]
        return CliRunner().invoke(app, ["data", *defaults, *arguments])

    return run


def get_error(result):
    assert isinstance(result.exception, EdgekitError), result.output
    return str(result.exception)


def get_suggested_overrides(result):
    return shlex.split(get_error(result).partition("files:\n")[2].splitlines()[0])


def parse_table(result):
    """Return the cells after the split's name, for each row of a successful run's summary."""
    assert result.exit_code == 0, result.exception
    rows = (line.split() for line in result.stdout.splitlines())
    return {row[0]: row[1:] for row in rows if row and row[0] in ("train", "val", "test")}


def count_images(result):
    return sum(int(cells[0]) for cells in parse_table(result).values())


def read_first_sample(root, **options):
    data = RecipeData(DataConfig(name="folder", root=root, **options), "edge")
    return data.sources("train")[0].read()


def test_valid_data_prints_statistics_and_writes_contact_sheet(run_data, tmp_path):
    write_miniature("folder", tmp_path)
    result = run_data()
    fractions = [(read_map(path) > 0).mean() for path in (tmp_path / "labels/train").iterdir()]
    expected = f"4 40-56 x 40-56 1 {np.mean(fractions):.1%} 0.0% 1.0 px"
    assert " ".join(parse_table(result)["train"]) == expected
    assert "No problems" in result.stdout
    assert read_image(tmp_path / "out/contact-sheet.png").std() > 20


def test_contact_sheet_requires_overwrite_after_edit(run_data, tmp_path):
    write_miniature("folder", tmp_path)
    assert run_data().exit_code == run_data("seed=1").exit_code == 0
    sheet = tmp_path / "out/contact-sheet.png"
    sheet.write_bytes(b"edited")
    assert "--overwrite" in get_error(run_data())
    assert sheet.read_bytes() == b"edited"
    assert run_data("--overwrite").exit_code == 0
    assert sheet.read_bytes().startswith(b"\x89PNG")


def test_thick_and_blank_labels_are_noted(run_data, tmp_path):
    write_miniature("folder", tmp_path)
    thick_path, blank_path = (tmp_path / f"labels/train/{number}.png" for number in (2, 3))
    save_image(thick_path, ndimage.binary_dilation(read_map(thick_path)))
    save_image(blank_path, 0 * read_map(blank_path))
    result = run_data()
    assert result.exit_code == 0
    for note in ("read as: bright on black", "matching (1):\n  2", "Blank labels (1):\n  3"):
        assert note in result.stdout


def test_all_problems_are_reported_after_writing_contact_sheet(run_data, tmp_path):
    write_miniature("folder", tmp_path)
    (tmp_path / "labels/val/5.png").unlink()
    truncated = tmp_path / "images/train/2.jpg"
    truncated.write_bytes(truncated.read_bytes()[:-200])
    save_image(tmp_path / "labels/train/3.png", np.eye(9, dtype=bool))
    for directory, suffix in (("images", "jpg"), ("labels", "png")):
        original = Image.open(tmp_path / f"{directory}/train/1.{suffix}")
        copy = original.transpose(Image.Transpose.TRANSPOSE)
        copy.save(tmp_path / f"{directory}/test/copy.{suffix}", quality=90)
    message = get_error(run_data())
    for cause in ("5.jpg has no label", "2.jpg: it is", "9x9", "test/copy.jpg of test"):
        assert cause in message
    assert (tmp_path / "out/contact-sheet.png").exists()


def test_inverted_masks_raise(run_data, tmp_path):
    write_miniature("folder", tmp_path, "saliency")
    assert run_data("task=saliency").exit_code == 0
    for path in (tmp_path / "labels").rglob("*.png"):
        save_image(path, 255 - read_map(path))
    assert "invert=true" in get_error(run_data("task=saliency"))


def test_unlabeled_images_are_accepted(run_data, tmp_path):
    write_miniature("photos", tmp_path)
    assert count_images(run_data("data.name=photos")) == 4


def test_recipe_with_init_and_home_relative_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_miniature("folder", tmp_path / "data")
    make_checkpoint().save(tmp_path / "model.ckpt")
    arguments = ["default/finetune", "data.root=~/data", "init=~/model.ckpt", "--out", "~/out"]
    result = CliRunner().invoke(app, ["data", *arguments], catch_exceptions=False)
    assert "No problems" in result.stdout
    assert (tmp_path / "out/contact-sheet.png").exists()


@pytest.mark.parametrize("overrides", [[], ["data.sensor_range=[0,255]"]])
def test_all_bands_are_read_unless_selected(run_data, tmp_path, overrides):
    (tmp_path / "images/train").mkdir(parents=True)
    for number in range(3):
        bands = np.dstack([make_texture([number, band]) for band in range(4)])
        path = tmp_path / f"images/train/{number}.tif"
        tifffile.imwrite(path, bands, photometric="rgb", extrasamples=["unspecified"])
        save_image(tmp_path / f"labels/train/{number}.png", LINE_LABEL)
    assert "band 3 (0 to 255), band 4 (0 to 255)" in run_data(*overrides).output
    assert count_images(run_data("data.bands=[4]", *overrides)) == 3
    source = RecipeData(DataConfig(name="folder", root=tmp_path, bands=[4, 2, 1]), "edge").sources(
        "train"
    )[0]
    assert np.array_equal(source.read().photo, tifffile.imread(source.image)[..., [3, 1, 0]])


def test_nodata_is_ignored_and_excluded_from_sensor_range(run_data, tmp_path):
    is_nodata = np.broadcast_to(np.arange(48) < 12, (48, 48))
    (tmp_path / "images/train").mkdir(parents=True)
    for number in range(3):
        values = np.where(is_nodata, -9999, make_texture(number) * np.int16(4) + 1000)
        tags = [(GDAL_NODATA_TAG, "s", 0, "-9999")]
        tifffile.imwrite(tmp_path / f"images/train/{number}.tif", values, extratags=tags)
        save_image(tmp_path / f"labels/train/{number}.png", LINE_LABEL)
    result = run_data()
    assert "25.0%" in parse_table(result)["train"]
    assert "1000 is black and 2020 is white" in result.stdout
    sample = read_first_sample(tmp_path)
    assert np.array_equal(sample.ignore, is_nodata)
    assert np.array_equal(sample.labels, [LINE_LABEL & ~is_nodata])


def test_exif_half_turn_requires_label_orientation(run_data, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    for number in range(4):
        save_image(tmp_path / f"images/train/{number}.jpg", make_texture(number), exif=exif)
        save_image(tmp_path / f"labels/train/{number}.png", LINE_LABEL)
    message = get_error(run_data())
    for phrase in ("4 images", "EXIF", "orientation=stored", "orientation=displayed"):
        assert phrase in message
    for orientation, expected in (("stored", LINE_LABEL[::-1, ::-1]), ("displayed", LINE_LABEL)):
        sample = read_first_sample(tmp_path, encoding={"orientation": orientation})
        assert np.array_equal(sample.labels, [expected])


def test_suggested_patterns_cover_every_town_directory(run_data, tmp_path):
    for seed in range(4):
        town = ("aachen", "bremen")[seed // 2]
        save_image(tmp_path / f"left/{town}/{town}_{seed}_left.png", make_texture(seed))
        save_image(tmp_path / f"fine/{town}/{town}_{seed}_lines.png", LINE_LABEL)
    assert count_images(run_data(*get_suggested_overrides(run_data()))) == 4


@pytest.mark.parametrize(
    "overrides", [[], ["data.images=images", "data.labels=labels/<name>_a.png", "data.mask=masks"]]
)
def test_masks_with_another_prefix_get_working_suggestion(run_data, tmp_path, overrides):
    field_of_view = np.pad(np.ones((36, 48), bool), ((6, 6), (0, 0)))
    for seed in range(4):
        save_image(tmp_path / f"images/scan_{seed:02}.png", make_texture(seed))
        save_image(tmp_path / f"labels/scan_{seed:02}_a.png", np.eye(48, k=seed, dtype=bool))
        save_image(tmp_path / f"masks/mask_{seed:02}.png", field_of_view)
    result = run_data(*overrides)
    assert "'data.mask=masks/mask_<name>.png'" in get_error(result)
    result = run_data(*get_suggested_overrides(result), "data.mask=masks/mask_<name>.png")
    assert count_images(result) == 4
    assert "25.0%" in parse_table(result)["train"]


def test_nifti_volumes_are_refused_by_format(run_data, tmp_path):
    for directory in ("scans", "vessels"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "case.nii.gz").write_bytes(gzip.compress(bytes(352)))
    message = get_error(run_data("data.images=scans", "data.labels=vessels"))
    assert "NIfTI" in message
    assert ".nii.gz" in message
    assert "Cannot find" not in message


def test_list_with_yolo_labels_is_read(run_data, tmp_path):
    for seed in range(3):
        save_image(tmp_path / f"{seed}.png", make_texture(seed))
        (tmp_path / f"{seed}.txt").write_text("0 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75\n")
    (tmp_path / "all.lst").write_text("".join(f"{seed}.png {seed}.txt\n" for seed in range(3)))
    result = run_data("task=saliency", "data.name=pairs", "data.train=all.lst")
    assert float(parse_table(result)["train"][5].rstrip("%")) == pytest.approx(25, abs=2.5)
