"""Files with several images: stacks, animations, TIFF series and pyramids."""

import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from edgekit import EdgekitError
from edgekit.images import list_pages, read_image, read_map, read_raster

PLANES = np.random.default_rng(0).integers(0, 256, (12, 64, 96), np.uint8)


def read_all_pages(path):
    return [read_image(page) for page in list_pages(path)]


def assert_pages_equal(path, expected_planes):
    pages = read_all_pages(path)
    assert len(pages) == len(expected_planes)
    for page, expected in zip(pages, expected_planes, strict=True):
        assert np.array_equal(page[..., 0], expected)


@pytest.mark.parametrize(
    ("name", "scale"), [("a.tif", 1), ("a.tif", 257), ("a.gif", 1), ("a.webp", 1), ("a.png", 1)]
)
def test_every_frame_is_page(tmp_path, name, scale):
    planes = PLANES[:3] if scale == 1 else PLANES[:3] * np.uint16(scale)
    first, *others = map(Image.fromarray, planes)
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    assert_pages_equal(tmp_path / name, PLANES[:3])
    with pytest.raises(EdgekitError, match="holds 3 pages"):
        read_image(tmp_path / name)


@pytest.mark.parametrize(
    "options",
    [{"bigtiff": True}, {"byteorder": ">"}, {"compression": "zlib"}, {"tile": (16, 16)}],
    ids=str,
)
def test_pages_of_stack_are_read_in_any_order(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", PLANES, **options)
    pages = list_pages(tmp_path / "a.tif")
    for index in np.random.default_rng(0).permutation(len(PLANES)):
        assert np.array_equal(read_map(pages[index]), PLANES[index])


@pytest.mark.parametrize("dtype", [">u2", "<i2", ">f4", "<f2"])
def test_uncompressed_page_keeps_values_in_native_byte_order(tmp_path, dtype):
    planes = PLANES[:2].astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", planes, byteorder=dtype[0])
    pixels = read_raster(list_pages(tmp_path / "a.tif")[1]).pixels
    assert pixels.dtype == np.dtype(dtype[1:])
    assert np.array_equal(pixels, planes[1])


def test_sparse_page_is_read_as_zeros(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[:2].astype(np.uint16))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in "StripOffsets", "StripByteCounts":
            tiff.pages[1].tags[tag].overwrite(0)
    pixels = read_raster(list_pages(tmp_path / "a.tif")[1]).pixels
    assert np.array_equal(pixels, np.zeros_like(PLANES[1]))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("L", "tiff_lzw"), ("RGB", "jpeg"), ("P", "raw"), ("P", "tiff_lzw"), ("1", "group4")],
)
def test_page_of_stack_equals_same_image_in_own_file(tmp_path, mode, compression):
    first, *others = (Image.fromarray(plane).convert(mode) for plane in PLANES[:3])
    others[-1].save(tmp_path / "last.tif", compression=compression)
    first.save(tmp_path / "a.tif", save_all=True, append_images=others, compression=compression)
    assert np.array_equal(read_all_pages(tmp_path / "a.tif")[-1], read_image(tmp_path / "last.tif"))


def test_page_is_read_without_following_links_of_earlier_pages(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PLANES)
    pages, stat = list_pages(path), path.stat()
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as stream:
        stream.seek(tiff.pages[1].offset)
        stream.write(bytes(6))  # An IFD without tags or a successor.
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # Keep the cached list of pages.
    assert np.array_equal(read_map(pages[-1]), PLANES[-1])


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_frames_are_read_across_blocks_and_after_file_changes(tmp_path, monkeypatch, name):
    monkeypatch.setattr("edgekit.io.animations._BLOCK_PIXELS", 5 * PLANES[0].size)
    for planes in PLANES, PLANES[:0:-1]:
        first, *others = map(Image.fromarray, planes)
        first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
        pages = list_pages(tmp_path / name)
        for index in 7, 0, 10, 7, 4, 5:
            assert np.array_equal(read_image(pages[index])[..., 0], planes[index])


def test_second_frame_of_jpeg_is_page_only_in_mpo_file(tmp_path):
    first, second = map(Image.fromarray, PLANES[:2])
    for name, page_count in ("a.jpg", 1), ("a.mpo", 2):
        first.save(tmp_path / name, "MPO", save_all=True, append_images=[second])
        assert len(read_all_pages(tmp_path / name)) == page_count


@pytest.mark.parametrize("options", [{"subfiletype": 1}, {"metadata": None}])
def test_pyramid_levels_are_not_pages(tmp_path, options):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(PLANES[0], metadata=options.get("metadata", {}))
        for step in (2, 4):
            tiff.write(PLANES[0, ::step, ::step], **options)
    assert_pages_equal(tmp_path / "a.tif", PLANES[:1])


def test_pages_of_unrelated_sizes_keep_order(tmp_path):
    planes = [PLANES[0], PLANES[1, :50], PLANES[2]]
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for plane in planes:
            tiff.write(plane, metadata=None)
    assert_pages_equal(tmp_path / "a.tif", planes)


@pytest.mark.parametrize(("axes", "shape"), [("CYX", (3,)), ("ZCYX", (2, 3)), ("CZYX", (3, 2))])
def test_channels_are_grouped_in_every_ome_series(tmp_path, axes, shape):
    stacks = [PLANES[start:][: np.prod(shape)].reshape(*shape, 64, 96) for start in (0, 6)]
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for stack in stacks:
            tiff.write(stack, photometric="minisblack", metadata={"axes": axes})
    expected = np.moveaxis(stacks, axes.index("C") + 1, -1).reshape(-1, 64, 96, 3)
    assert np.array_equal(read_all_pages(tmp_path / "a.ome.tif"), expected)


def test_scanimage_stack_has_page_per_frame(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for plane in PLANES:
            tiff.write(plane, description="state.configPath='C:'", metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert tiff.is_scanimage
    assert_pages_equal(tmp_path / "a.tif", PLANES)


def test_truncated_stack_raises_instead_of_losing_pages(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PLANES)
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(EdgekitError, match="cut off"):
        read_all_pages(path)


@pytest.mark.parametrize("imagej", [False, True])
def test_stack_with_single_ifd_raises_instead_of_losing_pages(tmp_path, imagej):
    metadata = {"axes": "ZYX"}
    tifffile.imwrite(tmp_path / "a.tif", PLANES, truncate=True, imagej=imagej, metadata=metadata)
    with pytest.raises(EdgekitError, match="first page only"):
        read_all_pages(tmp_path / "a.tif")


@pytest.mark.parametrize("page_count", [1, 5])
def test_bool_array_from_tifffile_keeps_stored_values(tmp_path, page_count):
    masks = PLANES[:page_count] > 200
    tifffile.imwrite(tmp_path / "a.tif", masks.squeeze())
    assert np.array_equal([read_map(page) for page in list_pages(tmp_path / "a.tif")], masks * 255)


def test_min_is_white_from_other_software_is_read_as_displayed(tmp_path):
    mask = PLANES[0] > 200
    tifffile.imwrite(tmp_path / "a.tif", mask, software="scanner", metadata=None)
    assert np.array_equal(read_map(tmp_path / "a.tif"), ~mask * 255)
