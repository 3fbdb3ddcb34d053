"""`edgekit predict`: write the maps, polylines, graphs or regions of image files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from edgekit._utils.allocator import tune_allocator
from edgekit._utils.console import stderr_console, track_progress
from edgekit._utils.lazy import pause_garbage_collection
from edgekit.cli.arguments import MODEL_HELP, Device, ModelOverrides
from edgekit.cli.inference_arguments import DeviceCount, PrecisionName, parse_numbers
from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from edgekit.inference.formats import Style
    from edgekit.inference.planning import Job
    from edgekit.inference.sharding import Shard


def run_command(
    inputs: Annotated[list[Path], Argument(help="Images, clips or directories.", readable=False)],
    out: Annotated[Path, Option(help="The output directory. Subdirectories are mirrored.")],
    model: Annotated[str, Option(help=f"{MODEL_HELP}, or an exported .onnx file.")] = "default",
    lines: Annotated[
        bool, Option("--lines", help="Write connected lines, one pixel wide, instead of the map.")
    ] = False,
    binary: Annotated[
        bool, Option("--binary", help="Binarize the map at the model's threshold.")
    ] = False,
    raw: Annotated[bool, Option("--raw", help="Use the detector's map, without the head.")] = False,
    nms: Annotated[
        bool, Option("--nms", help="Thin a thick map by non-maximum suppression.")
    ] = False,
    threshold: Annotated[
        float | None, Option(help="Binarize at this probability instead of the model's threshold.")
    ] = None,
    format: Annotated[
        Literal["png", "svg", "json", "csv", "tif", "geojson"],
        Option(
            help="svg and json contain traced polylines, and csv one row for each branch. tif and "
            "geojson keep a scene's map coordinates, and read it by windows."
        ),
    ] = "png",
    graph: Annotated[
        bool, Option("--graph", help="Write nodes and branches: as json, or drawn on the image.")
    ] = False,
    pixel_size: Annotated[
        str | None, Option(metavar="0.2mm", help="The side of a pixel, for a graph's measurements.")
    ] = None,
    max_gap: Annotated[
        float, Option(help="Close a graph's gaps up to this length, in the unit of --pixel-size.")
    ] = 0,
    min_branch_length: Annotated[
        float, Option(help="Prune a graph's shorter branches, in the unit of --pixel-size.")
    ] = 0,
    regions: Annotated[
        bool, Option("--regions", help="Write closed regions: a label image, or polygons.")
    ] = False,
    level: Annotated[
        float | None, Option(help="From 0 to 1, for fewer regions. Default: the model's level.")
    ] = None,
    simplify: Annotated[
        float, Option(metavar="PIXELS", help="Simplify polylines or polygons with this tolerance.")
    ] = 0,
    detail: Annotated[
        str | None,
        Option(metavar="2|native", help="Run the model at this multiple of its working size."),
    ] = None,
    overlay: Annotated[bool, Option("--overlay", help="Draw the result on the image.")] = False,
    color: Annotated[
        list[str] | None,
        Option(metavar="cyan|#00ffff", help="The overlay's color. Repeat it for each class."),
    ] = None,
    width: Annotated[
        int | None, Option(metavar="PIXELS", help="The width of the overlay's lines.")
    ] = None,
    invert: Annotated[bool, Option("--invert", help="Draw the map dark on white.")] = False,
    scales: Annotated[
        str | None, Option(metavar="0.5,1,1.5", help="Average the maps over these resize factors.")
    ] = None,
    crf: Annotated[bool | None, Option(help="Refine saliency with the dense CRF.")] = None,
    max_side: Annotated[
        int | None, Option(help="Downscale longer images, and so their maps, to this many pixels.")
    ] = None,
    tile: Annotated[
        int | None, Option(help="The side of a large image's tiles. Smaller ones use less memory.")
    ] = None,
    bands: Annotated[
        str | None,
        Option(metavar="4,3,2", help="The bands to read, counted from 1. Default: the model's."),
    ] = None,
    extra_bands: Annotated[
        list[str] | None,
        Option(
            metavar="depth/<name>.png", help="The files with further bands. It may be repeated."
        ),
    ] = None,
    sensor_range: Annotated[
        str | None,
        Option(
            metavar="LOW,HIGH",
            help="Black and white in images over 8 bits: for all bands, or each.",
        ),
    ] = None,
    device: Device = "auto",
    device_count: DeviceCount = None,
    precision: PrecisionName = "auto",
    overrides: ModelOverrides = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace files that you wrote or edited.")
    ] = False,
) -> None:
    """Detect the edges, skeletons or salient regions of images and clips."""
    with pause_garbage_collection():
        from edgekit.geometry.graph_options import GraphOptions
        from edgekit.inference.formats import Style
        from edgekit.inference.sharding import run_sharded
        from edgekit.inference.writing import check_failure_count

    if format == "geojson" and pixel_size is not None:
        raise EdgekitError(
            "GeoJSON is measured in meters from the scene's grid. Omit --pixel-size."
        )
    graph_options = None
    if graph or format == "csv":
        pixel_size = "1" if pixel_size is None else pixel_size
        graph_options = GraphOptions.parse(pixel_size, max_gap, min_branch_length)
    elif pixel_size is not None or max_gap or min_branch_length:
        raise EdgekitError(
            "--pixel-size, --max-gap and --min-branch-length are for graphs. Add --format csv or "
            "--graph."
        )
    predict_shard = partial(
        _predict_shard,
        inputs=inputs,
        output_directory=out,
        style=Style(format, overlay, invert, graph_options, regions, color or None, width),
        overwrite=overwrite,
        binary=binary,
        load_options={
            "name_or_path": model,
            "scales": parse_numbers(scales, float, "--scales", "0.5,1,1.5"),
            "crf": crf,
            "tile": tile,
            "max_side": max_side,
            "detail": _parse_detail(detail),
            "bands": parse_numbers(bands, int, "--bands", "4,3,2"),
            "sensor_range": parse_numbers(sensor_range, float, "--sensor-range", "0,4095"),
            "extra_bands": extra_bands,
            "precision": precision,
            "overrides": overrides or (),
        },
        output_options={
            "raw": raw,
            "nms": nms,
            "threshold": threshold,
            "lines": lines,
            "simplify": simplify,
            "level": level,
        },
    )
    if summary := run_sharded(predict_shard, device, device_count):
        jobs, failure_count = summary
        check_failure_count(failure_count, len(jobs))
        outputs = [path for job in jobs for path in job.files]
        written = outputs[0] if len(outputs) == 1 else f"{len(outputs)} files to {out}"
        stderr_console.print(f"Wrote {written}")


def _predict_shard(
    shard: "Shard",
    inputs: Sequence[Path],
    output_directory: Path,
    style: "Style",
    overwrite: bool,
    binary: bool,
    load_options: Mapping[str, Any],
    output_options: Mapping[str, Any],
) -> tuple[list["Job"], int] | None:
    """Write this rank's files. On rank 0, return all jobs and the number of failures."""
    from edgekit.inference.class_outputs import has_class_outputs, plan_class_outputs
    from edgekit.inference.loading import load
    from edgekit.inference.planning import check_inputs_preserved, plan
    from edgekit.inference.writing import FailedInputsError, write_predictions

    if not shard.is_main:  # A worker process does not run `main`.
        tune_allocator()
    with pause_garbage_collection():
        # Planning comes first, so that a wrong path fails before a slow model is loaded.
        all_jobs = shard.compute_once(partial(plan, inputs, output_directory, style, overwrite))
        predictor = load(device=shard.device, **load_options)
    if finder := predictor.reader.finder:
        images = set(finder.exclude_extra_files([job.photo for job in all_jobs]))
        all_jobs = [job for job in all_jobs if job.photo in images]
    if has_class_outputs(predictor.config, style):
        arguments = all_jobs, output_directory, predictor.config, style, overwrite
        all_jobs = shard.compute_once(partial(plan_class_outputs, *arguments))
    if finder:
        check_inputs_preserved(all_jobs, finder.find_extra_paths([job.photo for job in all_jobs]))
    options = dict(output_options)
    if binary and options["threshold"] is None:
        options["threshold"] = predictor.config.get_class_thresholds(options["raw"])

    jobs, written_count = shard.select_items(all_jobs), 0
    written_jobs = write_predictions(predictor, jobs, style, show_progress=shard.is_main, **options)
    if shard.is_main:
        written_jobs = track_progress(written_jobs, len(jobs), "Predicting")
    with suppress(FailedInputsError):  # Raising it here would interrupt the other ranks.
        for _ in written_jobs:
            written_count += 1
    failure_count = len(all_jobs) - sum(shard.all_gather(written_count))
    return (all_jobs, failure_count) if shard.is_main else None


def _parse_detail(text: str | None) -> float | str | None:
    try:
        return text if text is None or text == "native" else float(text)
    except ValueError:
        message = f"Expected a factor or 'native', got {text!r}."
        raise BadParameter(message, param_hint="--detail") from None
