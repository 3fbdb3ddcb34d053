"""Any number of bands as a model's channels: fitting the ranges, and loading."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from edgekit import EdgekitError
from edgekit.config.bands import BandConfig, parse_sensor_ranges
from edgekit.images import (
    BandSelectionError,
    Raster,
    SensorRangeError,
    fit_band_config,
    load_channels,
)

RNG = np.random.default_rng(0)
COLOR = RNG.integers(0, 256, (20, 30, 3), np.uint8)
DEPTH = RNG.integers(1000, 5001, (20, 30), np.uint16)
RGBD = BandConfig(counts=(3, 1), ranges=[*[(0, 255)] * 3, (1000, 5000)], color_count=3)
EXPECTED_RGBD = np.dstack([COLOR / 255, (DEPTH - 1000) / 4000])


@pytest.mark.parametrize("dtype", ["u2", ">u2", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_per_band_ranges_preserve_precision(tmp_path, dtype, planarconfig):
    ramp = np.arange(600).reshape(20, 30, 1)
    values = (ramp * np.arange(1, 9) + 1000 * np.arange(1, 9)).astype(dtype)
    stored = values if planarconfig == "contig" else np.moveaxis(values, 2, 0)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stored, photometric="minisblack", planarconfig=planarconfig)
    config = fit_band_config([[path]])
    pixels = load_channels([path], config).pixels
    assert (config.counts, config.numbers, pixels.dtype) == ((8,), None, np.float32)
    # Every band is the same ramp, after a margin of a tenth at each end.
    assert np.allclose(pixels, (ramp / 599 + 0.1) / 1.2, atol=1e-6)


def test_ranges_cover_all_examples_without_nodata_outliers_or_uniform_bands():
    first = np.tile(np.linspace(-50, 50, 100), (100, 1))
    second = first + 100
    first[0, 0], second[:, :40] = 1e9, -9999
    examples = [[Raster(x, nodata=-9999)] for x in (first, second, np.full((9, 9), 1e6))]
    ((low, high),) = fit_band_config(examples).ranges
    assert -71 < low < -50
    assert 150 < high < 171


@pytest.mark.parametrize(
    ("source", "bands", "expected"),
    [(COLOR, None, 3), (DEPTH, [1], 1), (COLOR, [2], 0), (COLOR, [1, 2], 0)],
)
def test_default_color_count(source, bands, expected):
    assert fit_band_config([[source]], bands).color_count == expected


def test_8_bit_bands_stay_uint8():
    config = fit_band_config([[COLOR, COLOR[..., 0]]], bands=[3, 1])
    pixels = load_channels([COLOR, COLOR[..., 1]], config).pixels
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, COLOR[..., [2, 0, 1]])


@pytest.mark.parametrize(
    "sources",
    [
        (COLOR, DEPTH),
        (Image.fromarray(COLOR).convert("RGBA"), Image.fromarray(DEPTH)),
        (COLOR / 255, np.dstack([DEPTH] * 3).astype(np.int32)),
        (np.dstack([COLOR, DEPTH]),),
        (np.dstack([COLOR / 255, DEPTH]),),
        (EXPECTED_RGBD,),
    ],
)
def test_equivalent_sources_give_same_channels(sources):
    assert np.allclose(load_channels(sources, RGBD).pixels, EXPECTED_RGBD, atol=1e-6)


def test_stored_selection_is_applied_once():
    config = BandConfig(counts=(2,), numbers=(3, 1), ranges=[(0, 255)] * 2)
    for source in COLOR, COLOR[..., [2, 0]]:
        assert np.array_equal(load_channels([source], config).pixels, COLOR[..., [2, 0]])
    assert np.array_equal(load_channels([COLOR], config, [2, 3]).pixels, COLOR[..., 1:])


def test_invalid_depth_is_masked_and_filled():
    depth = DEPTH.astype(np.float32)
    depth[:, :4] = np.nan
    pixels, valid = load_channels([COLOR, depth], RGBD)
    assert np.array_equal(valid, np.isfinite(depth))
    assert np.allclose(pixels[:, :4, 3], EXPECTED_RGBD[:, 4:5, 3])


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        ((COLOR,), BandSelectionError, "takes 4.*--extra-bands"),
        ((Image.fromarray(COLOR).convert("RGBA"),), BandSelectionError, "--extra-bands"),
        ((COLOR, COLOR), BandSelectionError, "gives 3 band.*takes 1"),
        ((COLOR, DEPTH, DEPTH), BandSelectionError, "from 2 source"),
        ((COLOR, DEPTH[:10]), EdgekitError, "10x30 but its image is 20x30"),
        ((COLOR, DEPTH * 10), SensorRangeError, "Channel 4.*0,255,1000,5000"),
        ((COLOR, COLOR[..., 0]), SensorRangeError, "Channel 4.*has 8 bits"),
        ((COLOR, DEPTH / 1000), SensorRangeError, "Channel 4.*unit of the training images"),
    ],
)
def test_incompatible_sources_are_rejected(sources, error, message):
    with pytest.raises(error, match=message):
        load_channels(sources, RGBD, check_contrast=True)


@pytest.mark.parametrize("stored_range", [(0, 65535), (0, 1), (0, 255)])
def test_8_bit_band_fills_nominal_range(stored_range):
    config = RGBD.with_ranges([stored_range])
    pixels = load_channels([COLOR, COLOR[..., 0]], config).pixels
    assert np.allclose(pixels[..., 3], pixels[..., 0])


def test_one_range_replaces_only_those_of_more_than_8_bits():
    assert RGBD.with_ranges([(0, 9)]).ranges == (*RGBD.ranges[:3], (0, 9))
    with pytest.raises(EdgekitError, match="2 ranges, but there are 4 bands"):
        RGBD.with_ranges([(0, 9)] * 2)


@pytest.mark.parametrize("values", [[], [1], [2, 1], [0, 1, 2], [[0, 1], [2]], [0, np.inf], "ab"])
def test_invalid_ranges_are_rejected(values):
    with pytest.raises(EdgekitError, match="minimum < maximum"):
        parse_sensor_ranges(values, "sensor_range")
