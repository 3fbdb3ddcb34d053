"""Score tables for the terminal, Markdown and LaTeX."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from edgekit.scoring.class_result import ClassResult
from edgekit.scoring.result import Result
from edgekit.scoring.scorer import SCORE_TITLES, UNRANKED_SCORES

_MAX_SCORE_COLUMNS = 6
_LOWER_IS_BETTER = {"mae", "component_error"}
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a row's closing \\, LaTeX would parse [, ] and * as options.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def format_score(score: float, signed: bool = False) -> str:
    """Format `score` with four decimals, or as "-" if it is NaN. `signed` always shows the sign."""
    return "-" if math.isnan(score) else format(score, "+.4f" if signed else ".4f")


@dataclass(frozen=True)
class TextTable:
    """A table of plain text, which a rich console can print. Markup in cells is escaped.

    Attributes:
        caption: The text above the table.
        header: The column titles.
        rows: The cells by row. The first cell names the row.
        bold_cells: The (row, column) indices of the cells to set in bold.
    """

    caption: str
    header: list[str]
    rows: list[list[str]]
    bold_cells: frozenset[tuple[int, int]] = frozenset()

    def transpose(self) -> "TextTable":
        """Return the table with rows and columns exchanged."""
        header, *rows = map(list, zip(self.header, *self.rows, strict=True))
        bold_cells = frozenset((column - 1, row + 1) for row, column in self.bold_cells)
        return TextTable(self.caption, header, rows, bold_cells)

    def __rich__(self) -> RenderableType:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for column, title in enumerate(self.header):
            table.add_column(Text(title), justify="right" if column else "left", overflow="fold")
        for row, cells in enumerate(self.rows):
            styles = [
                "bold" if (row, column) in self.bold_cells else "" for column in range(len(cells))
            ]
            table.add_row(*map(Text, cells, styles))
        return Group(Text(self.caption), table)

    def to_markdown(self) -> str:
        """Return the caption and a GitHub-flavored Markdown table."""
        header, *rows = self._format_cells(_escape_markdown, "**{}**")
        alignments = [":--", *["--:"] * (len(header) - 1)]
        lines = [f"| {' | '.join(cells)} |" for cells in (header, alignments, *rows)]
        return "\n".join([_escape_markdown(self.caption), "", *lines, ""])

    def to_latex(self) -> str:
        """Return a `tabular` environment, which requires the booktabs package."""
        header, *rows = (
            rf"{' & '.join(cells)} \\"
            for cells in self._format_cells(_escape_latex, r"\textbf{{{}}}")
        )
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([f"% {_escape_latex(self.caption)}", *lines, ""])

    def _format_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        return [
            [
                (bold_template if (row, column) in self.bold_cells else "{}").format(escape(cell))
                for column, cell in enumerate(cells)
            ]
            for row, cells in enumerate([self.header, *self.rows], start=-1)
        ]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))


def build_named_score_table(
    caption: str,
    scores: Mapping[str, Mapping[str, float]],
    *,
    highlight_best: bool = False,
    deviations: Mapping[str, Mapping[str, float]] | None = None,
    extra_columns: Mapping[str, Mapping[str, str]] | None = None,
) -> TextTable:
    """Build a table with one row for each name. It is transposed if there are many scores.

    Args:
        caption: The text above the table.
        scores: The scores, by row name and score key.
        highlight_best: Whether to set the best value of each ranked score in bold.
        deviations: Standard deviations to print after their scores, keyed as `scores` is.
        extra_columns: Additional text cells, by row name and column title.
    """
    deviations, extra_columns = deviations or {}, extra_columns or {}
    present_keys = dict.fromkeys(key for row_scores in scores.values() for key in row_scores)
    keys = [key for key in SCORE_TITLES | present_keys if key in present_keys]
    values = {
        name: [round(row_scores.get(key, math.nan), 4) for key in keys]
        for name, row_scores in scores.items()
    }
    extra_titles = list(dict.fromkeys(title for row in extra_columns.values() for title in row))

    rows = []
    for name, row_values in values.items():
        cells = [name]
        for key, value in zip(keys, row_values, strict=True):
            deviation = deviations.get(name, {}).get(key, math.nan)
            suffix = "" if math.isnan(deviation) else f" ± {deviation:.4f}"
            cells.append(format_score(value) + suffix)
        rows.append(cells + [extra_columns[name].get(title, "-") for title in extra_titles])
    header = ["", *(SCORE_TITLES.get(key, key) for key in keys), *extra_titles]
    bold_cells = _find_best_cells(keys, list(values.values())) if highlight_best else frozenset()
    table = TextTable(caption, header, rows, bold_cells)
    return table.transpose() if len(keys) > max(_MAX_SCORE_COLUMNS, len(rows)) else table


def _find_best_cells(
    keys: Sequence[str], values: Sequence[Sequence[float]]
) -> frozenset[tuple[int, int]]:
    """Return the (row, column) of the best value of each ranked score that has several values."""
    cells: set[tuple[int, int]] = set()
    for index, key in enumerate(keys):
        column = {
            row: row_values[index]
            for row, row_values in enumerate(values)
            if not math.isnan(row_values[index])
        }
        if key not in UNRANKED_SCORES and len(column) > 1:
            best_value = (min if key in _LOWER_IS_BETTER else max)(column.values())
            cells |= {(row, index + 1) for row, value in column.items() if value == best_value}
    return frozenset(cells)


def build_score_table(result: Result) -> TextTable:
    """Build the table of a result's scores under each protocol, captioned by `Result.describe`."""
    if isinstance(result, ClassResult):
        return _build_class_table(result)
    scores = {protocol: result.scores(protocol) for protocol in result.settings.protocols}
    return build_named_score_table(result.describe(), scores)


def _build_class_table(result: ClassResult) -> TextTable:
    """Build a row for each class and for their mean, with each protocol's leading scores."""
    protocols = result.settings.protocols
    keys = list(result.scores(protocols[0]))[: _MAX_SCORE_COLUMNS // len(protocols)]
    header = [
        f"{protocol} " * (len(protocols) > 1) + SCORE_TITLES.get(key, key)
        for protocol in protocols
        for key in keys
    ]

    def format_row(name: str, row_result: Result | None) -> list[str]:
        all_scores = [row_result.scores(protocol) if row_result else {} for protocol in protocols]
        return [name, *(format_score(x.get(key, math.nan)) for x in all_scores for key in keys)]

    rows = [format_row(name, result.labeled_results.get(name)) for name in result.class_results]
    bold_cells = frozenset((len(rows), column) for column in range(len(header) + 1))
    rows.append(format_row("mean", result))
    return TextTable(result.describe(), ["", *header], rows, bold_cells)
