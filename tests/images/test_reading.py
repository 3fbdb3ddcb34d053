"""Decoding and scaling of images in each supported format, mode and bit depth."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from edgekit import EdgekitError
from edgekit.images import (
    SensorRangeError,
    compute_sensor_range,
    list_pages,
    load_image,
    read_image,
    read_image_size,
    read_map,
)

ORIENTATION_TAG = 0x0112
COLOR = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GRAY = COLOR[..., 0]
# Each channel spans 0 to 255, so scaling SENSOR_VALUES by their own range restores RAMP.
RAMP = np.uint8(np.dstack([np.resize(np.arange(256), (12, 30))[::step] for step in (1, -1, 1)]))
SENSOR_VALUES = RAMP.astype(np.uint16) * 8 + 300


def save_image(image, path, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def make_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **{"photometric": "rgb", **options})


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "RGB"),
        ("Café n°1.v2.PNG", "RGBA"),
        ("a.bmp", "RGB"),
        ("a.webp", "RGB"),
        ("a.tif", "RGBA"),
        ("a.TIFF", "CMYK"),
    ],
)
def test_lossless_color_files_round_trip(tmp_path, name, mode):
    path = save_image(Image.fromarray(COLOR).convert(mode), tmp_path / name, lossless=True)
    assert np.array_equal(read_image(path), COLOR)
    assert read_image_size(path) == (12, 20)
    assert load_image(path).valid is None


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.png", Image.fromarray(GRAY)),
        ("a.gif", Image.fromarray(GRAY)),
        ("a.pgm", Image.fromarray(GRAY)),
        ("a.png", Image.fromarray(GRAY).convert("LA")),
        ("a.png", Image.fromarray(GRAY).convert("P")),
        ("a.png", Image.fromarray(GRAY * np.uint16(257))),
        ("a.tif", Image.fromarray((GRAY * np.uint16(257)).astype(">u2"))),
        ("a.tif", Image.fromarray(GRAY / np.float32(255))),
    ],
)
def test_grayscale_files_round_trip_at_any_bit_depth(tmp_path, name, image):
    path = save_image(image, tmp_path / name)
    assert np.array_equal(read_image(path), np.dstack([GRAY] * 3))
    assert np.array_equal(read_map(path), GRAY)


@pytest.mark.parametrize("options", [{}, {"icc_profile": b"corrupt profile"}])
def test_cmyk_jpeg_is_not_inverted(tmp_path, options):
    cmyk = Image.fromarray(COLOR).convert("CMYK")
    path = save_image(cmyk, tmp_path / "a.jpg", quality=100, **options)
    assert np.abs(read_image(path).astype(int) - COLOR).max() <= 2


def test_rgb_profile_in_cmyk_file_is_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    cmyk = Image.fromarray(COLOR).convert("CMYK")
    assert np.array_equal(
        read_image(save_image(cmyk, tmp_path / "a.tif", icc_profile=profile)), COLOR
    )


def test_transparent_pixels_become_white(tmp_path):
    alpha = np.where(GRAY > 100, 255, 0).astype(np.uint8)
    path = save_image(np.dstack([COLOR, alpha]), tmp_path / "a.png")
    assert np.array_equal(read_image(path), np.where(alpha[..., None], COLOR, 255))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    path = save_image(COLOR, tmp_path / f"a{suffix}", exif=exif)
    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert read_image_size(path) == ((20, 12) if orientation > 4 else (12, 20))
    assert np.array_equal(read_image(path), expected)
    with Image.open(path) as image:
        assert np.array_equal(read_image(image), expected)


@pytest.mark.parametrize("mode", ["L", "RGBA", "I;16"])
def test_orientation_applies_to_uncompressed_tiff(tmp_path, mode):
    pixels = GRAY * np.uint16(257) if mode == "I;16" else Image.fromarray(GRAY).convert(mode)
    path = save_image(pixels, tmp_path / "a.tif", tiffinfo={ORIENTATION_TAG: 6})
    assert np.array_equal(read_image(path)[..., 0], np.rot90(GRAY, -1))


@pytest.mark.parametrize(
    "array", [COLOR * np.uint16(257), COLOR / 255, np.dstack([COLOR / 255, np.ones_like(GRAY)])]
)
def test_arrays_are_scaled_by_nominal_range(array):
    assert np.array_equal(read_image(array), COLOR)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (COLOR.astype(float), r"Scale them to \[0, 1\]"),
        (np.full((4, 4), np.nan), "no valid pixel"),
        (COLOR.astype(np.int64), "int64"),
        (COLOR.astype(np.complex64), "complex64"),
        (COLOR.transpose(2, 0, 1), r"\(3, 12, 20\)"),
        (COLOR[:0], "at least one pixel"),
        ([[0]], "not a list"),
        ("missing.jpg", "missing.jpg: No such file"),
    ],
)
def test_invalid_source_raises_with_cause(source, message):
    with pytest.raises(EdgekitError, match=message):
        read_image(source)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".webp", ".avif"])
def test_truncated_file_raises_with_name(tmp_path, suffix):
    path = save_image(COLOR, tmp_path / f"truncated{suffix}")
    content = path.read_bytes()
    for length in range(0, len(content) - 30, 17):
        path.write_bytes(content[:length])
        with pytest.raises(EdgekitError, match=path.name):
            read_image(path)


SENSOR_FILE_WRITERS = {
    "float32.tif": make_tiff_writer(np.float32(RAMP / 255)),
    "float-0-255.tif": make_tiff_writer(np.float64(RAMP)),
    "reflectance.tif": make_tiff_writer(np.float32(SENSOR_VALUES / 10000)),
    "kelvin.tif": make_tiff_writer(RAMP / 7 + 273.15, compression="zlib", predictor=True),
    "signed.tif": make_tiff_writer(RAMP.astype(np.int16) * 4 - 1000, byteorder=">"),
    "planar.tif": make_tiff_writer(RAMP.transpose(2, 0, 1), planarconfig="separate"),
    "planar-16.tif": make_tiff_writer(RAMP.transpose(2, 0, 1) * np.uint16(257), planarconfig=2),
    "12-bit-lzw.tif": make_tiff_writer(SENSOR_VALUES, compression="lzw", tile=(16, 16)),
    "12-bit-packed.tif": make_tiff_writer(SENSOR_VALUES, bitspersample=12),
    "big.tif": make_tiff_writer(SENSOR_VALUES, bigtiff=True),
    "rotated.tif": make_tiff_writer(np.rot90(SENSOR_VALUES), extratags=[(274, "H", 1, 6)]),
    "bands.tif": make_tiff_writer(RAMP, photometric="minisblack", planarconfig="contig"),
    "imagej.tif": make_tiff_writer(
        SENSOR_VALUES.transpose(2, 0, 1),
        photometric="minisblack",
        imagej=True,
        metadata={"axes": "CYX"},
    ),
    "12-bit.png": lambda path: cv2.imwrite(str(path), SENSOR_VALUES[..., ::-1]),
    "12-bit.ppm": lambda path: cv2.imwrite(str(path), SENSOR_VALUES[..., ::-1]),
    "8-bit.ppm": lambda path: save_image(RAMP, path),
}


@pytest.mark.parametrize("name", SENSOR_FILE_WRITERS)
def test_sensor_files_are_scaled_by_value_range(tmp_path, name):
    try:
        SENSOR_FILE_WRITERS[name](tmp_path / name)
    except (NotImplementedError, TypeError):
        if "packed" not in name:
            raise
        pytest.skip("older releases of imagecodecs cannot write packed samples")
    assert list_pages(tmp_path / name) == [tmp_path / name]
    assert read_image_size(tmp_path / name) == (12, 30)
    assert np.array_equal(read_image(tmp_path / name), RAMP)


@pytest.mark.parametrize("name", ["a.pgm", "a.png", "a.tif"])
def test_12_bit_grayscale_files_are_scaled_by_value_range(tmp_path, name):
    cv2.imwrite(str(tmp_path / name), SENSOR_VALUES[..., 0])
    assert np.array_equal(read_image(tmp_path / name)[..., 2], RAMP[..., 0])


def test_only_arrays_of_sensor_values_are_stretched():
    dark = RAMP // 8
    assert np.array_equal(read_image(SENSOR_VALUES), RAMP)
    assert np.array_equal(read_image(dark * np.uint16(257)), dark)
    assert np.array_equal(read_image((dark + 0.25) / 255), dark)
    assert np.array_equal(read_image(dark.astype(np.uint16) * 8 + 300, (300, 2340)), dark)


def test_hot_pixel_only_halves_contrast():
    values = np.tile(SENSOR_VALUES[..., 0], (4, 4))
    values[0, 0] = 65535
    assert read_image(values).std() == pytest.approx(RAMP[..., 0].std() / 2, rel=0.05)


def test_sensor_range_covers_all_nonuniform_files(tmp_path):
    for index, values in enumerate((SENSOR_VALUES, SENSOR_VALUES + 1000, SENSOR_VALUES * 0)):
        make_tiff_writer(values)(tmp_path / f"{index}.tif")
    assert compute_sensor_range(tmp_path.iterdir()) == (300, 3340)
    make_tiff_writer(np.float32(RAMP / 255))(tmp_path / "unit.tif")
    files = [save_image(COLOR, tmp_path / "8-bit.png"), tmp_path / "unit.tif"]
    assert compute_sensor_range(files) is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (SENSOR_VALUES * 16, "4800 to 37440, mostly outside the sensor range of 300 to 2340"),
        (SENSOR_VALUES // 10, "mostly outside"),
        (SENSOR_VALUES // 50 + 1000, "under 3% of the sensor range"),
    ],
)
def test_sensor_range_mismatch_raises(values, message):
    with pytest.raises(SensorRangeError, match=f"{message}.*--sensor-range.*data.sensor_range"):
        load_image(values, (300, 2340), check_contrast=True)


def test_narrow_window_and_low_contrast_are_accepted_by_default():
    assert np.array_equal(read_image(SENSOR_VALUES, (2085, 2340)), SENSOR_VALUES.clip(2085) - 2085)
    assert np.ptp(read_image(SENSOR_VALUES // 50 + 1000, (300, 2340))) == 5
