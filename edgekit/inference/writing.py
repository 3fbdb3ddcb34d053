"""Predicting image files, with reading and writing overlapped with inference."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.images import convert_to_display, format_page_name, get_file_path, read_image_size
from edgekit.inference.batching import create_io_map
from edgekit.inference.class_outputs import has_class_outputs, write_class_list
from edgekit.inference.formats import Style
from edgekit.inference.planning import Job
from edgekit.inference.postprocessing import PostProcessor, Thresholds
from edgekit.inference.prediction import Prediction, PreprocessedImage
from edgekit.inference.predictor import Predictor
from edgekit.inference.rendering import render_map, render_overlay
from edgekit.io.files import write_atomically
from edgekit.io.video_files import is_clip

log = logging.getLogger(__name__)


class FailedInputsError(EdgekitError):
    """Some inputs could not be predicted. The predictions of the others were written."""


def write_predictions(
    predictor: Predictor,
    jobs: Sequence[Job],
    style: Style,
    *,
    raw: bool = False,
    nms: bool = False,
    threshold: Thresholds | None = None,
    lines: bool = False,
    simplify: float = 0,
    level: float | None = None,
    show_progress: bool = False,
) -> Iterator[Job]:
    """Predict each job's image or clip, and write its output file atomically.

    Args:
        predictor: The model.
        jobs: The result of `plan`, and for several classes then of `plan_class_outputs`.
        style: The output format.
        raw: As in a call of `predictor`.
        nms: As in a call of `predictor`.
        threshold: As in a call of `predictor`.
        lines: Write the result of `predictor.lines` instead of the map.
        simplify: As in `predictor.trace`.
        level: As in `predictor.segment_regions`.
        show_progress: Show a progress bar for each clip, if standard error is a terminal.

    Yields:
        Each job, once its file is written. Clips come after the images.

    Raises:
        FailedInputsError: At the end, if any input failed. Each error is logged, and its input
            skipped.
        EdgekitError: If an option is invalid, or `jobs` have no output for each class.
    """
    postprocessor = create_output_postprocessor(
        predictor, style, raw, nms, threshold, lines, simplify, level
    )
    if jobs and has_class_outputs(predictor.config, style):
        write_class_list(jobs[0], predictor.config)
    image_jobs = [job for job in jobs if not is_clip(job.photo)]
    clip_jobs = [job for job in jobs if is_clip(job.photo)]
    write_images = _write_scenes if style.is_geospatial else _write_images
    write_clip = partial(_write_clip, predictor, style, postprocessor, lines, show_progress)
    written_count = 0
    for job in chain(
        write_images(predictor, image_jobs, style, postprocessor, lines),
        _write_sequentially(write_clip, clip_jobs),
    ):
        written_count += 1
        yield job
    check_failure_count(len(jobs) - written_count, len(jobs))


def create_output_postprocessor(
    predictor: Predictor,
    style: Style,
    raw: bool,
    nms: bool,
    threshold: Thresholds | None,
    lines: bool,
    simplify: float,
    level: float | None,
) -> PostProcessor:
    """Validate the options of `write_predictions` against each other, and against the model."""
    style.overlay_style.resolve_colors(predictor.config.num_classes)
    if style.graph:
        predictor.check_graph_support()
        if simplify or lines:
            raise EdgekitError("--simplify and --lines do not apply to a graph. Omit them.")
    if simplify and style.format in ("png", "tif"):
        raise EdgekitError("--simplify is for polylines. Add --format svg, json or geojson.")
    if style.regions:
        if nms or lines or threshold is not None:
            raise EdgekitError(
                "--nms, --lines, --binary and --threshold do not apply to regions. Omit them, and "
                "use --level to get more or fewer regions."
            )
        level = predictor.resolve_region_level(level)
        return predictor.create_region_postprocessor(level, simplify)
    if level is not None:
        raise EdgekitError("--level is for closed regions. Add --regions, or omit it.")
    return predictor.create_postprocessor(raw, nms, threshold, simplify)


def check_failure_count(failure_count: int, job_count: int) -> None:
    """Raise a `FailedInputsError` unless `failure_count` is 0."""
    if failure_count:
        message_suffix = " The others were written." if failure_count < job_count else ""
        raise FailedInputsError(
            f"{failure_count} of {job_count} inputs could not be predicted.{message_suffix}"
        )


def _write_images(
    predictor: Predictor,
    jobs: Sequence[Job],
    style: Style,
    postprocessor: PostProcessor,
    lines: bool,
) -> Iterator[Job]:
    map_concurrently = create_io_map(max(map(_count_pixels, jobs), default=0))
    pending_jobs: deque[Job] = deque()

    def read_job(job: Job) -> tuple[Job, PreprocessedImage | EdgekitError]:
        try:
            return job, predictor.preprocess(job.photo)
        except EdgekitError as error:
            return job, error

    def read_images() -> Iterator[PreprocessedImage]:
        for job, image in map_concurrently(read_job, jobs):
            if isinstance(image, EdgekitError):
                log.error("%s", image)
            else:
                pending_jobs.append(job)
                yield image

    def attach_job(prediction: Prediction) -> tuple[Prediction, Job]:
        return prediction, pending_jobs.popleft()

    def encode_output(postprocessor: PostProcessor, prediction: Prediction, job: Job) -> bytes:
        if style.graph:
            graph = postprocessor.extract_graph(prediction, style.graph)
            image_name = format_page_name(get_file_path(job.photo).name, job.photo)
            contents = style.encode_graph(
                graph, image_name, convert_to_display(prediction.source.image)
            )
        elif style.regions:
            regions = postprocessor.segment_regions(prediction)
            contents = style.encode_regions(
                regions, prediction.source.image, postprocessor.simplify
            )
        elif style.overlay:
            pixels = render_overlay(prediction, postprocessor, style.overlay_style, lines)
            contents = style.encode_image(pixels)
        elif style.format == "png":
            contents = style.encode_image(render_map(prediction, postprocessor, lines))
        else:
            polylines = postprocessor.trace_polylines(prediction)
            contents = style.encode_polylines(polylines, *prediction.source.size)
        return contents

    def write_output(result: tuple[Prediction, Job]) -> Job:
        prediction, job = result
        encode = partial(encode_output, job=job)
        if job.class_outputs:
            outputs = postprocessor.map_classes(encode, prediction)
        else:
            outputs = [encode(postprocessor, prediction)]
        for path, contents in zip(job.files, outputs, strict=True):
            with write_atomically(path) as file:
                file.write(contents)
        return job

    predictions = predictor.pipeline.predict(read_images())
    with ThreadPoolExecutor(1) as executor:
        if lines or style.graph or style.regions or style.format != "png":
            # The networks release the GIL, so numba's import can overlap the first image.
            executor.submit(import_module, "edgekit.ops.jit")
        yield from map_concurrently(write_output, map(attach_job, predictions))


def _write_scenes(
    predictor: Predictor,
    jobs: Sequence[Job],
    style: Style,
    postprocessor: PostProcessor,
    lines: bool,
) -> Iterator[Job]:
    with explain_missing_packages():
        from edgekit.inference.scenes.writing import write_scene

    return _write_sequentially(
        lambda job: write_scene(predictor, job, style, postprocessor, lines), jobs
    )


def _write_clip(
    predictor: Predictor,
    style: Style,
    postprocessor: PostProcessor,
    lines: bool,
    show_progress: bool,
    job: Job,
) -> None:
    from edgekit.inference.clips import write_clip

    def render_frame(prediction: Prediction) -> list[NDArray[np.uint8]]:
        if style.overlay:
            return [render_overlay(prediction, postprocessor, style.overlay_style, lines)]
        gray_levels = render_map(prediction, postprocessor, lines)
        planes = gray_levels.reshape(-1, *gray_levels.shape[-2:])
        return list(np.invert(planes) if style.invert else planes)

    write_clip(predictor, get_file_path(job.photo), job.files, render_frame, show_progress)


def _write_sequentially(write: Callable[[Job], None], jobs: Iterable[Job]) -> Iterator[Job]:
    """Yield each job for which `write` succeeds, and log the errors of the others."""
    for job in jobs:
        try:
            write(job)
        except EdgekitError as error:
            log.error("%s", error)
        else:
            yield job


def _count_pixels(job: Job) -> int:
    try:
        return math.prod(read_image_size(job.photo))
    except EdgekitError:  # It is reported when the image is read.
        return 0
