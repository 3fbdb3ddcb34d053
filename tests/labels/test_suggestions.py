"""The patterns that error messages propose."""

import shlex

import numpy as np
import pytest

from edgekit.labels.suggestions import suggest_layout
from tests.miniatures import make_texture, save_image

LINE = np.eye(48, dtype=bool)


def parse_proposal(root):
    line = suggest_layout(root).partition("files:\n")[2].splitlines()[0]
    return dict(setting.removeprefix("data.").split("=") for setting in shlex.split(line))


def test_directories_of_scenes_merge_into_one_pattern(tmp_path):
    for index, town in enumerate(["ulm", "bad-ems", "bonn"] * 2):
        stem = f"train/{town}/{town}_{index}_{19 if town == 'ulm' else index}"
        save_image(tmp_path / f"camera/{stem}_camera.png", make_texture(index))
        save_image(tmp_path / f"fine/{stem}_fine_classes.png", LINE)
    assert parse_proposal(tmp_path) == {
        "images": "camera/<split>/*/<name>_camera.png",
        "labels": "fine/<split>/*/<name>_fine_classes.png",
    }
    assert "only" not in suggest_layout(tmp_path)


def test_incomplete_pattern_reports_coverage(tmp_path):
    for town in ("ulm", "bonn"):
        for index in range(2):
            save_image(tmp_path / f"camera/{town}/{index}.png", make_texture(index))
            save_image(tmp_path / f"fine/{town}/{index}.png", LINE)
    assert "only 2 of the 4 images" in suggest_layout(tmp_path)


def test_masks_with_another_prefix_are_proposed_as_masks(tmp_path):
    field_of_view = np.pad(np.ones((42, 42), bool), 3)
    for index in range(3):
        save_image(tmp_path / f"images/scan_{index:02}.png", make_texture(index))
        save_image(tmp_path / f"labels/scan_{index:02}_first.png", LINE)
        save_image(tmp_path / f"masks/mask_{index:02}.png", field_of_view)
    assert parse_proposal(tmp_path) == {
        "images": "images/scan_<name>.png",
        "labels": "labels/scan_<name>_first.png",
        "mask": "masks/mask_<name>.png",
    }


@pytest.mark.parametrize("expected_pattern", ["yolo/<name>.txt", "cvat.xml"])
def test_vector_labels_are_proposed(tmp_path, expected_pattern):
    entries = ""
    for index in range(4):
        save_image(tmp_path / f"frames/{index}.png", make_texture(index))
        entries += f'<image name="{index}.png" width="48" height="48"/>'
        if "yolo" in expected_pattern:
            (tmp_path / "yolo").mkdir(exist_ok=True)
            (tmp_path / f"yolo/{index}.txt").write_text("0 .1 .1 .5 .1 .5 .5")
    if "cvat" in expected_pattern:
        (tmp_path / "cvat.xml").write_text(f"<annotations>{entries}</annotations>")
    assert parse_proposal(tmp_path)["labels"] == expected_pattern


def test_unsupported_image_format_is_named(tmp_path):
    (tmp_path / "scan.nii.gz").touch()
    assert "NIfTI files (.nii.gz)" in suggest_layout(tmp_path)
