"""Train, run and score detectors of edges, skeletons, masks and saliency."""

from typing import TYPE_CHECKING

from edgekit._utils.lazy import make_lazy_getattr
from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from edgekit._utils.allocator import tune_allocator
    from edgekit.batch import Batch
    from edgekit.datasets import Dataset, Sample
    from edgekit.detectors import Detector
    from edgekit.inference.geospatial import predict_scene
    from edgekit.inference.loading import load
    from edgekit.losses import Loss
    from edgekit.registry import __version__ as __version__

__all__ = [
    "Batch",
    "Dataset",
    "Detector",
    "EdgekitError",
    "Loss",
    "Sample",
    "load",
    "predict_scene",
    "tune_allocator",
]

__getattr__ = make_lazy_getattr(
    __name__,
    {
        "Batch": "edgekit.batch",
        "Dataset": "edgekit.datasets",
        "Detector": "edgekit.detectors",
        "Loss": "edgekit.losses",
        "Sample": "edgekit.datasets",
        "load": "edgekit.inference.loading",
        "predict_scene": "edgekit.inference.geospatial",
        "tune_allocator": "edgekit._utils.allocator",
        "__version__": "edgekit.registry",
    },
)
