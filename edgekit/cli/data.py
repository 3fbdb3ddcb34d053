"""`edgekit data`: validate a recipe's data before training on it."""

import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from edgekit._utils.console import stdout_console, track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit._utils.paths import expand_path
from edgekit.cli.arguments import Overrides, RecipeName
from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from edgekit.datasets.report import DataReport, SampleStatistics
    from edgekit.reports.tables import TextTable

_CONTACT_SHEET_NAME = "contact-sheet.png"
_DEFAULT_OUTPUT_DIRECTORY = Path("runs/data")
_STATISTICS_HEADER = ("height x width", "annotators", "labelled", "ignored", "line width")


def run_command(
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Annotated[
        Path, typer.Option(help="The output directory for the contact sheet.")
    ] = _DEFAULT_OUTPUT_DIRECTORY,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Replace a contact sheet that was edited or not written by edgekit."
        ),
    ] = False,
) -> None:
    """Check a recipe's data, and draw a contact sheet of augmented samples."""
    from PIL import Image

    from edgekit.cli.contact_sheet import draw_contact_sheet
    from edgekit.config.tasks import TASKS
    from edgekit.datasets.base import SPLITS, Split
    from edgekit.datasets.recipe_data import RecipeData
    from edgekit.datasets.report import DataReport, SampleStatistics, compute_sample_statistics
    from edgekit.io.files import check_writable
    from edgekit.io.ownership import check_replaceable, write_owned_files
    from edgekit.recipe import load_recipe

    config = load_recipe(recipe, overrides or ())
    if config.data is None:
        raise EdgekitError(
            f"{recipe} has no `data` section. Add `data.name=folder data.root=DIRECTORY`."
        )
    task = TASKS[config.task]
    sheet_path = expand_path(out) / _CONTACT_SHEET_NAME
    check_writable(sheet_path.parent)
    check_replaceable([sheet_path], overwrite)
    data = RecipeData(config.data, config.task)
    splits = {split: data.sources(split) for split in SPLITS}

    compute_statistics = partial(compute_sample_statistics, is_thin=task.is_thin)
    results = {}
    for split, sources in splits.items():
        statistics = map_in_threads(compute_statistics, sources)
        results[split] = list(track_progress(statistics, len(sources), f"Reading {split}"))
    report = DataReport(results)
    dataset_names = " + ".join(section.name for section in (config.data, *config.data.extra))
    stdout_console.print(_make_summary_table(report, f"{dataset_names}, for the {task.name} task"))
    empty_split_notes = dict.fromkeys(
        data.dataset.describe_empty_split(split) for split in SPLITS if not splits[split]
    )
    for note in (*data.list_notes(), *empty_split_notes, *report.list_notes()):
        stdout_console.print(note, soft_wrap=True)

    sheet_split: Split = "train" if splits["train"] else "test"
    readable_sources = [
        source
        for source, result in zip(splits[sheet_split], results[sheet_split], strict=True)
        if isinstance(result, SampleStatistics)
    ]
    if readable_sources:
        color_count = bands.color_count if (bands := data.dataset.get_band_config()) else None
        sheet = draw_contact_sheet(readable_sources, config.data, task, config.seed, color_count)
        Image.fromarray(sheet).save(buffer := io.BytesIO(), format="PNG", compress_level=1)
        write_owned_files({sheet_path: buffer.getvalue()}, overwrite)
        stdout_console.print(f"Augmented samples are in {sheet_path}.", soft_wrap=True)
    if problems := [*report.list_problems(), *data.list_leak_problems()]:
        raise EdgekitError("\n".join(problems))
    stdout_console.print("No problems found.")


def _make_summary_table(report: "DataReport", caption: str) -> "TextTable":
    from edgekit.reports.tables import TextTable

    rows = [
        [split, str(len(results)), *_format_statistics(report.get_statistics(split))]
        for split, results in report.results.items()
    ]
    return TextTable(caption, ["split", "images", *_STATISTICS_HEADER], rows)


def _format_statistics(samples: Sequence["SampleStatistics"]) -> list[str]:
    if not samples:
        return ["-"] * len(_STATISTICS_HEADER)
    heights, widths = zip(*(sample.size for sample in samples), strict=True)
    labeled_fractions = [sample.labeled_fraction for sample in samples if sample.annotator_count]
    line_widths = [sample.line_width for sample in samples if sample.line_width]
    return [
        f"{_format_range(heights)} x {_format_range(widths)}",
        _format_range([sample.annotator_count for sample in samples]),
        f"{fmean(labeled_fractions):.1%}" if labeled_fractions else "-",
        f"{fmean(sample.ignored_fraction for sample in samples):.1%}",
        f"{fmean(line_widths):.1f} px" if line_widths else "-",
    ]


def _format_range(values: Sequence[int]) -> str:
    return f"{min(values)}-{max(values)}" if min(values) < max(values) else str(values[0])
