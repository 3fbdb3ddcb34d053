"""A cache of decoded labels, so that scoring does not decode again what encoding inference read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.labels.files import LabelFile
from edgekit.labels.layer import Layer
from edgekit.labels.statistics import find_unique_values

_MAX_CACHE_BYTES = 128 << 20  # The masks of DUTS-TE take 70 MB.
_MAX_UNPACKED_BYTES = 64 << 10


class _PackedLayer(NamedTuple):
    bits: NDArray[np.uint8]
    width: int
    low_value: int
    high_value: int

    def unpack(self) -> Layer:
        values = np.unpackbits(self.bits, axis=1, count=self.width)
        values *= np.uint8(self.high_value - self.low_value)
        values += np.uint8(self.low_value)
        return Layer(values)


class LayerCache:
    """Wraps `read_layers`. It caches small layers, and those with two gray levels as bits.

    Callers must not modify the arrays of a layer.
    """

    def __init__(self, read_layers: Callable[[LabelFile], list[Layer]]) -> None:
        self._read_layers = read_layers
        self._entries: dict[LabelFile, Sequence[Layer | _PackedLayer]] = {}
        self._byte_count = 0

    def __call__(self, file: LabelFile) -> list[Layer]:
        if entry := self._entries.get(file):
            return [layer if isinstance(layer, Layer) else layer.unpack() for layer in entry]
        layers = self._read_layers(file)
        if file not in self._entries and self._byte_count < _MAX_CACHE_BYTES:
            self._entries[file], byte_count = _create_entry(layers)
            self._byte_count += byte_count
        return layers


def _create_entry(layers: list[Layer]) -> tuple[Sequence[Layer | _PackedLayer], int]:
    """Return the form in which to cache `layers`, which is empty for none, and its size."""
    packed_layers = list(filter(None, map(_pack_layer, layers)))
    if len(packed_layers) == len(layers):
        return packed_layers, sum(packed.bits.nbytes for packed in packed_layers)
    byte_count = sum(
        array.nbytes
        for layer in layers
        for array in (layer.values, layer.intensity, layer.invalid, *layer.class_masks.values())
        if array is not None
    )
    return (tuple(layers), byte_count) if byte_count <= _MAX_UNPACKED_BYTES else ((), 0)


def _pack_layer(layer: Layer) -> _PackedLayer | None:
    values = layer.values
    if layer.form != "grayscale" or values.dtype != np.uint8 or layer.invalid is not None:
        return None
    levels = find_unique_values(values)
    if len(levels) > 2:
        return None
    bits = np.packbits(np.ascontiguousarray(values) > min(levels), axis=1)
    return _PackedLayer(bits, values.shape[1], min(levels), max(levels))
