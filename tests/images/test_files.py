"""File discovery, format detection and the pixel limit."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from edgekit import EdgekitError
from edgekit.images import (
    MAX_PIXELS,
    SUFFIXES,
    find_files,
    find_images,
    read_image,
    read_image_size,
)
from edgekit.images.patterns import find_matches
from edgekit.io.pillow import open_image
from tests.miniatures import save_image, write_png_header

GRADIENT = np.dstack([np.add.outer(np.arange(64), np.arange(96)).astype(np.uint8)] * 3)


def test_find_files_follows_links_and_skips_system_files(tmp_path):
    for name in ("a/x.JPG", "a/._x.JPG", "a/Thumbs.db", "a/__MACOSX/x.jpg", "b/y.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/linked").symlink_to(tmp_path / "b")
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    assert find_files(tmp_path / "a") == [tmp_path / "a/linked/y.png", tmp_path / "a/x.JPG"]


@pytest.mark.parametrize(
    ("name", "image_format"),
    [("a.avif", "AVIF"), ("a.HEIC", "JPEG"), ("a", "PNG"), ("a.jpg", "WEBP"), ("a.dat", "TIFF")],
)
def test_content_decides_format(tmp_path, name, image_format):
    path = tmp_path / name
    Image.fromarray(GRADIENT).save(path, image_format)
    assert find_images(tmp_path) == [path]
    assert [match.path for match in find_matches(tmp_path, "*", SUFFIXES)] == [path]
    assert np.abs(read_image(path).astype(int) - GRADIENT).mean() < 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.heic", b"\0\0\0\x18ftypheic", r"HEIF files \(\.heic\) are not supported"),
        ("a.nii.gz", b"\x1f\x8b", r"NIfTI files \(\.nii\.gz\) are not supported"),
        ("a.NEF", b"II*\0", r"camera raw files \(\.nef\) are not supported"),
        ("a.jpg", b"\0\0\0\x18ftypmp42", "it is not a JPEG"),
    ],
)
def test_unsupported_image_is_listed_and_raises(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content + bytes(100))
    assert find_images(tmp_path) == [tmp_path / name]
    with pytest.raises(EdgekitError, match=message):
        read_image(tmp_path / name)


def test_video_error_names_reader_function(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(100))
    with pytest.raises(EdgekitError, match=r"is a video.*read_frames"):
        read_image(tmp_path / "a.mp4")


def test_sidecar_files_and_text_are_not_images(tmp_path):
    save_image(tmp_path / "a.tif", GRADIENT)
    for name in ("a.tif.ovr", "a.cr2"):
        (tmp_path / name).write_bytes((tmp_path / "a.tif").read_bytes())
    (tmp_path / "README").write_text("BMW images, sorted by model and by year")
    assert find_images(tmp_path) == [tmp_path / "a.tif"]


@pytest.mark.parametrize(
    ("directory", "expected_splits"),
    [
        ("train_set", ["train"]),
        ("TestData", ["test"]),
        ("val2017", ["val"]),
        ("train_labels", []),
        ("contest", []),
    ],
)
def test_split_placeholder_matches_whole_split_names(tmp_path, directory, expected_splits):
    save_image(tmp_path / directory / "images/a.png", GRADIENT)
    matches = find_matches(tmp_path, "<split>/images", SUFFIXES)
    assert [match.split for match in matches] == expected_splits


@pytest.mark.parametrize("side_length", [16_000, 100_000])
def test_pixel_limit_is_applied_to_header(tmp_path, side_length):
    with pytest.raises(EdgekitError, match=f"{MAX_PIXELS:,} pixels"):
        read_image(write_png_header(tmp_path / "a.png", side_length, side_length))


def test_200_megapixel_header_is_read_without_warning(tmp_path):
    with warnings.catch_warnings(action="error"):
        size = read_image_size(write_png_header(tmp_path / "a.png", 16_320, 12_240))
    assert size == (12_240, 16_320)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pillow_limit", [100, 4000])  # Pillow would raise, and warn.
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".gif", ".avif", ".bmp"])
def test_concurrent_reads_exceed_and_restore_pillow_limit(
    tmp_path, monkeypatch, pillow_limit, suffix
):
    path = tmp_path / f"a{suffix}"
    save_image(path, GRADIENT)
    expected = read_image(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    with ThreadPoolExecutor(4) as executor:
        assert np.array_equal(list(executor.map(read_image, [path] * 16)), [expected] * 16)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_small_image_does_not_change_pillows_limit_while_open(tmp_path):
    save_image(tmp_path / "a.jpg", GRADIENT)
    expected_limit = Image.MAX_IMAGE_PIXELS
    with (tmp_path / "a.jpg").open("rb") as stream, open_image(stream, "a.jpg"):
        assert expected_limit == Image.MAX_IMAGE_PIXELS


def test_import_loads_no_slow_library_and_keeps_pillows_limit():
    code = (
        "import sys; from PIL import Image; limit = Image.MAX_IMAGE_PIXELS; "
        "from edgekit.labels import *; "
        "slow = {'torch', 'numba', 'scipy', 'cv2', 'pydantic', 'matplotlib', 'tifffile'}; "
        "print(sorted(slow & {*sys.modules}), Image.MAX_IMAGE_PIXELS == limit)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] True"
