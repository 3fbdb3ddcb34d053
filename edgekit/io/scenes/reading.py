"""Reading a raster by windows, with its georeferencing."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, Compression, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from edgekit.errors import EdgekitError
from edgekit.io.image_files import CorruptFileError, SceneWindow, check_size, get_file_path
from edgekit.io.raster import Raster
from edgekit.io.scene_files import create_reference_error, list_scene_files

type Box = tuple[slice, slice]
"""The rows and the columns of a window."""

_GDAL_OPTIONS = {
    # Sidecar files are looked up by the names that `list_scene_files` checks.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    # These disable GDAL's network file systems and its HTTP client, as a second safeguard.
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "disabled://disabled",
    "GDAL_HTTPS_PROXY": "disabled://disabled",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # Otherwise a truncated JPEG is filled with gray.
}
_SAMPLE_PATCH_SIDE = 128
_SAMPLE_PATCHES_PER_AXIS = 16
_MAX_PARTIAL_ALPHA_FRACTION = 0.2
_MAX_GRID_OFFSET = 0.5  # pixels
_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 64 * 2**20, 512 * 2**20
_CACHED_STRIP_ROWS = 3072  # The height of the largest windows.
_warnings_lock = threading.RLock()  # Warning filters are shared by all threads.


class Scene:
    """An open raster file. It is a context manager, and its windows may be read from any thread.

    Args:
        path: A GeoTIFF, VRT, JPEG 2000, PNG or JPEG file.

    Attributes:
        size: (height, width).
        dataset: rasterio's reader, for the metadata.

    Raises:
        EdgekitError: If the file is unreadable, or refers to anything but local files.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        try:
            status = path.stat()
        except OSError as error:
            raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None
        self._version = path.absolute(), status.st_mtime_ns, status.st_size
        with _use_gdal(path):
            self.dataset = open_dataset(path.absolute(), driver=_check_references(*self._version))
        self.size: tuple[int, int] = self.dataset.shape
        if any("complex" in dtype for dtype in self.dataset.dtypes):
            self.dataset.close()
            raise EdgekitError(
                f"{path} has complex samples, which are not supported. Save their amplitude or "
                "phase as a real-valued image."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.dataset.close()

    @property
    def has_transform(self) -> bool:
        """Whether an affine transform relates the pixels to map coordinates."""
        return not self.dataset.transform.is_identity

    @property
    def is_georeferenced(self) -> bool:
        """Whether the scene has a transform, a reference system, control points or RPCs."""
        dataset = self.dataset
        return bool(self.has_transform or dataset.crs or dataset.gcps[0] or dataset.rpcs)

    @property
    def has_mask(self) -> bool:
        """Whether the file declares invalid pixels, by a nodata value, a mask or an alpha band."""
        return self.dataset.mask_flag_enums[0] != [MaskFlags.all_valid]

    @property
    def bounds(self) -> Box:
        """The window that covers the scene."""
        return slice(0, self.size[0]), slice(0, self.size[1])

    def check_same_grid(self, reference: "Scene") -> None:
        """Raise an `EdgekitError` unless each pixel is at the position of that in `reference`."""
        is_same = self.size == reference.size
        if is_same and self.has_transform and reference.has_transform:
            first, second = self.dataset, reference.dataset
            relative = np.reshape((~second.transform @ first.transform)[:6], (2, 3))
            offsets = (relative - np.eye(2, 3)) * (first.width, first.height, 1)
            is_same_crs = not (first.crs and second.crs) or first.crs == second.crs
            is_same = is_same_crs and np.abs(offsets).max() < _MAX_GRID_OFFSET
        if not is_same:
            raise EdgekitError(
                f"{self.path} differs from {reference.path} in its size, transform or reference "
                "system. Resample it onto that grid, as `rio warp --like` does."
            )

    def read_window(self, box: Box) -> Raster:
        """Read all bands of a window, with the nodata value and the mask.

        Raises:
            EdgekitError: If the window is corrupt, or exceeds `MAX_PIXELS`.
        """
        window, dataset = Window.from_slices(*box), self.dataset
        check_size(self.path, window.height * window.width)
        with self._lock, _use_gdal(self.path):
            bands, valid, nodata = self._read_bands(window), None, dataset.nodata
            if self._has_alpha_mask:
                bands, valid = bands[:-1], bands[-1] > 0
            if dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                valid = dataset.read_masks(1, window=window) > 0
            elif len(set(map(str, dataset.nodatavals))) > 1:  # A VRT has a value for each band.
                valid, nodata = dataset.read_masks(window=window).all(axis=0), None
            palette = self._read_palette()
            is_lossy = dataset.driver == "JPEG" or dataset.compression == Compression.jpeg
        pixels = bands[0] if len(bands) == 1 else np.moveaxis(bands, 0, -1)
        return Raster(pixels, palette, "TIFF", is_lossy, nodata=nodata, valid_mask=valid)

    def read_sample(self) -> Raster:
        """Read a mosaic of evenly spaced patches, for statistics. A small scene is read whole."""
        patches = [[self.read_window(box) for box in row] for row in self._list_sample_boxes()]
        if len(patches) == len(patches[0]) == 1:
            return patches[0][0]

        def get_valid_mask(patch: Raster) -> NDArray[np.bool_]:
            mask = patch.valid_mask
            return np.ones(patch.pixels.shape[:2], bool) if mask is None else mask

        return patches[0][0]._replace(
            pixels=np.vstack([np.hstack([patch.pixels for patch in row]) for row in patches]),
            valid_mask=np.block([list(map(get_valid_mask, row)) for row in patches]),
        )

    @cached_property
    def _has_alpha_mask(self) -> bool:
        """GDAL declares any fourth 8-bit band as alpha by default, even an infrared one."""
        dataset = self.dataset
        if dataset.count == 1 or dataset.colorinterp[-1] != ColorInterp.alpha:
            return False
        if self._version not in _alpha_mask_cache:
            windows = (Window.from_slices(*box) for row in self._list_sample_boxes() for box in row)
            alpha = np.hstack([dataset.read(dataset.count, window=x).ravel() for x in windows])
            alpha = alpha[alpha > 0]
            partial_count = np.count_nonzero(alpha < alpha.max(initial=0))
            is_mask = partial_count <= _MAX_PARTIAL_ALPHA_FRACTION * alpha.size
            _alpha_mask_cache[self._version] = bool(is_mask)
        return _alpha_mask_cache[self._version]

    def _read_bands(self, window: Window) -> NDArray:
        dataset = self.dataset
        if len(set(dataset.dtypes)) == 1:
            # GDAL interleaves the bands much faster than NumPy would afterward.
            pixels = np.empty((window.height, window.width, dataset.count), dataset.dtypes[0])
            return dataset.read(window=window, out=np.moveaxis(pixels, 2, 0))
        return np.stack([dataset.read(index, window=window) for index in dataset.indexes])

    def _read_palette(self) -> NDArray[np.uint8] | None:
        if self.dataset.colorinterp != (ColorInterp.palette,):
            return None
        colors = np.array(list(self.dataset.colormap(1).values()), np.uint8)[:, :3]
        return np.pad(colors, ((0, max(256 - len(colors), 0)), (0, 0)))

    def _list_sample_boxes(self) -> list[list[Box]]:
        side, count = _SAMPLE_PATCH_SIDE, _SAMPLE_PATCHES_PER_AXIS

        def list_slices(length: int) -> list[slice]:
            if length <= side * count:
                return [slice(0, length)]
            starts = (math.floor((index + 0.5) * length / count / side) for index in range(count))
            return [slice(start * side, min((start + 1) * side, length)) for start in starts]

        all_rows, all_columns = map(list_slices, self.size)
        return [[(rows, columns) for columns in all_columns] for rows in all_rows]


_alpha_mask_cache: dict[tuple[Path, int, int], bool] = {}  # Training opens a scene for each crop.


def read_scene_raster(file: Path | SceneWindow) -> Raster:
    """Read a window of a scene, or a whole scene."""
    with Scene(get_file_path(file)) as scene:
        return scene.read_window(scene.bounds if isinstance(file, Path) else file.box)


def read_scene_size(file: Path | SceneWindow) -> tuple[int, int]:
    """Read the (height, width) of a window, or of a whole scene."""
    if isinstance(file, SceneWindow):
        return len(file.rows), len(file.columns)
    with Scene(file) as scene:
        return scene.size


def limit_block_cache(scene: Scene) -> rasterio.Env:
    """Return a context that limits GDAL's cache, which by default takes 5% of the system's memory.

    A file in strips decodes whole rows, so these are kept for the adjacent windows.
    """
    dataset = scene.dataset
    row_bytes = dataset.width * sum(np.dtype(dtype).itemsize for dtype in dataset.dtypes)
    is_tiled = dataset.driver != "VRT" and dataset.block_shapes[0][1] < dataset.width
    byte_count = _MIN_CACHE_BYTES + (0 if is_tiled else row_bytes * _CACHED_STRIP_ROWS)
    return rasterio.Env(GDAL_CACHEMAX=min(byte_count, _MAX_CACHE_BYTES))


def open_dataset(path: Path, mode: str = "r", **options: Any) -> Any:
    """Call `rasterio.open`, without its warning about a file that is not georeferenced."""
    with ignore_georeferencing_warning():
        return rasterio.open(path, mode, **options)


@contextmanager
def ignore_georeferencing_warning() -> Iterator[None]:
    """Suppress rasterio's warning about a missing transform, in one thread at a time."""
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        yield


@lru_cache(maxsize=256)
def _check_references(path: Path, *_cache_key: int) -> str:
    """Check all files that GDAL would open for `path`, and return its driver."""
    drivers = list_scene_files(path)
    for file, driver in drivers.items():
        with open_dataset(file, driver=driver) as dataset:
            tags = {name.upper(): value for name, value in dataset.tags(ns="OVERVIEWS").items()}
            if reference := tags.get("OVERVIEW_FILE"):
                raise create_reference_error(file, reference)
    return drivers[path]


@contextmanager
def _use_gdal(path: Path) -> Iterator[None]:
    """Apply `_GDAL_OPTIONS` in this thread, and convert GDAL's errors."""
    try:
        with rasterio.Env(**_GDAL_OPTIONS):
            yield
    except RasterioError as error:
        raise CorruptFileError.from_reason(path, error.__cause__ or error) from None
