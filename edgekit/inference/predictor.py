"""The model object that `edgekit.load` returns."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit._utils.parallel import map_in_threads
from edgekit.config.bands import SensorRanges
from edgekit.config.regions import DEFAULT_REGION_LEVEL
from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.geometry.graph_options import GraphOptions
from edgekit.images import Bands, LoadedImage
from edgekit.images.extra_files import ExtraBands
from edgekit.images.overlay import Color, Overlay
from edgekit.inference.backends.base import Backend
from edgekit.inference.backends.exported import ExportedModel
from edgekit.inference.backends.factory import Precision, create_backend
from edgekit.inference.conversion import (
    Input,
    OutputType,
    convert_image_output,
    convert_output,
    copy_input,
    is_tensor,
)
from edgekit.inference.input_reader import InputReader
from edgekit.inference.pipeline import Pipeline
from edgekit.inference.postprocessing import PostProcessor, Thresholds
from edgekit.inference.prediction import Maps, Prediction, PreprocessedImage
from edgekit.inference.preprocessing import DetailLevel, convert_to_uint8, resize_image
from edgekit.inference.rendering import render_overlay
from edgekit.inference.size_options import check_detail
from edgekit.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

    from edgekit.geometry.graph import Graph
    from edgekit.geometry.polylines import Polyline

log = logging.getLogger(__name__)

_MIN_TILE_SIDE = 64


class Predictor:
    """A model that is ready to predict. `load` creates one, and describes the arguments.

    Args:
        memory_budget: The area of automatically sized tiles, as a fraction of the default.

    Attributes:
        config: The model's configuration.
        reader: Converts images to the model's channels.
        pipeline: The pipeline that runs the model.
    """

    def __init__(
        self,
        source: Checkpoint | ExportedModel,
        device: "str | torch.device" = "auto",
        *,
        tile: int | None = None,
        max_side: int | None = None,
        detail: DetailLevel | None = None,
        bands: Bands | None = None,
        sensor_range: SensorRanges | None = None,
        extra_bands: ExtraBands | None = None,
        precision: Precision = "auto",
        memory_budget: float = 1,
    ) -> None:
        for name, value, minimum in ("tile", tile, _MIN_TILE_SIDE), ("max_side", max_side, 1):
            if value is not None and value < minimum:
                raise EdgekitError(f"`{name}` must be at least {minimum} pixels, got {value}.")
        self._source, self.config = source, source.config
        self.max_side = max_side
        self.reader = InputReader.from_config(self.config, bands, sensor_range, extra_bands)
        # `max_side` already chooses the input size, so the working size does not reduce it further.
        detail = "native" if max_side and detail is None else detail
        backend = create_backend(source, device, precision, memory_budget)
        self.pipeline = Pipeline.from_config(backend, self.config, detail, tile)
        self._has_logged_missing_level = False

    @property
    def backend(self) -> Backend:
        """The runtime that executes the networks."""
        return self.pipeline.backend

    @property
    def device(self) -> str:
        """The torch name of the model's device."""
        return self.backend.device

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each output map. Empty for a single-class model."""
        return self.config.class_names

    @property
    def trained_on(self) -> tuple[str, ...]:
        """The data sets that the weights were trained on."""
        return self.config.trained_on

    @property
    def threshold(self) -> Any:
        """The best threshold on the validation images, or the task's default if there were none.

        With several classes it is a tuple, which has the threshold of each.
        """
        thresholds = self.config.get_class_thresholds()
        return thresholds if len(thresholds) > 1 else thresholds[0]

    def __call__(
        self,
        image: Input,
        *,
        raw: bool = False,
        nms: bool = False,
        threshold: Thresholds | None = None,
        detail: DetailLevel | None = None,
        output: OutputType | None = None,
    ) -> Any:
        """Predict the probability map of an image.

        Args:
            image: A path, the bytes of an image file, a binary file object, a PIL image, an array
                (H, W, C), or a tensor (C, H, W) or (B, C, H, W). For a model with extra bands, also
                a tuple such as (image, depth).
            raw: Return the detector's map, without the head.
            nms: Thin a thick map by non-maximum suppression.
            threshold: Return 1 where the map reaches this probability, and otherwise 0. It may be
                a sequence with one value for each class.
            detail: Replaces the `detail` of `load` for this call.
            output: "array", "tensor" or "pil". By default only a tensor gives a tensor.

        Returns:
            float32 (H, W) in [0, 1], or (K, H, W) for K > 1 classes, or (B, K, H, W) for a batch.
            Pixels that have no data are 0.

        Raises:
            EdgekitError: If the image cannot be read or does not fit the model.
        """
        postprocessor = self.create_postprocessor(raw, nms, threshold)
        maps = self._predict_input(image, postprocessor.compute_map, detail)
        return convert_output(_add_class_axis(maps, image), image, output)

    def many(
        self,
        images: Iterable[Input],
        *,
        raw: bool = False,
        nms: bool = False,
        threshold: Thresholds | None = None,
        detail: DetailLevel | None = None,
        lines: bool = False,
        overlay: bool = False,
        color: Color | Sequence[Color] | None = None,
        width: int | None = None,
        read_ahead: bool = True,
        output: OutputType | None = None,
    ) -> Iterator[Any]:
        """Yield the result of a call for each image, in order.

        Args:
            images: Single images, as in a call. The iterable may be infinite.
            raw: As in a call.
            nms: As in a call.
            threshold: As in a call.
            detail: As in a call.
            lines: Yield the result of `lines` instead of the map.
            overlay: Yield each image with its map, or its `lines`, drawn on it.
            color: As in `draw_overlay`.
            width: As in `draw_overlay`.
            read_ahead: Prefetch and batch the images. If False, each result is yielded before the
                next image is requested, which gives a camera the lowest latency.
            output: As in a call.

        Raises:
            EdgekitError: If an option is invalid. Errors of an image are raised during iteration.
        """
        if isinstance(images, str | bytes | os.PathLike) or hasattr(images, "seek"):
            raise EdgekitError(
                f"`many` takes an iterable of images, got one {type(images).__name__}. Call "
                "`model(image)` for one image."
            )
        if not overlay and (color is not None or width is not None):
            raise EdgekitError("`color` and `width` are for overlays. Add overlay=True.")
        postprocessor = self.create_postprocessor(raw, nms, threshold)
        postprocess: Callable[[Prediction], NDArray]
        postprocess = postprocessor.compute_lines if lines else postprocessor.compute_map
        convert = convert_image_output if overlay else convert_output
        if overlay:
            postprocess = self._create_renderer(postprocessor, Overlay(color, width), lines)
        self._select_pipeline(detail)  # An invalid `detail` raises before the first image.
        if not read_ahead:
            return (
                convert(postprocess(self.predict_image(image, detail)), image, output)
                for image in images
            )
        pending_images: deque[Input] = deque()

        def copy_images() -> Iterator[Input]:
            for image in images:
                pending_images.append(copy_input(image))
                yield pending_images[-1]

        sources = map_in_threads(partial(self.preprocess, detail=detail), copy_images())
        results = map(postprocess, self.pipeline.predict(sources))
        return (convert(result, pending_images.popleft(), output) for result in results)

    def lines(
        self,
        image: Input,
        *,
        raw: bool = False,
        threshold: Thresholds | None = None,
        detail: DetailLevel | None = None,
        output: OutputType | None = None,
    ) -> Any:
        """Predict connected lines of one pixel's width, or the outlines of salient regions.

        The arguments are those of a call. `threshold` defaults to the model's.

        Returns:
            A bool mask with the shape that a call returns.
        """
        postprocessor = self.create_postprocessor(raw, threshold=threshold)
        maps = self._predict_input(image, postprocessor.compute_lines, detail)
        return convert_output(_add_class_axis(maps, image), image, output)

    def draw_overlay(
        self,
        image: Input,
        color: Color | Sequence[Color] | None = None,
        width: int | None = None,
        *,
        lines: bool = True,
        raw: bool = False,
        threshold: Thresholds | None = None,
        detail: DetailLevel | None = None,
        output: OutputType | None = None,
    ) -> Any:
        """Draw the predicted lines on an image. Filled regions are tinted and outlined.

        Args:
            image: As in a call. It is shown as the model reads it, scaled to 8 bits.
            color: A CSS color or an RGB triple, or a sequence with one for each class. By default
                the first class is red. Where the image resembles it, the lines get a halo.
            width: The lines' width in pixels. By default, a thousandth of the longer side.
            lines: If False, the map is drawn instead, and fades below the model's threshold.
            raw: As in a call.
            threshold: The minimum probability of a line. Defaults to the model's.
            detail: As in a call.
            output: As in a call.

        Returns:
            uint8 RGB: an array (H, W, 3) or a tensor (3, H, W), after the axis B for a batch.

        Raises:
            EdgekitError: If `color` or `width` is invalid, or as in a call.
        """
        postprocessor = self.create_postprocessor(raw, threshold=threshold)
        render = self._create_renderer(postprocessor, Overlay(color, width), lines)
        return convert_image_output(self._predict_input(image, render, detail), image, output)

    def trace(
        self,
        image: Input,
        *,
        raw: bool = False,
        threshold: Thresholds | None = None,
        simplify: float = 0,
        detail: DetailLevel | None = None,
    ) -> list["Polyline"] | dict[str, list["Polyline"]]:
        """Predict `lines` as polylines with sub-pixel points.

        Args:
            image: One image, as in a call.
            raw: Trace the detector's map, without the head.
            threshold: The minimum probability of a line. Defaults to the model's.
            simplify: The maximum distance, in pixels, of a removed point from its polyline.
            detail: As in a call.

        Returns:
            The polylines, or for several classes those of each class by its name.
        """
        postprocessor = self.create_postprocessor(raw, threshold=threshold, simplify=simplify)
        return self._map_classes(PostProcessor.trace_polylines, postprocessor, image, detail)

    def extract_graph(
        self,
        image: Input,
        pixel_size: float | str = 1.0,
        *,
        raw: bool = False,
        threshold: Thresholds | None = None,
        max_gap: float = 0,
        min_branch_length: float = 0,
        detail: DetailLevel | None = None,
    ) -> "Graph | dict[str, Graph]":
        """Predict the nodes and branches of an image's lines, with their lengths.

        Only a model that predicts filled regions gives widths. Those of a line model are None.

        Args:
            image: One image, as in a call.
            pixel_size: The side length of a pixel, as a number or with a unit, such as "0.2mm".
            raw: Use the detector's map, without the head.
            threshold: The minimum probability of the foreground. Defaults to the model's.
            max_gap: The maximum length of a closed gap, in the unit of `pixel_size`.
            min_branch_length: The minimum length of a branch with an endpoint, in the same unit.
            detail: As in a call.

        Returns:
            The graph. Its coordinates are in pixels, and its lengths and widths are in the unit of
            `pixel_size`. For several classes, the graph of each class by its name.

        Raises:
            EdgekitError: If an option is out of range, or the model has a `max_side`.
        """
        options = GraphOptions.parse(pixel_size, max_gap, min_branch_length)
        self.check_graph_support()
        postprocessor = self.create_postprocessor(raw, threshold=threshold)
        extract_graph = partial(PostProcessor.extract_graph, options=options)
        return self._map_classes(extract_graph, postprocessor, image, detail)

    def segment_regions(
        self, image: Input, level: float | None = None, *, detail: DetailLevel | None = None
    ) -> NDArray[np.int32]:
        """Partition an image into the closed regions of the detector's raw map.

        With several classes, the boundaries of all of them enclose the regions.

        Args:
            image: One image, as in a call.
            level: From 0 to 1. A higher level gives fewer regions. Defaults to the model's.
            detail: As in a call.

        Returns:
            int32 (H, W), with 4-connected regions that are numbered from 1 without gaps. Every
            pixel belongs to a region, except that pixels without data are 0.

        Raises:
            EdgekitError: If `level` is out of range, or the model predicts no boundaries.
        """
        postprocessor = self.create_region_postprocessor(self.resolve_region_level(level))
        return postprocessor.segment_regions(self.predict_image(image, detail))

    @explain_missing_packages()
    def module(self, *, raw: bool = False) -> "torch.nn.Module":
        """Create a frozen, differentiable copy of the model, in float32 on this model's device.

        Args:
            raw: Omit the head. The detector's thick maps give better gradients for a loss.

        Returns:
            A module from images (B, C, H, W) in [0, 1] to probabilities (B, K, H, W).

        Raises:
            EdgekitError: If the model is an ONNX file or uses the CRF.
        """
        from edgekit.inference.backends.folding import fold_model
        from edgekit.inference.module import FrozenModel

        if isinstance(self._source, ExportedModel):
            raise EdgekitError("An ONNX file holds no torch module. Load its checkpoint instead.")
        if self.pipeline.use_crf:
            raise EdgekitError("The CRF is not differentiable. Load the model with crf=False.")
        model = fold_model((self._source.without_head() if raw else self._source).build_model())
        pipeline = self.pipeline
        module = FrozenModel(model, pipeline.scales, pipeline.detail, pipeline.snap_to_edges)
        return module.to(self.device)

    def check_graph_support(self) -> None:
        """Raise an `EdgekitError` if `max_side` would change the pixel size of a graph."""
        if self.max_side:
            raise EdgekitError(
                "`max_side` changes the size of a pixel, so a graph's lengths would be wrong. Omit "
                "it. To run the model at a lower resolution, set `detail` to a factor such as 0.5."
            )

    def create_postprocessor(
        self,
        raw: bool = False,
        nms: bool = False,
        threshold: Thresholds | None = None,
        simplify: float = 0,
    ) -> PostProcessor:
        """Validate the output options of a call, which `PostProcessor` describes."""
        if raw and self.config.head and isinstance(self._source, ExportedModel):
            raise EdgekitError("This ONNX file outputs only the head's map. Export it with --raw.")
        return PostProcessor(self.config, raw, nms, threshold, simplify)

    def create_region_postprocessor(
        self, level: float = DEFAULT_REGION_LEVEL, simplify: float = 0
    ) -> PostProcessor:
        """Validate that the model can segment regions at `level`."""
        if not self.backend.task.encloses_regions:
            raise EdgekitError(
                f"Regions need a map of boundaries, but this is a {self.config.task} model. Use an "
                "edge model, such as `default`."
            )
        return replace(self.create_postprocessor(raw=True, simplify=simplify), region_level=level)

    def resolve_region_level(self, level: float | None) -> float:
        """Return `level`, or else the model's, or else `DEFAULT_REGION_LEVEL` with one warning."""
        if (level := self.config.region_level if level is None else level) is not None:
            return level
        if self.backend.task.encloses_regions and not self._has_logged_missing_level:
            self._has_logged_missing_level = True
            log.warning(
                "This model stores no level for regions, so %g is used. `edgekit calibrate` "
                "chooses one on its validation images.",
                DEFAULT_REGION_LEVEL,
            )
        return DEFAULT_REGION_LEVEL

    def read(self, source: Input) -> NDArray:
        """Return the pixels (H, W, C) that the model predicts for `source`, after `max_side`."""
        return self._load_image(source).pixels

    def preprocess(self, source: Input, detail: DetailLevel | None = None) -> PreprocessedImage:
        """Read `source`, and prepare it for `pipeline.predict`. This method is thread-safe."""
        return self._select_pipeline(detail).preprocess(*self._load_image(source))

    def predict_image(self, source: Input, detail: DetailLevel | None = None) -> Prediction:
        """Run the pipeline on one image, for a `PostProcessor`."""
        (prediction,) = self.pipeline.predict([self.preprocess(source, detail)])
        return prediction

    def predict_maps(self, images: Iterable[NDArray]) -> Iterator[Maps]:
        """Yield the raw and crisp maps of each loaded image (H, W, C), at its size and in order."""
        predictions = self.pipeline.predict(map(self.pipeline.preprocess, images))
        return map(Prediction.upscale_maps, predictions)

    def _load_image(self, source: Input) -> LoadedImage:
        image = self.reader.load(source)
        size = image.pixels.shape[:2]
        if self.max_side is None or max(size) <= self.max_side:
            return image
        new_size = [max(round(side * self.max_side / max(size)), 1) for side in size]
        pixels = image.pixels if self.pipeline.keeps_bit_depth else convert_to_uint8(image.pixels)
        pixels = resize_image(pixels, new_size, Image.Resampling.LANCZOS)
        if image.valid is None:
            return LoadedImage(pixels)
        return LoadedImage(pixels, resize_image(image.valid, new_size, Image.Resampling.NEAREST))

    def _select_pipeline(self, detail: DetailLevel | None) -> Pipeline:
        """Return the pipeline that preprocesses at the `detail` of one call."""
        if detail is None:
            return self.pipeline
        pipeline = replace(self.pipeline, detail=replace(self.pipeline.detail, level=detail))
        check_detail(self.backend, self.config, detail)
        return pipeline

    def _create_renderer(
        self, postprocessor: PostProcessor, overlay: Overlay, lines: bool
    ) -> Callable[[Prediction], NDArray]:
        overlay.resolve_colors(self.config.num_classes)
        return partial(render_overlay, postprocessor=postprocessor, overlay=overlay, lines=lines)

    def _map_classes[Output](
        self,
        function: Callable[[PostProcessor, Prediction], Output],
        postprocessor: PostProcessor,
        image: Input,
        detail: DetailLevel | None,
    ) -> Output | dict[str, Output]:
        outputs = postprocessor.map_classes(function, self.predict_image(image, detail))
        return dict(zip(self.class_names, outputs, strict=True)) if outputs[1:] else outputs[0]

    def _predict_input(
        self, image: Input, postprocess: Callable[[Prediction], NDArray], detail: DetailLevel | None
    ) -> NDArray:
        """Return the result for one image, or the stacked results for a batch."""
        if not (is_tensor(image) and image.ndim == 4 and len(image)):
            return postprocess(self.predict_image(image, detail))
        predictions = self.pipeline.predict(self.preprocess(item, detail) for item in image)
        return np.stack([postprocess(prediction) for prediction in predictions])


def _add_class_axis(maps: NDArray, image: Input) -> NDArray:
    """Give the maps of a batch the shape (B, K, H, W), also for one class."""
    return maps[:, None] if is_tensor(image) and image.ndim == 4 and maps.ndim == 3 else maps
