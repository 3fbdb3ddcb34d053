"""Reading of any supported label file as layers of raw values."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.errors import EdgekitError
from edgekit.io.annotation_files import rasterize_file
from edgekit.io.image_files import ImageFile, check_size, get_file_path
from edgekit.io.matlab import convert_to_dense_maps, is_mat, read_mat, read_mat_arrays
from edgekit.io.npy import read_npy
from edgekit.io.rasters import (
    TRANSPOSED_ORIENTATIONS,
    Raster,
    read_image_size,
    read_orientation,
    read_raster,
)
from edgekit.io.shapes import AnnotatedImage, ClassSelection, ShapeMap
from edgekit.io.yolo import YoloLabel, rasterize_yolo
from edgekit.labels.encoding import AmbiguousEncodingError, Encoding
from edgekit.labels.layer import Layer
from edgekit.labels.raster_layers import convert_to_layers, create_numeric_layer

GEOJSON_SUFFIX = ".geojson"


@dataclass(frozen=True)
class GeoJsonLabel:
    """A GeoJSON file, and the georeferenced image or window onto whose grid it is drawn."""

    path: Path
    image: ImageFile
    is_shared: bool = False
    """Whether the file labels all images of its data set."""

    def __str__(self) -> str:
        return str(self.path)


type LabelFile = ImageFile | AnnotatedImage | YoloLabel | GeoJsonLabel
"""The label of one image: a `Path`, or an object with a `path` attribute."""

ARRAY_SUFFIXES = frozenset({".mat", ".npy"})
VECTOR_SUFFIXES = frozenset({".json", ".xml", ".txt", GEOJSON_SUFFIX})


def is_vector_label(file: LabelFile) -> bool:
    """Return whether `file` stores shapes rather than pixels."""
    return not isinstance(file, ImageFile) or _get_suffix(file) in VECTOR_SUFFIXES


def is_image_label(file: LabelFile) -> bool:
    """Return whether `file` is in an image format."""
    return isinstance(file, ImageFile) and _get_suffix(file) not in ARRAY_SUFFIXES | VECTOR_SUFFIXES


def attach_image(label: LabelFile, image: ImageFile) -> LabelFile:
    """Bind a YOLO or GeoJSON file to `image`, which gives it a grid. Return others unchanged."""
    if isinstance(label, Path) and _get_suffix(label) == GEOJSON_SUFFIX:
        return GeoJsonLabel(label, image)
    is_yolo = isinstance(label, Path) and _get_suffix(label) == ".txt"
    return YoloLabel(label, image) if is_yolo else label  # type: ignore[arg-type]


def read_layers(file: LabelFile, mat_variables: tuple[str, ...], encoding: Encoding) -> list[Layer]:
    """Read the maps in a label file.

    Args:
        file: The label.
        mat_variables: The variable names to try in a .mat file, unless `encoding.field` is set.
        encoding: The user's settings.

    Raises:
        EdgekitError: The file cannot be read, or is not a label.
    """
    if encoding.line_width and not isinstance(file, GeoJsonLabel):
        raise EdgekitError(f"`line_width` applies only to GeoJSON labels, not to {file}.")
    if is_vector_label(file):
        shapes = _rasterize(file, encoding)
        return [
            Layer(shapes.ids, "shapes", aliases=shapes.ids_by_class, crowd_ids=shapes.crowd_ids)
        ]
    assert isinstance(file, ImageFile)
    if isinstance(file, Path) and is_mat(file):
        return _read_mat_layers(file, mat_variables, encoding.field)
    if isinstance(file, Path) and _get_suffix(file) == ".npy":
        return _read_npy_layers(file)
    return convert_to_layers(read_raster(file), file)


def _get_suffix(file: ImageFile) -> str:
    return get_file_path(file).suffix.lower()


def _rasterize(file: LabelFile, encoding: Encoding) -> ShapeMap:
    selection = ClassSelection(encoding.class_values, encoding.ignore_values)
    if isinstance(file, AnnotatedImage):
        return file.rasterize(selection)
    if isinstance(file, YoloLabel):
        return rasterize_yolo(file.path, _read_reference_size(file.image, encoding), selection)
    if isinstance(file, GeoJsonLabel):
        from edgekit.io.scenes.geojson_labels import rasterize_geojson

        return rasterize_geojson(
            file.path, file.image, encoding.field, encoding.line_width, file.is_shared
        )
    if _get_suffix(file) == GEOJSON_SUFFIX:
        raise EdgekitError(
            f"{file} is a GeoJSON label without an image. It is drawn on the grid of the "
            "georeferenced image with the same name."
        )
    if _get_suffix(file) == ".txt":
        raise EdgekitError(
            f"{file} is a YOLO label without an image. Its coordinates are relative to the size "
            "of the image with the same name."
        )
    return rasterize_file(get_file_path(file), selection)


def _read_reference_size(image: ImageFile, encoding: Encoding) -> tuple[int, int]:
    """Read the (height, width) of the image or prediction that a YOLO label refers to."""
    if not isinstance(image, Path) or _get_suffix(image) not in ARRAY_SUFFIXES:
        size = read_image_size(image)
        if encoding.orientation == "stored" and read_orientation(image) in TRANSPOSED_ORIENTATIONS:
            return size[::-1]
        return size
    arrays = list(read_mat(image).values()) if is_mat(image) else [read_npy(image)]
    shape = [length for length in arrays[0].shape if length > 1] if len(arrays) == 1 else []
    if len(shape) != 2:
        raise EdgekitError(f"{image} must hold exactly one map of shape (H, W).")
    check_size(image, shape[0] * shape[1])
    return shape[0], shape[1]


def _read_mat_layers(path: Path, variables: tuple[str, ...], field: str | None) -> list[Layer]:
    arrays = read_mat_arrays(path)
    if field:
        candidates = [name for name in arrays if f".{name}".endswith(f".{field}")]
    else:
        candidates = [name + suffix for name in variables for suffix in ("", ".Boundaries")]
    name = next((name for name in candidates if name in arrays), None)
    if name is None or (field and len(candidates) > 1):
        expected = f"one array named {field}" if field else f"one of {', '.join(variables)}"
        problem = f"{path} holds {', '.join(arrays) or 'no arrays'}, but {expected} is expected."
        if not arrays:
            raise EdgekitError(problem)
        choices = {f"field={name}": "this array is the label" for name in arrays}
        raise AmbiguousEncodingError.from_choices(problem, choices)
    maps = convert_to_dense_maps(arrays[name], path, name)
    return [create_numeric_layer(values, path) for values in maps]


def _read_npy_layers(path: Path) -> list[Layer]:
    array = read_npy(path)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise EdgekitError(
            f"{path} holds {array.dtype} of shape {array.shape}. A label is a numeric array of "
            "shape (H, W), or a stack of shape (N, H, W) or (H, W, N)."
        )
    check_size(path, array.size)
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.ndim == 3 and array.shape[0] < array.shape[2]:
        return [create_numeric_layer(values, path) for values in array]
    if array.ndim == 2:
        return [create_numeric_layer(array, path)]
    return convert_to_layers(Raster(array), path)


def get_container_path(file: LabelFile) -> Path:
    """Return the path of the file that contains an image or a label."""
    return get_file_path(file) if isinstance(file, ImageFile) else file.path
