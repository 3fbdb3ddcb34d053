"""Reading of prediction files: images, NumPy arrays and MATLAB files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit import images
from edgekit.errors import EdgekitError
from edgekit.images import ImageFile, Map
from edgekit.io.matlab import read_mat
from edgekit.io.npy import read_npy
from edgekit.scoring.validation import to_uint8_map


class LoadedPrediction(NamedTuple):
    """A prediction with its validity mask.

    Attributes:
        pixels: uint8 (H, W), 0 on invalid pixels.
        valid: bool (H, W), False where the file has NaN or nodata. None if all pixels are valid.
    """

    pixels: Map
    valid: NDArray[np.bool_] | None = None


def load_prediction(path: ImageFile) -> LoadedPrediction:
    """Read a prediction and its validity mask.

    Args:
        path: An image, a page of one, or a .npy or .mat file with one (H, W) array that is uint8
            or has values in [0, 1].

    Raises:
        EdgekitError: The file cannot be read, or has another shape or value range.
    """
    if not isinstance(path, Path) or path.suffix.lower() not in _ARRAY_READERS:
        return LoadedPrediction(*images.load_map(path))
    array = _ARRAY_READERS[path.suffix.lower()](path)
    array = array if array.ndim == 2 else array.squeeze()
    if array.ndim != 2 or array.dtype.kind not in "buif" or array.size > images.MAX_PIXELS:
        raise EdgekitError(
            f"{path} holds {array.dtype} of shape {array.shape}. Save one numeric (H, W) array "
            f"with at most {images.MAX_PIXELS:,} pixels."
        )
    array, valid = np.array(array), None
    if array.dtype == np.uint8:
        return LoadedPrediction(array)
    if (is_nan := np.isnan(array)).any():
        array[is_nan], valid = 0, ~is_nan
    with prefix_errors(path):
        return LoadedPrediction(to_uint8_map(array), valid)


def read_prediction(path: ImageFile) -> Map:
    """Return the uint8 (H, W) pixels of `load_prediction`, for display."""
    return load_prediction(path).pixels


@contextmanager
def prefix_errors(path: ImageFile) -> Iterator[None]:
    """Prefix `path` to the message of an `EdgekitError` that is raised in this context."""
    try:
        yield
    except EdgekitError as error:
        raise EdgekitError(f"{path}: {error}") from None


def _read_mat_array(path: Path) -> NDArray:
    variables = read_mat(path)
    if len(variables) != 1:
        raise EdgekitError(
            f"{path} holds {len(variables)} variables. Save the prediction as its only variable."
        )
    (array,) = variables.values()
    return np.asarray(array)


_ARRAY_READERS = {".npy": read_npy, ".mat": _read_mat_array}

PREDICTION_SUFFIXES = images.SUFFIXES | frozenset(_ARRAY_READERS)
