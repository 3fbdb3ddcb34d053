"""Running a model on the windows of a scene."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgekit._utils.allocator import release_freed_memory
from edgekit._utils.console import track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit.errors import EdgekitError
from edgekit.inference.prediction import Prediction, PreprocessedImage
from edgekit.inference.predictor import Predictor
from edgekit.inference.scenes.tile_store import TileStore
from edgekit.inference.scenes.windows import (
    POSTPROCESSING_CONTEXT,
    Window,
    create_window,
    offset_box,
    plan_windows,
)
from edgekit.io.raster import Raster
from edgekit.io.scenes.reading import Box, Scene

type WindowPredictions = Iterator[tuple[Window, Prediction]]
"""The windows of a scene in row-major order, each with the prediction for its `box`."""


class ScenePredictor:
    """Predicts one scene. All windows are scaled by the same value ranges.

    Args:
        predictor: The model. Its working size applies only if `detail` is a factor.
        scenes: The open scene, followed by the files of its extra bands.

    Attributes:
        windows: The scene's windows. A single one covers it if the model needs the whole image.

    Raises:
        EdgekitError: If the files do not share a grid, or the bands do not fit the model.
    """

    def __init__(self, predictor: Predictor, scenes: Sequence[Scene]) -> None:
        self._scenes, scene, pipeline = scenes, scenes[0], predictor.pipeline
        if predictor.max_side:
            raise EdgekitError(
                f"--max-side would change the pixel grid of {scene.path}. Omit it. To run the "
                "model at a lower resolution, set --scales to a factor such as 0.5."
            )
        for extra_scene in scenes[1:]:
            extra_scene.check_same_grid(scene)
        level = pipeline.detail.level or "native"
        self._pipeline = replace(pipeline, detail=replace(pipeline.detail, level=level))
        self.windows = [Window(scene.bounds, scene.bounds)]
        if level == "native" and not pipeline.backend.task.max_side_length:
            self.windows = plan_windows(pipeline, predictor.config, scene.size)
        samples = self._read_samples()
        try:
            self._reader = predictor.reader.freeze_ranges(*samples)
        except EdgekitError as error:  # The message does not name a sample's file.
            raise type(error)(f"Cannot predict {scene.path}. {error}") from None

    def predict_windows(self) -> WindowPredictions:
        """Yield each window's prediction, which is exact in its core and a few pixels around it."""
        sources = map_in_threads(self._read_source, self.windows, workers=1)
        results = map(self._predict_window, self.windows, sources)
        return track_progress(results, len(self.windows), self._scenes[0].path.name)

    def predict_with_margin(self, margin: int, raw: bool, directory: Path) -> WindowPredictions:
        """Yield predictions with an exact `margin`, so that adjacent ones agree where they overlap.

        The cores' maps are stored until their neighbors are predicted, which takes up to three rows
        of windows. That is faster than predicting each margin again.

        Args:
            margin: The width of the margin around each core, in pixels.
            raw: Whether to return the detector's maps or the head's, as both `raw` and `crisp`.
            directory: An empty temporary directory.
        """
        if len(self.windows) == 1:
            yield from self.predict_windows()
            return
        store, size = TileStore(directory), self._scenes[0].size
        pending: deque[Window] = deque()
        for window, prediction in self.predict_windows():
            source, maps = prediction.source, prediction.raw if raw else prediction.crisp
            valid = np.ones(source.size, bool) if source.valid is None else source.valid
            arrays = np.moveaxis(source.image, 2, 0), valid, maps
            store.add_tile(window.core, [array[..., *window.core_in_box] for array in arrays])
            pending.append(create_window(window.core, margin, size))
            rows, columns = window.core
            while columns.stop == size[1] and pending and pending[0].box[0].stop <= rows.stop:
                ready = pending.popleft()
                store.delete_tiles_above(ready.box[0].start)
                channels, valid, maps = store.read_window(ready.box)
                image = np.ascontiguousarray(np.moveaxis(channels, 0, 2))
                source = self._pipeline.preprocess(image, None if valid.all() else valid)
                yield ready, Prediction(source, maps, maps)

    def _read_rasters(self, box: Box) -> tuple[Raster, ...]:
        return tuple(scene.read_window(box) for scene in self._scenes)

    def _read_samples(self) -> Sequence[Raster]:
        """Return the scenes' samples, or if they contain no data, the first window that does."""
        samples = [scene.read_sample() for scene in self._scenes]
        if samples[0].has_data:
            return samples
        all_rasters = (self._read_rasters(window.core) for window in self.windows)
        return next((rasters for rasters in all_rasters if rasters[0].has_data), samples)

    def _read_source(self, window: Window) -> PreprocessedImage:
        rasters = self._read_rasters(window.box)
        return self._pipeline.preprocess(*self._reader.load(rasters))

    def _predict_window(
        self, window: Window, source: PreprocessedImage
    ) -> tuple[Window, Prediction]:
        """Drop the network's margin, which would stay in memory during the next window."""
        if len(self.windows) == 1:
            return window, self._predict_source(source)
        release_freed_memory()
        prediction = self._predict_source(source)
        cropped_window = create_window(window.core, POSTPROCESSING_CONTEXT, self._scenes[0].size)
        return cropped_window, _crop_prediction(
            prediction, offset_box(cropped_window.box, window.box)
        )

    def _predict_source(self, source: PreprocessedImage) -> Prediction:
        if source.valid is None or source.valid.any():
            (prediction,) = self._pipeline.predict([source])
            return prediction
        shape = self._pipeline.backend.num_classes, *source.resized_image.shape[:2]
        maps = np.zeros(shape, np.float32)
        return self._pipeline.postprocess(source, maps, maps)


def _crop_prediction(prediction: Prediction, box: Box) -> Prediction:
    """Copy `box` out of a prediction at native resolution."""
    source = prediction.source
    image = source.image[box].copy()
    valid = None if source.valid is None else source.valid[box].copy()
    raw = prediction.raw[..., *box].copy()
    crisp = raw if prediction.crisp is prediction.raw else prediction.crisp[..., *box].copy()
    return Prediction(PreprocessedImage(image, image, source.snap_to_edges, valid), raw, crisp)
