"""`edgekit compare`: several stored results, or models, in one table and one plot."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgekit._utils.console import stderr_console, stdout_console
from edgekit._utils.paths import expand_path
from edgekit.cli.arguments import AsJson, OverwriteResults
from edgekit.errors import EdgekitError


def run_command(
    results: Annotated[
        list[str],
        Argument(
            help="Directories from `eval --out`, `test --out`, `train` or `sweep`, or with the "
            "MATLAB toolbox's text files. With --data, models instead."
        ),
    ],
    datasets: Annotated[
        list[str] | None,
        Option(
            "--data",
            metavar="NAME=ROOT",
            help="Score the models on this data set, and print one table with a column for each "
            "--data. Results are stored under --out, and reused while they are current.",
        ),
    ] = None,
    protocol: Annotated[
        str | None, Option(help="The protocol to compare. Default: all that the results share.")
    ] = None,
    mixed: Annotated[
        bool, Option("--mixed", help="Print one table, with a row for each result and protocol.")
    ] = False,
    baseline: Annotated[
        str | None, Option(help="The row that differences refer to. Default: the first.")
    ] = None,
    names: Annotated[
        list[str] | None, Option("--name", help="A result's name. Repeat it for each, in order.")
    ] = None,
    output_directory: Annotated[
        Path | None,
        Option("--out", help="Write Markdown and LaTeX tables and the plot to this directory."),
    ] = None,
    label_directory: Annotated[
        Path | None,
        Option("--labels", help="The label directory, for annotator agreement and for --show."),
    ] = None,
    cost: Annotated[
        bool, Option("--cost", help="Add the columns of `edgekit profile` for each run or model.")
    ] = False,
    example_names: Annotated[
        list[str] | None,
        Option("--show", help="The name of an image to show for every method. Repeatable."),
    ] = None,
    image_directory: Annotated[
        Path | None, Option("--images", help="The image directory, for --show.")
    ] = None,
    prediction_directories: Annotated[
        list[Path] | None,
        Option("--maps", help="For --show: the predictions of each result that is not a run."),
    ] = None,
    device: Annotated[
        str | None, Option(help="For --data: cpu, cuda, cuda:1 or mps. The default prefers a GPU.")
    ] = None,
    overwrite: OverwriteResults = False,
    as_json: AsJson = False,
) -> None:
    """Compare stored results, or models on several data sets, with confidence intervals."""
    for option, value, required_option, required_value in (
        ("--show", example_names, "--out", output_directory),
        ("--show", example_names, "--images", image_directory),
        ("--images", image_directory, "--show", example_names),
        ("--maps", prediction_directories, "--show", example_names),
        ("--data", datasets, "--out", output_directory),
        ("--device", device, "--data", datasets),
        ("--overwrite", overwrite, "--out", output_directory),
    ):
        if value and not required_value:
            raise EdgekitError(f"{option} requires {required_option}. Add it, or omit {option}.")
    if datasets and output_directory:
        from edgekit.cli.compare_models import compare_models

        result_options = {
            "--mixed": mixed,
            "--baseline": baseline,
            "--labels": label_directory,
            "--show": example_names,
        }
        if unsupported := [option for option, value in result_options.items() if value]:
            raise EdgekitError(
                f"{unsupported[0]} does not apply with --data. Omit it, and then compare the "
                f"stored results of one data set: edgekit compare {output_directory}/DATASET/*"
            )
        compare_models(
            results,
            datasets,
            expand_path(output_directory),
            names=names,
            protocol=protocol,
            device=device or "auto",
            cost=cost,
            overwrite=overwrite,
            as_json=as_json,
        )
        return

    from edgekit.reports.comparison import compare

    if output_directory:
        from edgekit.reports.outputs import open_comparison_directory, write_comparison

        output_directory = expand_path(output_directory)
        open_comparison_directory(output_directory, overwrite).check()

    comparison = compare(results, protocol, names)
    figure = None
    if label_directory or cost or example_names:
        from edgekit.cli import compare_extras

        labels = (
            compare_extras.LabelSet(label_directory, comparison, image_directory)
            if label_directory
            else None
        )
        if example_names and image_directory:
            figure = compare_extras.render_examples(
                comparison, example_names, image_directory, prediction_directories or (), labels
            )
        agreement = labels.compute_agreement() if labels else None
        if labels and not agreement and not example_names:
            raise EdgekitError(
                f"--labels {label_directory} gives no annotator agreement, which requires edge or "
                "skeleton labels from several annotators. Omit --labels, or add --show."
            )
        costs = compare_extras.measure_costs(comparison) if cost else {}
        comparison = replace(comparison, annotator_agreement=agreement, costs=costs)
    comparison = replace(comparison.merge_protocols() if mixed else comparison, baseline=baseline)

    if as_json:
        print(json.dumps(comparison.as_json(), indent=2))
    else:
        for table in comparison.build_tables():
            stdout_console.print(table, "")
    if output_directory:
        write_comparison(output_directory, comparison, overwrite, figure)
        stderr_console.print(f"Wrote the tables and the plot to {output_directory}.")
