"""The text files of the MATLAB edge toolbox, which existing plotting scripts read."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from edgekit.errors import EdgekitError
from edgekit.io.files import read_text
from edgekit.scoring import curves
from edgekit.scoring.boundary import BoundaryScorer
from edgekit.scoring.result import Result
from edgekit.scoring.scorer import FloatArray, compute_f_measure

DEFAULT_PREFIX = "eval"
SUMMARY_SUFFIX = "_bdry.txt"
_MAX_FILE_BYTES = 64 << 20


def get_file_names(prefix: str = DEFAULT_PREFIX) -> tuple[str, str, str]:
    """Return the names of the summary, the per-threshold table and the per-image table."""
    return f"{prefix}{SUMMARY_SUFFIX}", f"{prefix}_bdry_thr.txt", f"{prefix}_bdry_img.txt"


def find_published_summaries(directory: Path) -> dict[str, Path]:
    """Return the `NAME_bdry.txt` files in `directory` by NAME.

    A directory with `eval_bdry.txt` holds a single result, and gives an empty dictionary.
    """
    paths = sorted(directory.glob(f"[!.]*{SUMMARY_SUFFIX}"))
    summaries = {path.name.removesuffix(SUMMARY_SUFFIX): path for path in paths}
    return {} if DEFAULT_PREFIX in summaries else summaries


def render_toolbox_files(result: Result) -> dict[str, str]:
    """Return the toolbox files' text by file name, for each protocol of a boundary benchmark.

    The first protocol's files have the prefix "eval", and the others' their protocol's name. The
    format has no place for classes, so a result with classes has no files.
    """
    files: dict[str, str] = {}
    if result.settings.class_names:
        return files
    for protocol, scorer in result.settings.scorers.items():
        if isinstance(scorer, BoundaryScorer):
            names = get_file_names(protocol if files else DEFAULT_PREFIX)
            files |= zip(names, map(_format_table, _build_tables(result, scorer)), strict=True)
    return files


def _build_tables(result: Result, scorer: BoundaryScorer) -> list[Iterable[Sequence[float]]]:
    totals, scores = result.totals[scorer.protocol], result.scores(scorer.protocol)
    counts, ois_counts = scorer.split_totals(totals)
    summary = [
        *curves.find_best_point(counts),
        *map(float, curves.compute_recall_precision(ois_counts)),
        scores["ois"],
        scores["ap"],
    ]
    thresholds, recall, precision = scorer.curve(totals)
    per_threshold = np.column_stack(
        [thresholds, recall, precision, compute_f_measure(recall, precision)]
    )
    image_numbers = np.arange(1, len(result.rows) + 1)
    per_image = np.column_stack([image_numbers, *scorer.compute_image_scores(result.rows).values()])
    return [[summary], per_threshold[curves.find_unique_recalls(recall)[::-1]], per_image]


def _format_table(table: Iterable[Sequence[float]]) -> str:
    return "".join(" ".join(f"{value:10g}" for value in row) + "\n" for row in table)


def read_summary(path: Path) -> tuple[dict[str, float], tuple[float, float]]:
    """Read a `NAME_bdry.txt` file.

    Returns:
        ODS, OIS and AP by key, and the recall and precision at ODS.

    Raises:
        EdgekitError: The file is not one row of 7 or 8 numbers.
    """
    table = _read_table(path, 7)
    if len(table) != 1:
        raise EdgekitError(f"{path} has {len(table)} rows, but a toolbox summary has one.")
    recall, precision, ods, _, _, ois, ap = table[0].tolist()
    return {"ods": ods, "ois": ois, "ap": ap}, (recall, precision)


def read_curve(path: Path) -> tuple[FloatArray, FloatArray]:
    """Return the recall and precision columns of a `NAME_bdry_thr.txt` file."""
    recall, precision, _ = _read_table(path, 3).T
    return recall, precision


def count_images(path: Path) -> int:
    """Return the number of rows in a `NAME_bdry_img.txt` file."""
    return len(_read_table(path, 4))


def _read_table(path: Path, column_count: int) -> FloatArray:
    """Read the last `column_count` columns. Some published files omit the one before them."""
    rows = []
    for line_number, line in enumerate(read_text(path, _MAX_FILE_BYTES).splitlines(), start=1):
        try:
            values = [float(token) for token in line.split()]
        except ValueError:
            values = [np.nan]
        if not values:
            continue
        if len(values) - column_count not in (0, 1) or not np.isfinite(values).all():
            raise EdgekitError(
                f"{path}, line {line_number}: expected {column_count + 1} numbers separated by "
                f"whitespace, as the toolbox writes them, got {line[:80]!r}."
            )
        rows.append(values[-column_count:])
    if not rows:
        raise EdgekitError(f"{path} is empty. Copy it again.")
    return np.array(rows)
