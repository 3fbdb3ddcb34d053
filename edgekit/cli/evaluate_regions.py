"""`edgekit eval --regions`: score closed regions."""

import json
from pathlib import Path
from typing import Any, Literal

from typer import BadParameter

from edgekit._utils.console import stderr_console, stdout_console
from edgekit._utils.paths import expand_path
from edgekit.io.result_directory import ResultDirectory
from edgekit.reports.tables import TextTable, format_score
from edgekit.scoring.region_evaluation import RegionResult, evaluate_regions
from edgekit.scoring.regions import REGION_SCORE_TITLES

_SCORES_FILE, _IMAGES_FILE = "regions.json", "regions.csv"


def score_regions(
    predictions: Path,
    labels: Path,
    level: str | None,
    output_directory: Path | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Print the scores, and write any `output_directory`. `options` go to `evaluate_regions`."""
    directory = None
    if output_directory:
        names = _SCORES_FILE, _IMAGES_FILE
        directory = ResultDirectory(expand_path(output_directory), names, overwrite)
        directory.check()
    result = evaluate_regions(predictions, labels, _parse_level(level), **options)
    print_region_result(result, as_json)
    if directory:
        scores = json.dumps(result.to_dict(), indent=2) + "\n"
        directory.write({_SCORES_FILE: scores, _IMAGES_FILE: result.to_csv()})
        stderr_console.print(f"Wrote {_SCORES_FILE} and {_IMAGES_FILE} into {directory.path}.")


def print_region_result(result: RegionResult, as_json: bool) -> None:
    """Print `result` as a table or as JSON."""
    scores = result.to_dict()
    if as_json:
        print(json.dumps(scores, indent=2))
        return
    caption = f"Regions of {len(result.names)} images"
    caption += "" if result.level is None else f", at level {result.level:g}"
    rows = [[title, format_score(scores[key])] for key, title in REGION_SCORE_TITLES.items()]
    stdout_console.print(TextTable(caption, ["score", "value"], rows))


def _parse_level(text: str | None) -> float | Literal["best"] | None:
    if text == "best":
        return "best"
    try:
        return None if text is None else float(text)
    except ValueError:
        message = f"Expected a number from 0 to 1 or 'best', got {text!r}."
        raise BadParameter(message, param_hint="--level") from None
