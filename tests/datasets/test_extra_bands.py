"""Data sets whose bands are in several files, and the layout that their models store."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgekit import EdgekitError
from edgekit.config.bands import ExtraFileLayout
from edgekit.config.recipe import DataConfig
from edgekit.datasets.recipe_data import RecipeData
from edgekit.images import extra_files
from edgekit.images.extra_files import ExtraFileFinder
from tests.rgbd import make_scene, write_scenes


def open_data(root, **options):
    return RecipeData(DataConfig(**{"name": "folder", "root": root} | options), "edge")


@pytest.mark.parametrize(
    ("image_path", "depth_path", "options"),
    [
        ("images/{s}/{n}", "depth/{s}/{n}", {"extra_bands": "depth"}),
        ("images/{s}/{n}", "depth/{s}/{n}", {"extra_bands": "depth/<split>/<name>.png"}),
        ("images/{s}/{n}", "images/{s}/{n}_d", {"extra_bands": "images/*/<name>_d.png"}),
        ("images/{s}/{n}", "images/{s}/{n}_d", {"extra_bands": "<name>_d.png"}),
        (
            "{s}/rgb/{n}_rgb",
            "{s}/depth/{n}_depth",
            {
                "extra_bands": "depth/<name>_depth.png",
                "images": "<split>/rgb/<name>_rgb.png",
                "labels": "labels/<split>",
            },
        ),
    ],
)
def test_depth_is_paired_in_training_and_prediction(tmp_path, image_path, depth_path, options):
    splits = "train", "val", "test"  # Each has an image named "a".
    for seed, split in enumerate(splits):
        templates = image_path, depth_path, "labels/{s}/{n}"
        for template, array in zip(templates, make_scene(seed, 32), strict=True):
            path = tmp_path / f"{template.format(s=split, n='a')}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path)
    data = open_data(tmp_path, sensor_range=[0, 5000], **options)
    finder = ExtraFileFinder(data.dataset.get_band_config().extra_files)
    for seed, split in enumerate(splits):
        (source,) = data.sources(split)
        image, depth, _ = make_scene(seed, 32)
        assert np.allclose(source.read().photo, np.dstack([image / 255, depth / 5000]))
        assert finder.find_files(source.image) == source.extra_files


@pytest.fixture
def root(tmp_path):
    write_scenes(tmp_path, 32, train=2, val=1, test=1)
    return tmp_path


def test_ranges_are_fitted_on_training_split_only(root):
    expected = open_data(root, extra_bands="depth").dataset.get_band_config()
    for path in root / "depth/val/002.png", root / "depth/test/003.png":
        Image.fromarray(np.array(Image.open(path)) * 3).save(path)
    assert open_data(root, extra_bands="depth").dataset.get_band_config() == expected


def test_missing_depth_is_reported(root):
    (root / "depth/train/001.png").unlink()
    with pytest.raises(EdgekitError, match=r"001\.png has no file of extra bands"):
        _ = open_data(root, extra_bands="depth").training_sets


def test_digest_covers_extra_files(root):
    previous = open_data(root, extra_bands="depth").compute_content_digest()
    path = root / "depth/val/002.png"
    Image.open(path).rotate(180).save(path)
    assert open_data(root, extra_bands="depth").compute_content_digest() != previous


def test_stored_layout_does_not_pair_new_images_with_training_depth(root):
    layout = open_data(root, extra_bands="depth").dataset.get_band_config().extra_files
    (root / "images").rename(root / "new")
    with pytest.raises(EdgekitError, match="--extra-bands"):
        ExtraFileFinder(layout).find_files(root / "new/train/000.png")


def test_unlabeled_images_exclude_extra_band_files(root):
    (root / "depth/train/000.png").rename(root / "images/test/003_d.png")
    data = open_data(root / "images/test", name="photos", extra_bands="<name>_d.png")
    assert [source.read().photo.shape for source in data.sources("train")] == [(32, 32, 4)]


@pytest.mark.parametrize("pattern", ["**/<name>_d.png", "*/**/depth/<name>.png", "*", "../**/x"])
@pytest.mark.parametrize(
    ("image_directory", "expected"),
    [(None, ["images/train", "images"]), ("images", ["images/train", "images", "."])],
)
def test_recursive_pattern_stays_in_data_directory(
    root, monkeypatch, pattern, image_directory, expected
):
    bases = []
    monkeypatch.setattr(extra_files, "find_matches", lambda base, *_: bases.append(base) or [])
    finder = ExtraFileFinder(ExtraFileLayout(patterns=[pattern], image_directory=image_directory))
    for path in root / "images/train/000.png", Path(root.anchor, "images/000.png"):
        with pytest.raises(EdgekitError, match="no file of extra bands"):
            finder.find_files(path)
    assert set(bases) == {*(root / name for name in expected), Path(root.anchor, "images")}
