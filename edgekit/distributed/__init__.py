"""Process launching and communication between ranks. Importing this package does not load torch."""

from typing import TYPE_CHECKING

from edgekit._utils.lazy import make_lazy_getattr
from edgekit.distributed.cluster import is_externally_launched

if TYPE_CHECKING:
    from edgekit.distributed.rank_group import RankGroup, run_on_ranks

__all__ = ["RankGroup", "is_externally_launched", "run_on_ranks"]

__getattr__ = make_lazy_getattr(
    __name__,
    {
        "RankGroup": "edgekit.distributed.rank_group",
        "run_on_ranks": "edgekit.distributed.rank_group",
    },
)
