"""Training with Lightning."""

from typing import TYPE_CHECKING

from edgekit._utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from edgekit.data.collation import collate
    from edgekit.data.module import DataModule
    from edgekit.training.callbacks.head import AttachHead
    from edgekit.training.module import DetectorModule
    from edgekit.training.run import train

__all__ = ["AttachHead", "DataModule", "DetectorModule", "collate", "train"]

__getattr__ = make_lazy_getattr(
    __name__,
    {
        "AttachHead": "edgekit.training.callbacks.head",
        "DataModule": "edgekit.data.module",
        "DetectorModule": "edgekit.training.module",
        "collate": "edgekit.data.collation",
        "train": "edgekit.training.run",
    },
)
