"""`edgekit eval`: score a directory of predictions against labels."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgekit._utils.console import stderr_console, stdout_console
from edgekit._utils.paths import expand_path
from edgekit.cli.arguments import AsJson, OverwriteResults
from edgekit.config.tolerance import PRE_SEAL_TOLERANCE
from edgekit.errors import EdgekitError


def run_command(
    predictions: Annotated[
        Path, Argument(help="A directory or pattern of predictions: images, .npy or .mat files.")
    ],
    labels: Annotated[
        Path,
        Argument(
            help="A directory of labels with the same names, a pattern with <name>, or a COCO file."
        ),
    ],
    task: Annotated[
        str | None, Option(help="edge (the default), mask, saliency or skeleton.")
    ] = None,
    protocol: Annotated[
        str | None,
        Option(
            help="standard (NMS, then thinning), suppressed (thinning only) or crisp (neither). "
            "Default: standard and crisp. For saliency: standard or unstretched. For sbd and "
            "cityscapes also raw or pre-seal."
        ),
    ] = None,
    tolerance: Annotated[
        str | None,
        Option(
            help="The matching radius, in pixels (2px) or as a fraction of the diagonal. "
            "Default: 0.0075 for edges and 0.01 for skeletons."
        ),
    ] = None,
    encoding: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE",
            help="How label values are decoded, such as ignore=255. The keys are kind, classes, "
            "ignore, invert, field, regions, threshold and annotators. Repeatable.",
        ),
    ] = None,
    class_names: Annotated[
        str | None,
        Option(
            metavar="1:road,2:river",
            help="Score a directory for each class, with these label values or class names.",
        ),
    ] = None,
    mask: Annotated[
        Path | None,
        Option(help="A directory or pattern of masks. Pixels outside them are not scored."),
    ] = None,
    nodata: Annotated[
        str | None,
        Option(help="How to score NaN or nodata pixels in predictions: ignore or zero."),
    ] = None,
    dataset: Annotated[
        str | None,
        Option(help="Use the settings of this data set, such as nyudv2, sbd or cityscapes."),
    ] = None,
    thresholds: Annotated[
        int | None,
        Option(help="The number of thresholds. Default: 99 for edges and 100 for skeletons."),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(help="For masks: the probability at which predictions are binarized. Default: 0.5."),
    ] = None,
    regions: Annotated[
        bool, Option("--regions", help="Score closed regions. The predictions are label images.")
    ] = False,
    level: Annotated[
        str | None,
        Option(metavar="0.3|best", help="With --regions: segment boundary maps at this level."),
    ] = None,
    workers: Annotated[
        int | None,
        Option(min=1, help="The number of threads. Default: one per core, or one for tiny maps."),
    ] = None,
    subset: Annotated[
        bool, Option("--subset", help="Score only the images that have a prediction and a label.")
    ] = False,
    resize: Annotated[
        bool, Option("--resize", help="Resize each prediction to its label's size, bilinearly.")
    ] = False,
    invert: Annotated[
        bool | None,
        Option("--invert/--no-invert", help="Whether the predictions are dark on white."),
    ] = None,
    output_directory: Annotated[
        Path | None,
        Option("--out", help="Write scores, tables, the curve and a report to this directory."),
    ] = None,
    overwrite: OverwriteResults = False,
    as_json: AsJson = False,
) -> None:
    """Score a directory of predictions against a directory of labels."""
    from edgekit.cli.evaluate_classes import list_cases
    from edgekit.labels import Encoding
    from edgekit.reports.tables import build_score_table
    from edgekit.scoring.evaluation import evaluate
    from edgekit.scoring.settings import ScoreSettings

    if overwrite and not output_directory:
        raise EdgekitError("--overwrite has no effect without --out. Add --out, or omit it.")
    if regions:
        from edgekit.cli.evaluate_regions import score_regions

        unused_options = {
            "--task": task,
            "--protocol": protocol,
            "--tolerance": tolerance,
            "--nodata": nodata,
            "--dataset": dataset,
            "--class-names": class_names,
            "--thresholds": thresholds,
            "--threshold": threshold,
            "--resize": resize or None,
        }
        if names := [name for name, value in unused_options.items() if value is not None]:
            raise EdgekitError(f"--regions cannot be combined with {', '.join(names)}.")
        score_regions(
            predictions,
            labels,
            level,
            output_directory,
            overwrite,
            as_json,
            subset=subset,
            invert=invert,
            encoding=Encoding.parse(encoding or ()),
            mask=mask,
            workers=workers,
        )
        return
    if level is not None:
        raise EdgekitError("--level is for closed regions. Add --regions, or omit it.")
    preset_tolerance = None
    if dataset:
        from edgekit.datasets.factory import get_preset

        task, preset_tolerance = get_preset(task, dataset)
    task = task or "edge"
    if protocol == "pre-seal":
        preset_tolerance = PRE_SEAL_TOLERANCE
    # Validate the settings before any file is read.
    settings = ScoreSettings.create(
        task,
        None if protocol is None else [protocol],
        preset_tolerance if tolerance is None else tolerance,
        thresholds,
        threshold,
    )
    if output_directory:
        from edgekit.reports import outputs

        output_directory = expand_path(output_directory)
        if output_directory.resolve().is_relative_to(expand_path(labels).resolve()):
            raise EdgekitError(
                f"--out {output_directory} is inside the label directory, where the plot would be "
                "read as a label. Choose another directory."
            )
        outputs.open_result_directory(output_directory, overwrite).check()
    class_setting = [] if class_names is None else [f"class_names={class_names}"]
    cases = list_cases(
        predictions,
        labels,
        settings,
        dataset,
        Encoding.parse([*(encoding or ()), *class_setting]),
        mask,
        subset=subset,
        resize=resize,
        invert=invert,
        nodata=nodata,
    )
    result = evaluate(
        cases,
        task,
        settings.tolerance,
        protocols=settings.protocols,
        thresholds=settings.thresholds,
        threshold=settings.threshold,
        workers=workers,
        total=len(cases),
    )
    if settings.is_thin and not result.rows["label_pixels"].any():
        raise EdgekitError(
            f"No label in {labels} has a labeled pixel outside the ignored ones, so recall is "
            "undefined. Check the label files, --encoding and --mask."
        )
    # The scores are printed first, so that a write error does not lose them.
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        stdout_console.print(build_score_table(result))
    if output_directory:
        outputs.write_result(output_directory, result, cases, predictions.resolve().name, overwrite)
        report_path = output_directory / outputs.REPORT_FILE
        stderr_console.print(f"Open {report_path} to see the curve and the worst images.")
