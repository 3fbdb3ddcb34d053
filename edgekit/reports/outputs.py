"""The output files of `eval --out`, `test --out` and `compare --out`."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from edgekit.config.tasks import TASKS
from edgekit.io.csv_cells import escape_formula
from edgekit.io.result_directory import ResultDirectory
from edgekit.reports import toolbox
from edgekit.reports.comparison import Comparison
from edgekit.reports.html_report import render_html_report
from edgekit.reports.plot import PlotSeries, render_plots
from edgekit.reports.stored_results import ProtocolSummary, summarize_result
from edgekit.scoring.class_result import ClassResult
from edgekit.scoring.evaluation import Case
from edgekit.scoring.result import PLOT_STEM, SCORES_FILE, Result, get_counts_path
from edgekit.scoring.scorer import compute_f_measure
from edgekit.scoring.settings import ScoreSettings

type _Table = tuple[list[str], Iterable[Sequence[Any]]]
"""A header, and rows that each consist of a name followed by numbers."""

REPORT_FILE = "report.html"
INPUTS_FILE = "inputs.json"
"""The digest of the model and the data of a result, by which `compare --data` reuses it."""
_EXAMPLES_FILE = "examples.png"
_PER_IMAGE_FILE = "per_image.csv"
_PER_THRESHOLD_FILE = "per_threshold.csv"
_RESULT_FILES = (
    REPORT_FILE,
    INPUTS_FILE,
    SCORES_FILE,
    get_counts_path(Path(SCORES_FILE)).name,
    _PER_IMAGE_FILE,
    _PER_THRESHOLD_FILE,
    f"{PLOT_STEM}.png",
    f"{PLOT_STEM}.pdf",
    *(
        name
        for prefix in (toolbox.DEFAULT_PREFIX, *TASKS["edge"].protocols)
        for name in toolbox.get_file_names(prefix)
    ),
)
_COMPARISON_FILES = (
    *(f"comparison.{suffix}" for suffix in ("md", "tex", "json", "png", "pdf")),
    _EXAMPLES_FILE,
)


def open_result_directory(path: Path, overwrite: bool = False) -> ResultDirectory:
    """Return the directory that `write_result` writes, so that it can be checked in advance."""
    return ResultDirectory(path, _RESULT_FILES, overwrite)


def open_comparison_directory(path: Path, overwrite: bool = False) -> ResultDirectory:
    """Return the directory that `write_comparison` writes, so that it can be checked in advance."""
    return ResultDirectory(path, _COMPARISON_FILES, overwrite)


def write_result(
    directory: Path, result: Result, cases: Sequence[Case], title: str, overwrite: bool = False
) -> None:
    """Write a result's scores, CSV tables, plots, toolbox files and HTML report.

    Args:
        directory: The output directory.
        result: The result.
        cases: The scored cases, of which the worst are read again for the report. If it is empty,
            the report shows no images.
        title: The title of the report and the plot.
        overwrite: Also replace files that edgekit did not write, or that were edited since.

    Raises:
        EdgekitError: `directory` is not writable, or holds such a file without `overwrite`.
    """
    settings = result.settings
    plot_title = f"{title}{'' if result.is_clean else ' (NOT CLEAN)'}\n{result.describe_settings()}"
    plots = render_plots(_make_panels(result, plot_title), settings.beta_squared)
    files: dict[str, str | bytes] = {
        _PER_IMAGE_FILE: _render_csv(result, _build_per_image_table),
        _PER_THRESHOLD_FILE: _render_csv(result, _build_per_threshold_table),
        REPORT_FILE: render_html_report(result, cases, title, plots["png"]),
        **{f"{PLOT_STEM}.{suffix}": content for suffix, content in plots.items()},
        **toolbox.render_toolbox_files(result),
        **result.render_files(),
    }
    open_result_directory(directory, overwrite).write(files)


def write_comparison(
    directory: Path, comparison: Comparison, overwrite: bool = False, figure: bytes | None = None
) -> None:
    """Write a comparison as Markdown, LaTeX, JSON and plots.

    Args:
        directory: The output directory.
        comparison: The comparison.
        overwrite: Also replace files that edgekit did not write, or that were edited since.
        figure: The contents of examples.png, if there is one.

    Raises:
        EdgekitError: `directory` is not writable, or holds such a file without `overwrite`.
    """
    settings, tables = comparison.settings, comparison.build_tables()
    panels = {
        comparison.format_title(protocol).replace(": ", "\n"): [
            _make_series(
                comparison.format_method_name(name), method.compute_mean_summary(protocol), settings
            )
            for name, method in comparison.methods.items()
        ]
        for protocol in comparison.protocols
    }
    contents_by_suffix: dict[str, str | bytes] = {
        "md": "\n".join(table.to_markdown() for table in tables),
        "tex": "\n".join(table.to_latex() for table in tables),
        "json": f"{json.dumps(comparison.as_json(), indent=2)}\n",
        **render_plots(panels, settings.beta_squared, comparison.annotator_agreement),
    }
    files = {f"comparison.{suffix}": content for suffix, content in contents_by_suffix.items()}
    if figure:
        files[_EXAMPLES_FILE] = figure
    open_comparison_directory(directory, overwrite).write(files)


def _make_panels(result: Result, title: str) -> dict[str, list[PlotSeries]]:
    """Return one panel with each protocol's curve, or for classes a panel for each protocol."""
    settings, summaries = result.settings, summarize_result(result).summaries
    if not isinstance(result, ClassResult):
        return {
            title: [_make_series(name, summary, settings) for name, summary in summaries.items()]
        }
    summaries_by_class = {"mean of the classes": summaries} | {
        name: summarize_result(class_result).summaries
        for name, class_result in result.labeled_results.items()
    }
    return {
        f"{protocol}: {title}": [
            _make_series(name, class_summaries[protocol], settings)
            for name, class_summaries in summaries_by_class.items()
        ]
        for protocol in settings.protocols
    }


