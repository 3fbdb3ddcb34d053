"""Band selection, alpha, and the validity mask."""

import numpy as np
import pytest
import tifffile

from edgekit import EdgekitError
from edgekit.images import (
    BandSelectionError,
    compute_sensor_range,
    load_image,
    make_thumbnail,
    read_image,
    read_raster,
    read_thumbnail,
)

GDAL_NODATA_TAG = 42113
BANDS = np.random.default_rng(0).integers(0, 256, (24, 32, 8), np.uint8)
BANDS[-1, -2:] = [[0], [255]]  # The valid part of every band spans the full range.
COLOR = BANDS[..., :3]
VALID = np.broadcast_to(np.arange(32) >= 8, (24, 32))


def write_tiff(path, pixels, nodata=None, **options):
    tags = [] if nodata is None else [(GDAL_NODATA_TAG, "s", 0, str(nodata), True)]
    options = options or {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(path, pixels, extratags=tags, **options)
    return path


@pytest.mark.parametrize(
    ("band_count", "options"),
    [
        (2, {}),
        (4, {}),
        (4, {"photometric": "rgb"}),  # tifffile declares the fourth band as alpha.
        (5, {"photometric": "rgb", "planarconfig": "contig"}),
        (8, {}),
    ],
)
def test_additional_bands_require_selection(tmp_path, band_count, options):
    path = write_tiff(tmp_path / "a.tif", BANDS[..., :band_count], **options)
    assert np.array_equal(read_raster(path).pixels, BANDS[..., :band_count])
    message = rf"a\.tif has {band_count} bands.*--bands.*data\.bands"
    with pytest.raises(BandSelectionError, match=message):
        read_image(path)
    with pytest.raises(BandSelectionError, match=message):
        compute_sensor_range([path])
    assert np.array_equal(read_image(path, bands=[band_count]), BANDS[..., [band_count - 1] * 3])
    assert np.array_equal(read_image(path, bands=[2, 1, 2]), BANDS[..., [1, 0, 1]])
    assert np.array_equal(read_thumbnail(path, 8), make_thumbnail(BANDS[..., 0], 8))


def test_bands_of_array_require_selection():
    with pytest.raises(BandSelectionError, match="4 bands"):
        read_image(BANDS[..., :4])
    assert np.array_equal(read_image(BANDS, bands=(4, 3, 2)), BANDS[..., [3, 2, 1]])


@pytest.mark.parametrize("bands", [(), (1, 2), (0,), (1, 2, 4), (1.0,)])
def test_invalid_band_selection_raises(bands):
    with pytest.raises(BandSelectionError, match="`bands`"):
        read_image(COLOR, bands=bands)


def test_unselected_bands_do_not_affect_range(tmp_path):
    values = BANDS * np.uint16([4, 4, 4, 200, 1, 1, 1, 1]) + 100
    path = write_tiff(tmp_path / "a.tif", values)
    assert compute_sensor_range([path], bands=(1, 2, 3)) == (100, 1120)
    assert np.array_equal(read_image(path, bands=(1, 2, 3)), COLOR)


def test_two_channel_stack_is_red_and_green(tmp_path):
    planes = BANDS.transpose(2, 0, 1)[:2]
    path = write_tiff(tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "CYX"})
    assert np.array_equal(read_image(path), COLOR * [1, 1, 0])


def test_premultiplied_alpha_is_composited_once(tmp_path):
    alpha = BANDS[..., 3:4]
    premultiplied = np.uint8(np.rint(COLOR * (alpha / 255)))
    pixels = np.dstack([premultiplied, alpha])
    path = write_tiff(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert np.abs(read_image(path) - (premultiplied + (255.0 - alpha))).max() <= 1


def assert_left_border_is_invalid(image):
    assert np.array_equal(image.valid, VALID)
    assert np.array_equal(image.pixels[:, 8:], COLOR[:, 8:])
    assert np.array_equal(image.pixels[:, :8], COLOR[:, 8:9].repeat(8, axis=1))


@pytest.mark.parametrize(
    ("dtype", "scale", "fill_value", "nodata"),
    [
        (np.int16, 1, -9999, -9999),
        (np.uint16, 1, 0, 0),
        (np.uint16, 1, 65535, 65535),
        (np.float32, 1, -9999.9, -9999.9),
        (np.float32, 1e-4, np.finfo(np.float32).min, "-3.40282e+38"),
        (np.float32, 1e-4, np.nan, "nan"),
        (np.float64, 1, np.nan, None),
        (np.float32, 1, np.inf, None),
    ],
)
def test_nodata_is_excluded_from_range_and_filled(tmp_path, dtype, scale, fill_value, nodata):
    values = ((COLOR * 4.0 + 300) * scale).astype(dtype)
    values[~VALID] = fill_value
    path = write_tiff(tmp_path / "a.tif", values, nodata)
    assert_left_border_is_invalid(load_image(path))
    sensor_range = compute_sensor_range([path])
    assert sensor_range == pytest.approx((300 * scale, 1320 * scale))
    assert_left_border_is_invalid(load_image(path, sensor_range, check_contrast=True))


def test_lowest_float32_as_nodata_logs_no_warning(tmp_path, caplog):
    nodata = float(np.finfo(np.float32).min)
    path = write_tiff(
        tmp_path / "a.tif",
        np.float32(np.where(VALID, 0.5, nodata)),
        nodata,
        photometric="minisblack",
    )
    caplog.clear()
    assert np.array_equal(load_image(path).valid, VALID)
    assert not caplog.records


def test_8_bit_nodata_must_match_in_all_bands(tmp_path):
    pixels = COLOR.clip(1) * VALID[..., None]
    pixels[0, -1] = 200, 0, 0
    path = write_tiff(tmp_path / "a.tif", pixels, nodata=0, photometric="rgb")
    assert np.array_equal(load_image(path).valid, VALID)


@pytest.mark.parametrize("storage", ["mask IFD", "sidecar", "alpha"])
def test_mask_band_gives_validity_mask(tmp_path, storage):
    path = tmp_path / "a.tif"
    if storage == "mask IFD":
        with tifffile.TiffWriter(path) as tiff:
            tiff.write(COLOR, metadata=None)
            tiff.write(COLOR[::2, ::2], subfiletype=1, metadata=None)
            tiff.write(VALID, subfiletype=4, photometric="mask", metadata=None)
    elif storage == "sidecar":
        tifffile.imwrite(path, COLOR)
        tifffile.imwrite(tmp_path / "a.tif.msk", VALID * np.uint8(255))
    else:
        geo_key_directory = (34735, "H", 4, (1, 1, 0, 0), True)
        pixels = np.dstack([COLOR, VALID * np.uint8(255)])
        tifffile.imwrite(path, pixels, extratags=[geo_key_directory])
    assert_left_border_is_invalid(load_image(path))


def test_nan_and_masked_arrays_give_validity_mask():
    assert_left_border_is_invalid(load_image(np.where(VALID[..., None], COLOR / 255, np.nan)))
    assert_left_border_is_invalid(load_image(np.ma.array(COLOR, mask=np.dstack([~VALID] * 3))))


def test_file_without_valid_pixels_has_empty_mask_and_no_range(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.full((4, 4, 3), -9999, np.int16), nodata=-9999)
    assert not load_image(path).valid.any()
    assert compute_sensor_range([path]) is None


def test_complex_samples_raise_with_file_name(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.complex64(COLOR[..., 0] * 1j))
    with pytest.raises(EdgekitError, match=r"a\.tif has complex samples"):
        read_image(tmp_path / "a.tif")
