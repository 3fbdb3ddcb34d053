"""Reading of prediction maps."""

import numpy as np
import pytest
import tifffile
from matplotlib import colormaps
from PIL import Image

from edgekit import EdgekitError
from edgekit.images import load_map, read_map
from tests.miniatures import save_image

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize("name", ["viridis", "jet", "turbo", "magma", "inferno", "hot"])
def test_matplotlib_colormap_is_converted_back(tmp_path, name):
    save_image(tmp_path / "a.png", colormaps[name](RAMP, bytes=True))
    # Adjacent entries of a colormap can be equal in 8 bits.
    assert np.abs(read_map(tmp_path / "a.png").astype(int) - RAMP).max() <= 3


@pytest.mark.parametrize(("name", "file_name"), [("nipy_spectral", "a.png"), ("jet", "a.jpg")])
def test_unknown_or_lossy_colormap_raises(tmp_path, name, file_name):
    save_image(tmp_path / file_name, colormaps[name](RAMP, bytes=True)[..., :3])
    with pytest.raises(EdgekitError, match=f"{file_name} is in color, probably from a color map"):
        read_map(tmp_path / file_name)


def test_single_hue_is_read_as_luminance(tmp_path):
    green = RAMP[..., None] * np.uint8([0, 1, 0])
    save_image(tmp_path / "a.png", green)
    assert np.array_equal(read_map(tmp_path / "a.png"), Image.fromarray(green).convert("L"))


def test_nan_is_zero_and_invalid(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.where(RAMP < 200, RAMP / 255, np.nan))
    pixels, valid = load_map(tmp_path / "a.tif")
    assert np.array_equal(valid, RAMP < 200)
    assert np.array_equal(pixels, RAMP * valid)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [(np.float32(RAMP), "has float values"), (np.dstack([RAMP] * 5), "has 5 bands")],
)
def test_invalid_map_raises_with_file_name(tmp_path, pixels, message):
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    with pytest.raises(EdgekitError, match=rf"a\.tif {message}"):
        read_map(tmp_path / "a.tif")
