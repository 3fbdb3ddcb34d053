"""The backend of the `canny` model, which needs neither torch nor ONNX Runtime."""

from typing import override

from numpy.typing import NDArray

from edgekit.config.base import construct
from edgekit.config.model import ModelConfig
from edgekit.config.tasks import TASKS
from edgekit.geometry.canny import CannyFilter
from edgekit.inference.backends.onnx import ArrayBackend
from edgekit.inference.backends.tiling import Tiling

_TILE_SIDE = 4096
_TILE_CONTEXT = 128  # Hysteresis follows a line at least this far into a neighboring tile.


class CannyBackend(ArrayBackend):
    """Canny's filter with the options of `config.detector`, without a head.

    Raises:
        EdgekitError: If an option is unknown or out of range.
    """

    def __init__(self, config: ModelConfig, memory_budget: float = 1) -> None:
        super().__init__(TASKS[config.task], is_crisp=False, memory_budget=memory_budget)
        self._filter = construct(CannyFilter, config.detector.options, "The detector 'canny'", {})

    @override
    def detect(self, images: NDArray) -> NDArray:
        return self._filter(images)

    @override
    def get_detector_tiling(self, images: NDArray, tile: int | None) -> Tiling:
        return Tiling(tile or _TILE_SIDE, _TILE_CONTEXT)
