"""Reading of label files as one boolean map per annotator.

`files` reads the raw values of a file. `encoding_inference` decides from the `statistics` of a
whole data set what those values mean, which is its `encoding`. `decoding` applies the encoding to a
layer, and `reading` combines these steps. The file formats are in `edgekit.io`.
"""

from typing import TYPE_CHECKING

from edgekit._utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from edgekit.io.annotation_files import SUPPORTED_FORMATS
    from edgekit.labels.class_edges import extract_class_edges
    from edgekit.labels.encoding import AmbiguousEncodingError, ClassNames, Encoding
    from edgekit.labels.files import LabelFile, attach_image
    from edgekit.labels.orientation import check_label_orientation
    from edgekit.labels.pairing import SUFFIXES, find_labels, index_files_by_name
    from edgekit.labels.reading import (
        GroundTruth,
        LabelReader,
        read_edges,
        read_labels,
        read_mask,
        read_skeleton,
    )
    from edgekit.labels.width import Labels, line_width, prepare_labels, thin_if_thick

__all__ = [
    "SUFFIXES",
    "SUPPORTED_FORMATS",
    "AmbiguousEncodingError",
    "ClassNames",
    "Encoding",
    "GroundTruth",
    "LabelFile",
    "LabelReader",
    "Labels",
    "attach_image",
    "check_label_orientation",
    "extract_class_edges",
    "find_labels",
    "index_files_by_name",
    "line_width",
    "prepare_labels",
    "read_edges",
    "read_labels",
    "read_mask",
    "read_skeleton",
    "thin_if_thick",
]

# The Metrics use only `prepare_labels`, and must not import the file readers.
__getattr__ = make_lazy_getattr(
    __name__,
    {
        "AmbiguousEncodingError": "edgekit.labels.encoding",
        "ClassNames": "edgekit.labels.encoding",
        "Encoding": "edgekit.labels.encoding",
        "GroundTruth": "edgekit.labels.reading",
        "LabelFile": "edgekit.labels.files",
        "LabelReader": "edgekit.labels.reading",
        "Labels": "edgekit.labels.width",
        "SUFFIXES": "edgekit.labels.pairing",
        "SUPPORTED_FORMATS": "edgekit.io.annotation_files",
        "attach_image": "edgekit.labels.files",
        "check_label_orientation": "edgekit.labels.orientation",
        "extract_class_edges": "edgekit.labels.class_edges",
        "find_labels": "edgekit.labels.pairing",
        "index_files_by_name": "edgekit.labels.pairing",
        "line_width": "edgekit.labels.width",
        "prepare_labels": "edgekit.labels.width",
        "read_edges": "edgekit.labels.reading",
        "read_labels": "edgekit.labels.reading",
        "read_mask": "edgekit.labels.reading",
        "read_skeleton": "edgekit.labels.reading",
        "thin_if_thick": "edgekit.labels.width",
    },
)
