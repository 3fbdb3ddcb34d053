import shutil
import socket
import sys

import numpy as np
import pytest
import rasterio

from edgekit.errors import EdgekitError, MissingPackageError
from edgekit.images import load_image, read_image_size, read_raster
from edgekit.io.image_files import SceneWindow
from edgekit.io.scenes.reading import Scene
from tests.geospatial.scenes import write_scene, write_vrt

PIXELS = np.random.default_rng(0).integers(1, 255, (40, 50, 4), np.uint8)
VALID = np.arange(50) > np.arange(40)[:, None]


@pytest.fixture
def server_url():
    """The URL of a local socket. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/scene.tif"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("declaration", ["nodata", "nan", "mask", "alpha"])
def test_window_equals_crop_of_whole_file(tmp_path, declaration):
    colors, path = PIXELS[..., :3], tmp_path / "scene.tif"
    if declaration == "nodata":
        write_scene(path, colors * VALID[..., None], nodata=0)
    elif declaration == "nan":
        write_scene(path, np.where(VALID[..., None], colors / np.float32(255), np.float32("nan")))
    elif declaration == "mask":
        write_scene(path, colors, mask=VALID)
    else:
        write_scene(path, np.dstack([colors, VALID * np.uint8(255)]))
    window = SceneWindow(path, 0, range(5, 30), range(10, 45))
    pixels, valid = load_image(window)
    assert read_image_size(window) == (25, 35)
    np.testing.assert_array_equal(valid, VALID[window.box])
    np.testing.assert_array_equal(pixels[valid], load_image(path).pixels[window.box][valid])


def test_continuous_fourth_band_is_not_read_as_mask(tmp_path):
    with Scene(write_scene(tmp_path / "infrared.tif", PIXELS)) as scene:
        raster = scene.read_window(scene.bounds)
    np.testing.assert_array_equal(raster.pixels, PIXELS)
    assert raster.valid_mask is None


def test_local_vrt_is_read(tmp_path):
    write_scene(tmp_path / "tile.tif", PIXELS[..., 0])
    raster = read_raster(write_vrt(tmp_path / "mosaic.vrt", "tile.tif", (40, 50)))
    np.testing.assert_array_equal(raster.pixels, PIXELS[..., 0])


@pytest.mark.parametrize("template", ["{}", "/vsicurl/{}", " /vsizip//vsicurl/{}", "WMS:{}"])
def test_vrt_with_url_is_rejected(tmp_path, server_url, template):
    write_vrt(tmp_path / "inner.vrt", template.format(server_url))
    for path in tmp_path / "inner.vrt", write_vrt(tmp_path / "outer.vrt", "inner.vrt"):
        with pytest.raises(EdgekitError, match=r"inner\.vrt refers to .* only local files"):
            read_raster(path)


def test_vrt_with_web_service_description_is_rejected(tmp_path, server_url):
    service = (
        f'<GDAL_WMS><Service name="TMS"><ServerUrl>{server_url}</ServerUrl></Service></GDAL_WMS>'
    )
    (tmp_path / "tiles.xml").write_text(service)
    with pytest.raises(EdgekitError, match=r"tiles\.xml is not a GeoTIFF"):
        read_raster(write_vrt(tmp_path / "mosaic.vrt", "tiles.xml"))


@pytest.mark.parametrize("location", ["overview tag", ".ovr", ".msk", "content"])
def test_geotiff_with_url_is_rejected(tmp_path, server_url, location):
    path = write_scene(tmp_path / "scene.tif", PIXELS[..., 0])
    if location == "overview tag":
        with rasterio.open(path, "r+") as file:
            file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=f"/vsicurl/{server_url}")
    else:
        suffix = "" if location == "content" else location
        shutil.move(write_vrt(tmp_path / "remote.vrt", server_url), f"{path}{suffix}")
    with pytest.raises(EdgekitError, match="only local files"):
        Scene(path)


def test_derived_vrt_is_rejected(tmp_path):
    path = write_vrt(tmp_path / "a.vrt", "a.tif", band_attributes='subClass="VRTDerivedRasterBand"')
    with pytest.raises(EdgekitError, match="warped or derived VRT"):
        read_raster(path)


def test_missing_vrt_source_is_named(tmp_path):
    with pytest.raises(EdgekitError, match=r"tile\.tif does not exist"):
        read_raster(write_vrt(tmp_path / "mosaic.vrt", "tile.tif"))


def test_missing_extra_is_named(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("edgekit.io.scenes")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(MissingPackageError, match=r"needs rasterio.*`geo` extra"):
        read_raster(write_vrt(tmp_path / "mosaic.vrt", "tile.tif"))
