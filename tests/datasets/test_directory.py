import json
import shutil

import numpy as np
import pytest
from PIL import Image

from edgekit import EdgekitError
from edgekit.datasets.factory import get_validated_sources, list_split_names
from tests.miniatures import MiniatureWriter, make_texture, save_image


def write_pairs(root, numbers):
    for number in numbers:
        save_image(root / f"images/{number}.png", make_texture(number))
        save_image(root / f"labels/{number}.png", np.eye(48, dtype=bool))


def get_split_by_name(dataset):
    return {name: split for split, names in list_split_names(dataset).items() for name in names}


def test_validation_lists_all_invalid_files(open_miniature, tmp_path):
    dataset = open_miniature("folder")
    (tmp_path / "labels/train/1.png").unlink()
    (tmp_path / "images/train/2.jpg").unlink()
    save_image(tmp_path / "labels/train/3.png", np.eye(9, dtype=bool))
    (tmp_path / "images/train/4.jpg").write_text("<html>")
    with pytest.raises(EdgekitError) as error:
        get_validated_sources(dataset, "train")
    for cause in (
        "1.jpg has no label",
        "2.png has no image",
        "3.png is 9x9",
        "4.jpg: it is not a JPEG",
    ):
        assert cause in str(error.value)


def test_image_outside_split_directories_raises(open_miniature, tmp_path):
    dataset = open_miniature("folder")
    shutil.copy(tmp_path / "images/train/1.jpg", tmp_path / "images/stray.jpg")
    with pytest.raises(EdgekitError, match=r"stray\.jpg"):
        dataset.sources("train")


def test_missing_label_directory_raises(open_miniature, tmp_path):
    dataset = open_miniature("folder")
    (tmp_path / "labels").rename(tmp_path / "masks")
    with pytest.raises(EdgekitError, match=r"Cannot find the directory .*labels"):
        dataset.sources("train")


def test_split_first_layout_is_found_in_wrapper_directory(open_named, tmp_path):
    write_pairs(tmp_path / "export/train", range(3))
    write_pairs(tmp_path / "export/valid", [7])
    expected = {"train": ["0", "1", "2"], "val": ["7"], "test": []}
    assert list_split_names(open_named("folder", root=tmp_path)) == expected


def test_missing_val_is_held_out_of_train(open_miniature, tmp_path):
    dataset = open_miniature("folder")
    for directory in ("images", "labels"):
        shutil.rmtree(tmp_path / directory / "val")
    names_by_split = list_split_names(dataset)
    assert names_by_split["val"]
    assert sorted(names_by_split["train"] + names_by_split["val"]) == ["1", "2", "3", "4"]
    assert names_by_split["test"] == ["7", "8"]


def test_saved_split_is_stable_under_additions_and_editable(open_named, tmp_path):
    write_pairs(tmp_path, range(3))
    initial_splits = get_split_by_name(open_named("folder", root=tmp_path))
    assert sorted(initial_splits.values()) == ["test", "train", "val"]
    write_pairs(tmp_path, range(3, 100))
    dataset = open_named("folder", root=tmp_path)
    assert initial_splits.items() <= get_split_by_name(dataset).items()
    saved = json.loads((tmp_path / "split.json").read_text())
    assert saved == list_split_names(dataset)
    assert 70 <= len(saved["train"]) <= 90

    saved["test"].append(moved := saved["train"].pop())
    (tmp_path / "mine.json").write_text(json.dumps(saved))
    assert (
        get_split_by_name(open_named("folder", root=tmp_path, split_file=tmp_path / "mine.json"))[
            moved
        ]
        == "test"
    )


def test_unsaved_split_keeps_training_images_in_train(open_named, tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)
    write_pairs(tmp_path, range(2))
    trained = set()
    for number in range(2, 40):
        write_pairs(tmp_path, [number])
        names_by_split = list_split_names(open_named("folder", root=tmp_path))
        assert all(names_by_split.values())
        assert trained <= set(names_by_split["train"])
        trained = set(names_by_split["train"])


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"train": "0"}',
        '{"train": [["0"]]}',
        '{"tests": []}',
        '{"train": ["0"], "test": ["0"]}',
    ],
)
def test_malformed_split_file_raises(open_named, tmp_path, text):
    write_pairs(tmp_path, range(3))
    (tmp_path / "split.json").write_text(text)
    with pytest.raises(EdgekitError, match=r"split\.json"):
        open_named("folder", root=tmp_path).sources("train")


def test_labels_match_displayed_orientation(open_miniature, tmp_path):
    source = open_miniature("folder").sources("train")[0]
    expected = source.read()
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(source.image, np.rot90(expected.photo), format="PNG", exif=exif)
    assert source.problem() is None
    assert np.array_equal(source.read().photo, expected.photo)
    save_image(source.labels[0], np.rot90(expected.labels[0]))
    assert "data.encoding.orientation=stored" in source.problem()


@pytest.mark.parametrize("task", ["edge", "skeleton"])
def test_from_masks_derives_lines_inside_mask(open_named, tmp_path, task):
    MiniatureWriter(tmp_path, task).write_pair("images/test/a.png", "labels/test/a.png", "saliency")
    mask, lines = (
        open_named("folder", task_name, root=tmp_path, from_masks=True)
        .sources("test")[0]
        .read()
        .labels
        for task_name in ("saliency", task)
    )
    assert 0 < lines.sum() < mask.sum() / 2
    assert (lines <= mask).all()
