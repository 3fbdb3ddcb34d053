"""The precision-recall plot, with iso-F contours."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle, product
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edgekit.scoring.curves import OperatingPoint
from edgekit.scoring.scorer import FloatArray, compute_f_measure

# Okabe and Ito's color-blind-safe palette.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_RC_PARAMS = {
    "text.parse_math": False,  # Render dollar signs in names literally.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
}


class PlotSeries(NamedTuple):
    """One curve of the plot.

    Attributes:
        name: The name in the legend.
        f_measure: The score in the legend, which also orders it.
        curve: Recall and precision by threshold.
        best_point: The recall and precision at which a marker is drawn.
    """

    name: str
    f_measure: float
    curve: tuple[FloatArray, FloatArray]
    best_point: tuple[float, float]


def render_plots(
    panels: Mapping[str, Sequence[PlotSeries]],
    beta_squared: float,
    annotator_agreement: OperatingPoint | None = None,
) -> dict[str, bytes]:
    """Render precision-recall curves in a row of panels.

    Args:
        panels: The curves of each panel, by title.
        beta_squared: The weight of recall in the F-measure of the contours.
        annotator_agreement: A point to mark as the human score.

    Returns:
        The file contents by suffix: "png" and "pdf".
    """
    with matplotlib.rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.2 * len(panels), 5.2))
        figure.subplots_adjust(0.12 / len(panels), 0.1, 1 - 0.07 / len(panels), 0.91, wspace=0.235)
        axes_row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, series) in zip(axes_row, panels.items(), strict=True):
            _draw_axes(axes, title, beta_squared)
            if point := annotator_agreement:
                label = f"[F = {point.f:.3f}] Human"
                axes.plot(point.recall, point.precision, "*", color="green", ms=11, label=label)
            _draw_curves(axes, series)
        buffers = {suffix: io.BytesIO() for suffix in ("png", "pdf")}
        for suffix, buffer in buffers.items():
            figure.savefig(buffer, format=suffix, dpi=160)
    return {suffix: buffer.getvalue() for suffix, buffer in buffers.items()}


def _draw_axes(axes: Axes, title: str, beta_squared: float) -> None:
    grid = np.linspace(0, 1, 201)
    levels = np.arange(1, 10) / 10
    f_measure = compute_f_measure(*np.meshgrid(grid, grid), beta_squared)
    axes.contour(grid, grid, f_measure, levels, colors="0.85", linewidths=0.7, zorder=0)
    for level in levels:
        precision_at_full_recall = level / (1 + beta_squared * (1 - level))
        axes.text(1.01, precision_at_full_recall, f"F {level:g}", color="0.45", size=7, va="center")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Recall", ylabel="Precision", aspect="equal")
    axes.set_title(title, size=8)


def _draw_curves(axes: Axes, all_series: Sequence[PlotSeries]) -> None:
    styled_series = zip(all_series, cycle(product(_LINE_STYLES, _COLORS)))
    for series, (style, color) in sorted(styled_series, key=lambda pair: -pair[0].f_measure):
        recall, precision = series.curve
        is_defined = recall > 0  # Without predicted pixels, precision is 0 only by convention.
        label = f"[F = {series.f_measure:.3f}] {series.name}"
        axes.plot(
            recall[is_defined],
            precision[is_defined],
            style,
            color=color,
            label=label,
            clip_on=False,
        )
        axes.plot(*series.best_point, "o", color=color, markersize=5, clip_on=False)
    if all_series:
        axes.legend(loc="lower left", fontsize=8 if len(all_series) < 16 else 6)
