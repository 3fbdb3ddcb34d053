"""Files that have one map per class or object, such as SBD's, instead of one per annotator."""

from collections.abc import Sequence

import numpy as np

from edgekit.errors import EdgekitError
from edgekit.labels.encoding import Encoding, LabelValue
from edgekit.labels.layer import Layer, Mask, merge_masks

_MIN_MEAN_OVERLAP = 0.4  # BSDS500's annotators reach at least 0.66, and SBD's maps about 0.2.
_GRID_CELLS = 32  # along the longer side
_MIN_CELL_SIZE = 4  # pixels


def detect_class_layers(layers: Sequence[Layer]) -> bool | None:
    """Estimate whether the maps of one file are classes or objects rather than annotators.

    Annotators label largely the same locations. Class maps are mostly empty or rarely coincide.
    The measure is the mean overlap coefficient of all pairs of maps, on a coarse grid.

    Returns:
        None if the file gives no evidence: it has one map, or all are empty, or sizes differ.
    """
    if len(layers) < 2 or len({layer.values.shape for layer in layers}) > 1:
        return None
    height, width = layers[0].values.shape
    cell_size = max(max(height, width) // _GRID_CELLS, _MIN_CELL_SIZE)
    occupied = np.zeros((len(layers), height // cell_size + 1, width // cell_size + 1), bool)
    for cells, layer in zip(occupied, layers, strict=True):
        rows, columns = np.divmod(np.flatnonzero(layer.values != 0), width)
        cells[rows // cell_size, columns // cell_size] = True
    if not occupied.any():
        return None
    vectors = occupied.reshape(len(layers), -1).astype(np.float32)
    intersections = vectors @ vectors.T
    areas = intersections.diagonal()
    overlaps = intersections / np.minimum.outer(areas, areas).clip(1)
    return bool(overlaps[~np.eye(len(layers), dtype=bool)].mean() < _MIN_MEAN_OVERLAP)


def merge_class_layers(layers: Sequence[Layer], encoding: Encoding, source: object) -> Layer:
    """Merge one map per class into a layer of class numbers, which count from 1.

    Where maps overlap, a class in `encoding.classes` takes precedence.

    Raises:
        EdgekitError: The maps differ in size. The message names `source`.
    """
    if len({layer.values.shape for layer in layers}) > 1:
        raise EdgekitError(f"The maps in {source} differ in size, so they cannot be merged.")
    numbers = range(1, len(layers) + 1)
    values = np.zeros(layers[0].values.shape, np.int32)
    masks: dict[LabelValue, Mask] = {number: layers[number - 1].values != 0 for number in numbers}
    for number in sorted(numbers, key=lambda number: number in encoding.class_values):
        values[masks[number]] = number
    return Layer(
        values,
        "shapes",
        aliases={number: (number,) for number in numbers},
        invalid=merge_masks(layer.invalid for layer in layers),
        class_masks=masks,
    )
