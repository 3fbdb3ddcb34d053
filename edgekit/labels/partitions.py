"""Labels as partitions: one integer id for each region, and 0 for pixels that are not scored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.parallel import map_in_threads
from edgekit.errors import EdgekitError
from edgekit.geometry.watershed import label_components
from edgekit.images import ImageFile
from edgekit.labels.encoding import AmbiguousEncodingError, Encoding
from edgekit.labels.files import LabelFile
from edgekit.labels.layer import Layer
from edgekit.labels.reading import LabelReader, check_equal_sizes
from edgekit.labels.width import Labels

_BSDS_FIELD = "Segmentation"
_MAX_COMPONENTS_PER_ID = 10


def label_enclosed_regions(boundaries: Labels) -> NDArray[np.int32]:
    """Number the regions between each annotator's `boundaries` (A, H, W), whose pixels get 0."""
    return np.array([label_components((~lines).astype(np.int32)) for lines in boundaries])


def is_fragmented(values: NDArray[np.integer]) -> bool:
    """Return whether `values` (H, W) have so many components that they are intensities, not ids."""
    component_count = label_components(values).max()
    return bool(component_count > _MAX_COMPONENTS_PER_ID * len(np.unique(values)))


@dataclass(frozen=True)
class PartitionReader:
    """Reads the label files of one data set as partitions.

    Attributes:
        reader: Reads the files.
        has_boundaries: Whether the files hold the lines between regions, instead of their ids.
    """

    reader: LabelReader
    has_boundaries: bool

    @classmethod
    def create(cls, files: Sequence[LabelFile], encoding: Encoding) -> Self:
        """Infer how to read `files`. Unless `encoding` decides it, two values mean boundaries.

        Raises:
            EdgekitError: A file cannot be read, or the files have several interpretations.
        """
        reader = LabelReader("edge", encoding)
        if encoding.kind in ("binary", "votes") or any(
            (encoding.classes, encoding.invert, encoding.regions, encoding.annotators)
        ):
            return cls(reader.surveyed(files), has_boundaries=True)
        if not encoding.field and str(files[0]).lower().endswith(".mat"):
            with suppress(AmbiguousEncodingError):
                bsds_reader = replace(reader, encoding=replace(encoding, field=_BSDS_FIELD))
                bsds_reader.read_layers(files[0])
                return cls(bsds_reader, has_boundaries=False)
        if encoding.kind:
            return cls(reader, has_boundaries=False)

        def has_ids(file: LabelFile) -> bool:
            return any(_has_ids(layer, encoding, file) for layer in reader.read_layers(file))

        if encoding.threshold is None and any(map_in_threads(has_ids, files)):
            return cls(reader, has_boundaries=False)
        return cls(reader.surveyed(files), has_boundaries=True)

    def describe(self) -> str:
        """Return a description of how the files are read."""
        encoding = self.reader.encoding
        subject = "boundaries between regions" if self.has_boundaries else "region ids"
        return ", ".join(filter(None, [subject, encoding.describe()]))

    def read(self, files: Sequence[LabelFile], mask: ImageFile | None = None) -> NDArray[np.int64]:
        """Read one image's labels as ids (annotators, H, W), with 0 outside `mask`.

        Raises:
            EdgekitError: A file cannot be read, or the files differ in size.
        """
        if self.has_boundaries:
            boundaries, ignore = self.reader.read(files, mask)
            lines = boundaries if ignore is None else boundaries | ignore
            return label_enclosed_regions(lines).astype(np.int64)
        arrays: list[tuple[LabelFile, NDArray]] = [
            (file, self._decode_ids(layer))
            for file in files
            for layer in self.reader.read_layers(file)
        ]
        masks = [(mask, self.reader.read_valid_region(mask))] if mask else []
        check_equal_sizes([*arrays, *masks])
        return np.array([ids for _, ids in arrays]) * (masks[0][1] if masks else 1)

    def _decode_ids(self, layer: Layer) -> NDArray[np.int64]:
        encoding, ids = self.reader.encoding, layer.values.astype(np.int64)
        if encoding.kind == "classes":  # The class 0 has regions too.
            ids = label_components(ids - ids.min() + 1).astype(np.int64)
        for ignore in layer.find_ignored_pixels(encoding), layer.find_crowd_pixels(encoding):
            if ignore is not None:
                ids[ignore] = 0
        return ids


def _has_ids(layer: Layer, encoding: Encoding, file: LabelFile) -> bool:
    if layer.form == "shapes":
        return True
    ignored_pixels = layer.find_ignored_pixels(encoding)
    if (
        len(np.unique(layer.values if ignored_pixels is None else layer.values[~ignored_pixels]))
        <= 2
    ):
        return False
    if is_fragmented(layer.values):
        raise EdgekitError(
            f"{file} has over two values, each in many separate pieces. Pass --encoding "
            "kind=binary for soft boundaries, kind=classes if each piece is a region, or "
            "kind=instances if each value is one."
        )
    return True
