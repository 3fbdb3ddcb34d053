"""Writing the GeoTIFF or the GeoJSON of one input."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from edgekit.errors import EdgekitError
from edgekit.images import MAX_PIXELS, ImageFile, get_file_path
from edgekit.inference.formats import Style
from edgekit.inference.planning import Job, check_inputs_preserved
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.predictor import Predictor
from edgekit.inference.rendering import render_map
from edgekit.inference.scenes.prediction import ScenePredictor, WindowPredictions
from edgekit.inference.scenes.windows import Window
from edgekit.io.scene_files import detect_driver, list_raster_sidecars, list_scene_files
from edgekit.io.scenes.coordinates import MapGrid
from edgekit.io.scenes.geojson_output import write_features
from edgekit.io.scenes.geotiff import RasterWindow, get_georeferencing, write_geotiff
from edgekit.io.scenes.reading import Scene, limit_block_cache
from edgekit.io.trailers import write_with_trailer

# The distances in pixels from which lines, and graphs or regions, are assumed to be independent.
_LINE_MARGIN = 128
_REGION_MARGIN = 256
_MAX_MARGIN = 2048


def write_scene(
    predictor: Predictor, job: Job, style: Style, postprocessor: PostProcessor, lines: bool
) -> None:
    """Predict an input, and write its output atomically.

    Args:
        predictor: The model.
        job: The input and the output.
        style: Its format is "tif" or "geojson".
        postprocessor: The output options.
        lines: Whether a GeoTIFF holds the connected lines instead of the map.

    Raises:
        EdgekitError: If the input is unreadable, does not fit the model, lacks the georeferencing
            that GeoJSON needs, or refers to the output file.
    """
    if sidecars := list_raster_sidecars(job.output):
        raise EdgekitError(
            f"{sidecars[0]} belongs to an earlier {job.output.name}, and a GIS would show it in "
            "place of the new prediction. Delete it, or choose another output."
        )
    with ExitStack() as stack:
        path = get_file_path(job.photo)
        scene = stack.enter_context(Scene(path)) if detect_driver(path) else None
        grid, graph_options = None, style.graph
        if style.format == "geojson":
            scene = scene or Scene(path)  # This raises the error for an unsupported file.
            grid = MapGrid.from_scene(scene, "--format geojson")
        margin = _REGION_MARGIN if style.regions or graph_options else _LINE_MARGIN
        if grid and graph_options:
            graph_options = replace(graph_options, pixel_size=grid.measure_pixel_size(), unit="m")
            reach = graph_options.max_gap + 2 * graph_options.min_branch_length
            margin += math.ceil(reach / graph_options.pixel_size)
        if scene:
            stack.enter_context(limit_block_cache(scene))

        def create_temporary_directory() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgekit-")))

        if scene and _is_read_by_windows(job.photo, scene):
            open_scenes = partial(_open_scene_predictor, predictor, job, scene, stack)
            scene_predictor = predictor.reader.read_with_extra_files(scene.path, open_scenes)
            size = scene.size
            if margin > _MAX_MARGIN and len(scene_predictor.windows) > 1:
                raise EdgekitError(
                    f"In {path}, --max-gap plus twice --min-branch-length is "
                    f"{margin - _REGION_MARGIN:,} pixels, over the limit of "
                    f"{_MAX_MARGIN - _REGION_MARGIN:,}. Both are in meters. Lower them."
                )
            if grid or lines or style.regions:
                directory = create_temporary_directory()
                predictions = scene_predictor.predict_with_margin(
                    margin, postprocessor.raw, directory
                )
            else:
                predictions = scene_predictor.predict_windows()
        else:
            prediction = predictor.predict_image(job.photo)
            height, width = prediction.source.size
            size = height, width
            box = slice(0, height), slice(0, width)
            predictions = iter([(Window(box, box), prediction)])
            if scene and scene.is_georeferenced and size != scene.size:
                raise EdgekitError(f"The map of {job.photo} would not have its file's pixel grid.")

        output = stack.enter_context(write_with_trailer(job.output))
        if grid and style.regions:
            from edgekit.inference.scenes.regions import iterate_region_features

            features = iterate_region_features(predictions, postprocessor, grid)
            write_features(output, features, grid.crs)
        elif grid:
            from edgekit.inference.scenes.line_features import iterate_line_features

            features = iterate_line_features(predictions, postprocessor, grid, graph_options)
            write_features(output, features, grid.crs)
        else:
            if style.regions:
                from edgekit.inference.scenes.regions import iterate_region_windows

                directory = create_temporary_directory()
                rasters = iterate_region_windows(predictions, postprocessor, directory)
            else:
                rasters = _iterate_map_windows(predictions, postprocessor, lines)
            georeferencing = get_georeferencing(scene) if scene else {}
            write_geotiff(output, size, rasters, georeferencing, predictor.class_names)


def _is_read_by_windows(file: ImageFile, scene: Scene) -> bool:
    """An ordinary image is read as for a PNG output, with its orientation and working size."""
    needs_gdal = (
        scene.dataset.driver.startswith(("VRT", "JP2")) or math.prod(scene.size) > MAX_PIXELS
    )
    return isinstance(file, Path) and (scene.is_georeferenced or needs_gdal)


def _open_scene_predictor(
    predictor: Predictor, job: Job, scene: Scene, stack: ExitStack, extra_files: Sequence[ImageFile]
) -> ScenePredictor:
    scenes = [scene, *(stack.enter_context(Scene(get_file_path(file))) for file in extra_files)]
    input_paths = [file for source in scenes for file in list_scene_files(source.path)]
    check_inputs_preserved([job], input_paths)
    return ScenePredictor(predictor, scenes)


def _iterate_map_windows(
    predictions: WindowPredictions, postprocessor: PostProcessor, lines: bool
) -> Iterator[RasterWindow]:
    for window, prediction in predictions:
        core, valid = window.core_in_box, prediction.source.valid
        values = render_map(prediction, postprocessor, lines)[..., *core]
        yield RasterWindow(window.core, values, None if valid is None else valid[core])
