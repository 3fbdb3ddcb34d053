"""The division of large georeferenced images into windows, each of which is one source."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

from edgekit._utils.parallel import map_in_threads
from edgekit.datasets.pairing import IncompletePair, Pair
from edgekit.errors import EdgekitError
from edgekit.images import MAX_PIXELS, read_image_size
from edgekit.io.image_files import SceneWindow, get_file_path
from edgekit.io.scene_files import detect_driver
from edgekit.labels.files import GeoJsonLabel, LabelFile

DEFAULT_WINDOW_SIZE = 1024
MIN_WINDOW_SIZE = 64
MAX_WHOLE_SCENE_PIXELS = 2**25
"""A larger georeferenced image is divided by default."""
WINDOW_NAME = re.compile(r"_y\d{6,}_x\d{6,}$")
"""Matches the end of a window's name."""


def divide_scenes(
    pairs: Sequence[Pair | IncompletePair], window_size: int | None = None
) -> list[Pair | IncompletePair]:
    """Replace each large scene by windows that do not overlap. Those without data are left out.

    Args:
        pairs: The images with their labels.
        window_size: If set, every image is divided into windows of about this side length.

    Raises:
        EdgekitError: If an image that must be divided cannot be read by windows.
    """
    return [
        window
        for pair in pairs
        for window in (
            _divide_pair(pair, window_size or DEFAULT_WINDOW_SIZE)
            if isinstance(pair, Pair) and _should_divide(pair, window_size)
            else [pair]
        )
    ]


def check_same_grid(image: Path, files: Iterable[Path]) -> None:
    """Raise an `EdgekitError` unless the windows of `files` show those of `image`."""
    from edgekit.io.scenes.reading import Scene

    with Scene(image) as scene:
        for path in files:
            with Scene(path) as other_scene:
                other_scene.check_same_grid(scene)


def is_large_scene(path: Path) -> bool:
    """Return whether the image `path` is divided into windows by default."""
    driver = detect_driver(path)
    if driver != "GTiff":
        return driver == "VRT"
    pixel_count, is_georeferenced = _read_extent(path)
    return pixel_count > (MAX_WHOLE_SCENE_PIXELS if is_georeferenced else MAX_PIXELS)


def _read_extent(path: Path) -> tuple[int, bool]:
    """Return the pixel count of a TIFF or a VRT, and whether it is georeferenced."""
    from edgekit.io.tiff import read_extent

    try:
        if detect_driver(path) == "VRT":
            return math.prod(read_image_size(path)), True
        return read_extent(path)
    except EdgekitError:  # Validation reports it with the other unreadable files.
        return 0, False


def _should_divide(pair: Pair, window_size: int | None) -> bool:
    """A large scene with a file that has no windows is read whole, if its size allows that."""
    if not (window_size or (isinstance(pair.image, Path) and is_large_scene(pair.image))):
        return False
    file = next((file for file in _list_files(pair) if not _supports_windows(file)), None)
    if file is None:
        return True
    if window_size:
        alternative = ", or remove `data.window_size`"
    elif _read_extent(get_file_path(pair.image))[0] > MAX_PIXELS:
        alternative = f", because {pair.image} is too large to be read whole"
    else:
        return False
    raise EdgekitError(
        f"{file} cannot be read by windows. Save it as a single-page GeoTIFF, or a label as "
        f"GeoJSON{alternative}."
    )


def _list_files(pair: Pair) -> list[LabelFile]:
    return [pair.image, *pair.labels, *filter(None, [pair.mask])]


def _supports_windows(file: LabelFile) -> bool:
    return isinstance(file, GeoJsonLabel) or (isinstance(file, Path) and bool(detect_driver(file)))


def _divide_pair(pair: Pair, window_size: int) -> list[Pair]:
    from edgekit.io.scenes.reading import Scene, read_scene_raster

    assert isinstance(pair.image, Path)
    check_same_grid(pair.image, (file for file in _list_files(pair)[1:] if isinstance(file, Path)))
    with Scene(pair.image) as scene:
        size, has_mask = scene.size, scene.has_mask

    boxes = product(*(_divide_axis(length, window_size) for length in size))
    windows = [SceneWindow(pair.image, index, *box) for index, box in enumerate(boxes)]
    if has_mask:
        has_data = map_in_threads(lambda window: read_scene_raster(window).has_data, windows)
        windows = [window for window, is_valid in zip(windows, has_data, strict=True) if is_valid]

    def select_window(file: LabelFile, window: SceneWindow) -> LabelFile:
        if isinstance(file, GeoJsonLabel):
            return replace(file, image=window)
        assert isinstance(file, Path)
        return replace(window, path=file)

    return [
        replace(
            pair,
            name=f"{pair.name}_y{window.rows.start:06}_x{window.columns.start:06}",
            image=window,
            labels=tuple(select_window(file, window) for file in pair.labels),
            mask=replace(window, path=pair.mask) if isinstance(pair.mask, Path) else None,
        )
        for window in windows
    ]


def _divide_axis(length: int, window_size: int) -> list[range]:
    """The last window takes a remainder of under half a window, which would be too small alone."""
    count = max(math.floor(length / window_size + 0.5), 1)
    bounds = [*range(0, count * window_size, window_size), length]
    return [range(start, stop) for start, stop in pairwise(bounds)]
