"""Writing a tiled GeoTIFF by windows."""

import errno
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.errors import RasterioError
from rasterio.windows import Window

from edgekit.io.scenes.reading import Box, Scene, open_dataset

BLOCK_SIDE = 256
"""Windows should start at multiples of this. A compressed block that is rewritten is duplicated."""


class RasterWindow(NamedTuple):
    """A part of an output raster.

    Attributes:
        box: Its position.
        values: (h, w), or (K, h, w) for K bands.
        valid: bool (h, w), or None if all pixels are valid.
    """

    box: Box
    values: NDArray
    valid: NDArray[np.bool_] | None


def get_georeferencing(scene: Scene) -> dict[str, Any]:
    """Return the arguments of `rasterio.open` that give a new file the position of `scene`."""
    dataset = scene.dataset
    control_points, control_point_crs = dataset.gcps
    if scene.has_transform:
        return {"crs": dataset.crs, "transform": dataset.transform, "rpcs": dataset.rpcs}
    return {"crs": control_point_crs or dataset.crs, "gcps": control_points, "rpcs": dataset.rpcs}


def write_geotiff(
    path: Path,
    size: Sequence[int],
    windows: Iterable[RasterWindow],
    georeferencing: dict[str, Any],
    band_names: Sequence[str] = (),
) -> None:
    """Write a compressed GeoTIFF. It has a mask band if any pixel is invalid.

    Args:
        path: The file to create.
        size: Its (height, width).
        windows: They cover it once, and determine its dtype and its number of bands.
        georeferencing: The result of `get_georeferencing`, or an empty dict.
        band_names: The description of each band.

    Raises:
        OSError: If the file cannot be written completely.
    """
    profile = {"driver": "GTiff", "height": size[0], "width": size[1], "bigtiff": "if_safer"}
    profile |= {"tiled": True, "blockxsize": BLOCK_SIDE, "blockysize": BLOCK_SIDE}
    profile |= {"compress": "deflate", "zlevel": 1, "interleave": "band"}
    # By default, three or four 8-bit bands would be declared as color and alpha.
    profile |= {"photometric": "minisblack", **georeferencing}
    dataset: Any = None
    has_mask = False
    unmasked_windows: list[Window] = []
    try:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), ExitStack() as stack:
            for box, values, valid in windows:
                bands, window = values.reshape(-1, *values.shape[-2:]), Window.from_slices(*box)
                if dataset is None:
                    dataset = open_dataset(
                        path, "w", count=len(bands), dtype=bands.dtype, **profile
                    )
                    stack.enter_context(dataset)
                    for index, name in enumerate(band_names, 1):
                        dataset.set_band_description(index, name)
                dataset.write(bands, window=window)
                if valid is None or valid.all():
                    unmasked_windows.append(window)
                else:
                    dataset.write_mask(valid, window=window)
                    has_mask = True
            for window in unmasked_windows if has_mask else ():
                dataset.write_mask(np.ones((window.height, window.width), bool), window=window)
    except RasterioError as error:
        raise OSError(errno.EIO, str(error.__cause__ or error)) from None
    _check_blocks(path)


def _check_blocks(path: Path) -> None:
    """GDAL writes its last blocks on closing, and then only logs an error such as a full disk."""
    import tifffile

    file_size, is_complete = path.stat().st_size, False
    try:
        with tifffile.TiffFile(path) as tiff:
            is_complete = len(tiff.pages) > 0 and all(
                0 < byte_count <= file_size - offset
                for page in tiff.pages
                for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True)
            )
    except tifffile.TiffFileError:
        pass
    if not is_complete:
        raise OSError(errno.EIO, "The GeoTIFF is incomplete. The disk may be full")
