"""Discovery of images, labels and masks by path patterns."""

import json
import shlex

import numpy as np
import pytest
import tifffile
from PIL import Image

from edgekit import EdgekitError
from edgekit.datasets.base import SPLITS
from edgekit.datasets.factory import get_validated_sources, list_split_names
from tests.miniatures import make_texture, save_image


def make_label(number):
    return np.eye(48, k=number, dtype=bool)


def write_layout(root, image, *labels):
    for number in range(1, 13):
        fields = {"n": f"{number:02}", "split": "Training" if number < 10 else "test"}
        fields["parity"] = "odd" if number % 2 else "even"
        save_image(root / image.format(**fields), make_texture(number))
        for path in labels:
            save_image(root / path.format(**fields), make_label(number))


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        (
            "{split}/images/{n}_{split}.tif",
            ["{split}/1st/{n}_manual1.gif", "{split}/2nd/{n}_manual2.gif"],
        ),
        ("wrapper/{split}/{n}.png", ["wrapper/{split}annot/{n}.png"]),
        ("MT_{parity}/Imgs/{n}.jpg", ["MT_{parity}/Imgs/{n}.png"]),
        ("data/{n}_sat.png", ["data/{n}_road.png"]),
        ("data/{n}.png", ["data/{n}_mask.png"]),
        ("raw/img{n}.ppm", ["truth/seg{n}.pgm"]),
    ],
)
def test_suggested_patterns_pair_every_file(open_named, tmp_path, image, labels):
    write_layout(tmp_path, image, *labels)
    with pytest.raises(EdgekitError, match="patterns fit") as error:
        open_named("folder", root=tmp_path).sources("train")
    suggestion = str(error.value).partition("files:\n")[2].splitlines()[0]
    options = dict(option.removeprefix("data.").split("=") for option in shlex.split(suggestion))
    dataset = open_named("folder", root=tmp_path, **options)
    sources = [source for split in SPLITS for source in get_validated_sources(dataset, split)]
    assert len(sources) == 12
    for source in sources:
        assert np.array_equal(
            source.read().labels, [make_label(int(source.name[:2]))] * len(labels)
        )
    if "{split}" in image:
        assert [name[:2] for name in list_split_names(dataset)["test"]] == ["10", "11", "12"]


def test_drive_layout_yields_two_annotators_and_ignore_mask(open_named, shared_data):
    root = shared_data / "drive-sample"
    patterns = {
        "images": "<split>/images/<name>_*.tif",
        "labels": "<split>/*_manual/<name>_manual*.gif",
        "mask": "<split>/mask/<name>_*_mask.gif",
    }
    sample = get_validated_sources(open_named("folder", root=root, **patterns), "test")[1].read()
    paths = "mask/02_test_mask", "1st_manual/02_manual1", "2nd_manual/02_manual2"
    field_of_view, *vessels = (
        np.array(Image.open(root / f"test/{p}.gif").convert("L")) > 128 for p in paths
    )
    assert np.array_equal(sample.ignore, ~field_of_view)
    assert np.array_equal(sample.labels, vessels & field_of_view)


def test_isbi_labels_are_inverted(open_named, shared_data, tmp_path):
    (tmp_path / "test").symlink_to(shared_data / "isbi-sample")
    dataset = open_named("folder", root=tmp_path, images="<split>/image", labels="<split>/label")
    assert len(dataset.sources("test")) == 6
    for source in dataset.sources("test"):
        assert np.array_equal(source.read().labels[0], np.array(Image.open(source.labels[0])) == 0)


def test_explicit_label_pattern_skips_unlabeled_images(open_named, tmp_path, caplog):
    write_layout(tmp_path, "images/{split}/{n}.png", "labels/{split}/{n}.png")
    (tmp_path / "labels/test/10.png").unlink()
    assert list_split_names(open_named("folder", root=tmp_path, labels="labels"))["test"] == [
        "11",
        "12",
    ]
    assert "10.png" in caplog.text


def test_missing_mask_or_conflicting_labels_raise(open_named, tmp_path):
    write_layout(tmp_path, "images/{split}/{n}.png", "labels/{split}/{n}_gt.png", "fov/{n}.png")
    (tmp_path / "fov/11.png").unlink()
    with pytest.raises(EdgekitError, match=r"11\.png has no mask"):
        get_validated_sources(open_named("folder", root=tmp_path, mask="fov"), "test")
    save_image(tmp_path / "labels/test/12_mask.png", make_label(0))
    with pytest.raises(EdgekitError, match="both seem to label one image"):
        open_named("folder", root=tmp_path).sources("test")


def test_16_bit_stacks_pair_by_page_and_share_sensor_range(open_named, tmp_path):
    sensor_values = np.stack(
        [np.uint16(make_texture(page)) // (page + 1) * 4 + 100 for page in range(10)]
    )
    tifffile.imwrite(tmp_path / "volume.tif", sensor_values)
    tifffile.imwrite(tmp_path / "truth.tif", np.stack([make_label(page) for page in range(10)]))
    dataset = open_named("folder", root=tmp_path, images="volume.tif", labels="truth.tif")
    assert [len(dataset.sources(split)) for split in SPLITS] == [8, 1, 1]
    low, high = dataset.get_sensor_range()
    for source in dataset.sources("train"):
        page, sample = source.image.index, source.read()
        assert np.array_equal(sample.labels, [make_label(page)])
        assert (
            np.abs(sample.photo[..., 0] - (sensor_values[page] - low) / (high - low) * 255).max()
            < 1
        )


def test_coco_file_names_define_split(open_named, tmp_path):
    for split, numbers in ("train", (1, 2)), ("val", (3,)):
        for number in numbers:
            save_image(tmp_path / f"images/{number}.jpg", make_texture(number))
        entries = [{"id": n, "file_name": f"{n}.jpg", "height": 48, "width": 48} for n in numbers]
        box = {"image_id": numbers[0], "segmentation": [[4, 4, 24, 4, 24, 14, 4, 14]]}
        (tmp_path / f"{split}.json").write_text(
            json.dumps({"images": entries, "annotations": [box]})
        )
    dataset = open_named("folder", "saliency", root=tmp_path, labels="<split>.json")
    assert [source.read().labels.sum() for source in dataset.sources("train")] == [200, 0]
    assert list_split_names(dataset)["val"] == ["3"]


def test_per_object_mask_files_require_instance_encoding(open_named, tmp_path):
    save_image(tmp_path / "test/cell/image.png", make_texture(0))
    for number in range(3):
        mask = np.zeros((48, 48), bool)
        mask[10:20, 5 + 10 * number : 15 + 10 * number] = True
        save_image(tmp_path / f"test/cell/masks/{number}.png", mask)
    options = {
        "root": tmp_path,
        "images": "<split>/<name>/image.png",
        "labels": "<split>/<name>/masks",
    }
    with pytest.raises(EdgekitError, match="kind=instances"):
        open_named("folder", "saliency", **options).sources("test")[0].read()
    dataset = open_named("folder", **options, encoding={"kind": "instances", "regions": "outline"})
    assert dataset.sources("test")[0].read().labels[:, 15].sum(axis=1).tolist() == [4]


@pytest.mark.parametrize("label_pattern", [None, "labels/<name>.shp"])
def test_unsupported_label_suffix_is_named_as_cause(open_named, tmp_path, label_pattern):
    save_image(tmp_path / "images/tile.png", make_texture(0))
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/tile.shp").write_bytes(b"shapes")
    with pytest.raises(EdgekitError, match=r"'\.shp', a label format that is not read.*COCO"):
        open_named("folder", root=tmp_path, labels=label_pattern).sources("train")