def _make_series(name: str, summary: ProtocolSummary, settings: ScoreSettings) -> PlotSeries:
    score = summary.scores[settings.primary_metric]
    return PlotSeries(name, score, summary.curve, summary.best_point)


def _build_per_image_table(result: Result) -> _Table:
    columns: dict[str, Iterable[float]] = {}
    for protocol, scorer in result.settings.scorers.items():
        prefix = f"{protocol}_" if result.settings.is_thin else ""
        image_scores = scorer.compute_image_scores(result.rows)
        columns |= {prefix + key: values for key, values in image_scores.items()}
    if result.settings.is_thin:
        columns["ac"] = result.rows["ac"]
    return ["image", *columns], zip(result.names, *columns.values(), strict=True)


def _build_per_threshold_table(result: Result) -> _Table:
    rows = []
    for protocol, scorer in result.settings.scorers.items():
        thresholds, recall, precision = scorer.curve(result.totals[protocol])
        f_measure = compute_f_measure(recall, precision, scorer.beta_squared)
        points = zip(thresholds, recall, precision, f_measure, strict=True)
        rows += [(protocol, *point) for point in points]
    return ["protocol", "threshold", "recall", "precision", "f"], rows


def _render_csv(result: Result, build_table: Callable[[Result], _Table]) -> str:
    """Render the table of `result`, or those of all its classes behind a `class` column."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    results = result.class_results if isinstance(result, ClassResult) else {"": result}
    for class_name, class_result in results.items():
        header, rows = build_table(class_result)
        class_cells = [escape_formula(class_name)] if class_name else []
        if not buffer.tell():
            writer.writerow(["class"] * len(class_cells) + header)
        for name, *numbers in rows:
            writer.writerow([*class_cells, escape_formula(name), *(f"{x:.6f}" for x in numbers)])
    return buffer.getvalue()
