"""The outputs that are derived from a prediction: maps, lines, polylines, graphs and regions.

The kernels are imported where they are used, so that a plain prediction does not load numba.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgekit.config.model import ModelConfig
from edgekit.config.regions import DEFAULT_REGION_LEVEL, check_region_level
from edgekit.config.tasks import TASKS, Task
from edgekit.errors import EdgekitError
from edgekit.geometry.curves import Curves, clip_points, extract_curves
from edgekit.geometry.graph_options import GraphOptions
from edgekit.images import quantize
from edgekit.inference.backends.base import Probabilities
from edgekit.inference.prediction import Prediction, PreprocessedImage

if TYPE_CHECKING:
    from edgekit.geometry.graph import Graph
    from edgekit.geometry.polylines import Polyline
    from edgekit.geometry.regions import RegionHierarchy

type Thresholds = float | Sequence[float]
"""A probability for all classes, or one for each."""


@dataclass(frozen=True)
class PostProcessor:
    """Converts predictions to outputs, which have the image's size and skip its invalid pixels.

    Attributes:
        config: The model's configuration.
        raw: Use the detector's map instead of the head's.
        nms: Thin a thick map by non-maximum suppression. A crisp map is already thin.
        threshold: A probability in (0, 1] that makes a map binary, or one for each class. For lines
            it defaults to the model's threshold.
        simplify: The maximum distance, in pixels, of a removed point from its polyline.
        region_level: The level from 0 to 1 at which the hierarchy of regions is cut.
    """

    config: ModelConfig
    raw: bool = False
    nms: bool = False
    threshold: Thresholds | None = None
    simplify: float = 0
    region_level: float = DEFAULT_REGION_LEVEL

    def __post_init__(self) -> None:
        check_region_level(self.region_level)
        if len(thresholds := self._class_thresholds) != self.config.num_classes:
            raise EdgekitError(
                f"`threshold` has {len(thresholds)} values, but the model has "
                f"{self.config.num_classes} class(es). Give one value, or one for each class."
            )
        for threshold in thresholds:
            if threshold is not None and not 0 < threshold <= 1:
                raise EdgekitError(
                    f"`threshold` must be a probability above 0 and at most 1, got {threshold:g}."
                )
        if not 0 <= self.simplify < math.inf:
            raise EdgekitError(f"`simplify` must be 0 or more pixels, got {self.simplify:g}.")
        if self.nms and not self._task.is_thin:
            raise EdgekitError(
                f"`nms` thins lines, but this {self._task.name} model predicts regions. Omit it."
            )

    def select_class(self, index: int) -> "PostProcessor":
        """Return the postprocessor of `Prediction.select_class`, with that class's thresholds."""
        config, threshold = self.config.select_class(index), self._class_thresholds[index]
        return replace(self, config=config, threshold=threshold)

    def map_classes[Output](
        self, function: Callable[["PostProcessor", Prediction], Output], prediction: Prediction
    ) -> list[Output]:
        """Call `function` with the postprocessor and the prediction of each class."""
        return [
            function(self.select_class(index), prediction.select_class(index))
            for index in range(self.config.num_classes)
        ]

    def compute_map(self, prediction: Prediction) -> Probabilities:
        """Return float32 (H, W) in [0, 1], or (K, H, W) for several classes."""
        if prediction.raw.ndim == 3:
            return np.stack(self.map_classes(PostProcessor.compute_map, prediction))
        source, probabilities = prediction.source, self._select_maps(prediction)
        threshold, use_nms = self._class_thresholds[0], self.nms and not self._is_crisp
        if use_nms:
            from edgekit.ops.thinning import thin

            probabilities = _suppress_non_maxima(probabilities)
            probabilities *= thin(_apply_threshold(probabilities, threshold or 1 / 255))
        maps = source.mask_map(source.upscale_map(probabilities, is_thin=self._is_crisp or use_nms))
        return _apply_threshold(maps, threshold).astype(np.float32) if threshold else maps

    def compute_lines(self, prediction: Prediction) -> NDArray[np.bool_]:
        """Return connected one-pixel lines as bool (H, W), or (K, H, W) for several classes."""
        from edgekit.ops.thinning import thin

        if prediction.raw.ndim == 3:
            return np.stack(self.map_classes(PostProcessor.compute_lines, prediction))
        source, lines = prediction.source, self._link_lines(self._select_maps(prediction))[0]
        if lines.shape == source.size:
            return source.mask_map(lines)
        line_indices = source.locate_curves(extract_curves(lines)).rasterize(source.size)[0]
        upscaled = np.zeros(source.size, bool)
        upscaled.ravel()[line_indices] = True
        return source.mask_map(thin(upscaled))

    def trace_polylines(self, prediction: Prediction) -> list["Polyline"]:
        """Return one class's lines as polylines with sub-pixel points."""
        from edgekit.geometry.polylines import trace_polylines

        return trace_polylines(*self.locate_lines(prediction), self.simplify)

    def locate_lines(self, prediction: Prediction) -> tuple[Curves, Probabilities]:
        """Return one class's lines with sub-pixel points, and the map of their confidence."""
        lines, confidence = self._link_lines(self._select_maps(prediction))
        return _locate_valid_curves(prediction.source, extract_curves(lines)), confidence

    def extract_graph(self, prediction: Prediction, options: GraphOptions) -> "Graph":
        """Return one class's graph: of its lines without widths, or of its regions with widths."""
        from edgekit.geometry.extraction import extract_line_graph, extract_mask_graph

        source, probabilities = prediction.source, self._select_maps(prediction)
        if self._task.is_thin:
            lines = self._link_lines(probabilities)[0]
            return extract_line_graph(
                lines, partial(_locate_valid_curves, source), source.size, options
            )
        probabilities = source.mask_map(source.upscale_map(probabilities, is_thin=False))
        threshold = self._class_thresholds[0] or self.config.get_threshold(self.raw)
        min_level = _convert_to_gray_level(threshold)
        return extract_mask_graph(probabilities.clip(0, 1), (min_level - 0.5) / 255, options)

    def build_region_hierarchy(self, prediction: Prediction) -> "RegionHierarchy":
        """Return the hierarchy of regions, at the lower of the input and image resolutions."""
        from edgekit.geometry.regions import build_region_hierarchy

        probabilities = self._merge_class_maps(prediction)
        if probabilities.size > math.prod(prediction.source.size):
            probabilities = prediction.source.upscale_map(probabilities, is_thin=False)
        return build_region_hierarchy(probabilities)

    def segment_regions(self, prediction: Prediction) -> NDArray[np.int32]:
        """Return int32 (H, W), with regions numbered from 1, and 0 at invalid pixels."""
        from edgekit.geometry.regions import upscale_regions
        from edgekit.geometry.watershed import label_components

        source = prediction.source
        regions = self.build_region_hierarchy(prediction).cut(self.region_level)
        if regions.shape != source.size:
            regions = upscale_regions(
                regions, quantize(self._merge_class_maps(prediction)), source.size
            )
        return regions if source.valid is None else label_components(source.mask_map(regions))

    @property
    def _class_thresholds(self) -> Sequence[float | None]:
        threshold: Any = self.threshold
        return tuple(threshold) if np.ndim(threshold) else (threshold,) * self.config.num_classes

    @property
    def _task(self) -> Task:
        return TASKS[self.config.task]

    @property
    def _is_crisp(self) -> bool:
        has_thin_raw_map = self.config.detector.name == "canny"  # It includes suppression.
        return has_thin_raw_map or (self.config.head is not None and not self.raw)

    def _select_maps(self, prediction: Prediction) -> Probabilities:
        return prediction.raw if self.raw else prediction.crisp

    def _merge_class_maps(self, prediction: Prediction) -> Probabilities:
        maps = self._select_maps(prediction)
        return maps.max(axis=0) if maps.ndim == 3 else maps

    def _link_lines(self, probabilities: Probabilities) -> tuple[NDArray[np.bool_], Probabilities]:
        """Return the lines at the input resolution, and the map that holds their confidence."""
        from edgekit.geometry.linking import link_lines, remove_border_lines
        from edgekit.geometry.polylines import extract_region_border

        threshold = self._class_thresholds[0] or self.config.get_line_threshold(self.raw)
        if not self._task.is_thin:
            border = extract_region_border(_apply_threshold(probabilities, threshold))
            return link_lines(border.view(np.uint8), 1), probabilities
        if not self._is_crisp:
            probabilities = _suppress_non_maxima(probabilities)
        gray_levels, min_level = quantize(probabilities), _convert_to_gray_level(threshold)
        # The border of a whole scene may be a scanning artifact. That of a tile is real content.
        if self._task.is_boundary and self.config.working_size:
            gray_levels = remove_border_lines(gray_levels, min_level)
        return link_lines(gray_levels, min_level), probabilities


def _locate_valid_curves(source: PreprocessedImage, curves: Curves) -> Curves:
    curves = source.locate_curves(curves)
    return source.mask_curves(curves.with_points(clip_points(curves.points, source.size)))


def _suppress_non_maxima(edges: Probabilities) -> Probabilities:
    from edgekit.ops.nms import suppress_non_maxima

    return suppress_non_maxima(edges, toolbox=False).clip(0, 1)


def _convert_to_gray_level(threshold: float) -> int:
    """Thresholds apply to the 8-bit map, so that they select the same pixels as in scoring."""
    return int(np.searchsorted(np.arange(256) / 255, threshold))


def _apply_threshold(probabilities: Probabilities, threshold: float) -> NDArray[np.bool_]:
    return quantize(probabilities) >= _convert_to_gray_level(threshold)
