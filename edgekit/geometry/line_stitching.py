"""Joining the lines of overlapping windows to the lines of a whole scene.

Each window contributes the points in its core. Where a segment leaves the core, the adjacent window
has the same segment, so the two parts are matched by its midpoint.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.curves import Points

# Cores are divided at this offset from a pixel center. Lines often lie exactly on the centers or
# the sides of pixels, where a rounding error would assign a point to both cores or to neither.
_CORE_OFFSET = -0.2629
_MAX_MISMATCH = 3.0  # The distance in pixels up to which two windows' cuts are the same one.


class Terminal(NamedTuple):
    """The node at one end of a line. `kind` is as in `Node`."""

    id: int
    kind: str


class _Cut(NamedTuple):
    """A line's end at the border of a core."""

    midpoint: complex
    next_y: float
    """The y coordinate of the line's next point, which is outside the core."""
    window_index: int


class Line(NamedTuple):
    """A polyline between two nodes.

    Attributes:
        points: (N,) coordinates.
        values: (N,) confidence or width at each point.
        start: The node at the first point.
        end: The node at the last point.
    """

    points: Points
    values: NDArray[np.floating]
    start: Terminal
    end: Terminal


class _Part(NamedTuple):
    points: Points
    values: NDArray[np.floating]
    ends: tuple[Terminal | _Cut, Terminal | _Cut]


class LineStitcher:
    """Receives the windows of a scene in row-major order, and returns each line once it is whole.

    It stores only the lines that cross the current row of windows.

    Args:
        size: The scene's (height, width).
        node_ids: The source of unique node ids, which several stitchers may share.
    """

    def __init__(self, size: tuple[int, int], node_ids: Iterator[int] | None = None) -> None:
        self._size, self._node_ids = size, node_ids or count()
        self._window_index = 0
        self._parts: list[_Part] = []

    def add_window(self, lines: Iterable[Line], core: tuple[slice, slice]) -> list[Line]:
        """Add the lines of the next window.

        Args:
            lines: In the scene's coordinates. Their node ids are unique within the window.
            core: The rows and columns that belong to this window. Cores cover the scene once.

        Returns:
            The lines that are now complete, with node ids that are unique in the scene.
        """
        (top, bottom), (left, right) = (
            (
                span.start + _CORE_OFFSET if span.start else -np.inf,
                span.stop + _CORE_OFFSET if span.stop < length else np.inf,
            )
            for span, length in zip(core, self._size, strict=True)
        )
        terminals: dict[int, Terminal] = {}

        def renumber_node(terminal: Terminal) -> Terminal:
            if terminal.id not in terminals:
                terminals[terminal.id] = self._create_terminal(terminal.kind)
            return terminals[terminal.id]

        complete_lines = []
        for points, values, start, end in lines:
            x, y = points.real, points.imag
            is_inside = (left <= x) & (x < right) & (top <= y) & (y < bottom)
            inside_count = np.count_nonzero(is_inside)
            if inside_count == len(points):
                complete_lines.append(
                    Line(points, values, renumber_node(start), renumber_node(end))
                )
            elif inside_count:
                if start.kind == "loop":  # Its first point is arbitrary, and becomes an outer one.
                    order = (np.arange(len(points)) + is_inside.argmin()) % (len(points) - 1)
                    points, values, is_inside = points[order], values[order], is_inside[order]
                runs = np.flatnonzero(np.diff(is_inside, prepend=False, append=False))
                for first, stop in runs.reshape(-1, 2).tolist():
                    is_last = stop == len(points)
                    ends = (
                        self._create_cut(points, first, -1) if first else renumber_node(start),
                        renumber_node(end) if is_last else self._create_cut(points, stop - 1, 1),
                    )
                    span = slice(first, stop)
                    self._parts.append(_Part(points[span].copy(), values[span].copy(), ends))
        self._window_index += 1
        if right == np.inf:
            complete_lines += self._finish_row(bottom)
        return complete_lines

    def _create_terminal(self, kind: str) -> Terminal:
        return Terminal(next(self._node_ids), kind)

    def _create_cut(self, points: Points, index: int, step: int) -> _Cut:
        next_point = points[index + step]
        return _Cut((points[index] + next_point) / 2, next_point.imag, self._window_index)

    def _finish_row(self, bottom: float) -> Iterator[Line]:
        """Join the parts, and keep those that continue below the y coordinate `bottom`."""

        def is_pending(end: Terminal | _Cut) -> bool:
            return isinstance(end, _Cut) and end.next_y >= bottom

        def close_end(end: Terminal | _Cut) -> Terminal:
            return end if isinstance(end, Terminal) else self._create_terminal("endpoint")

        parts, self._parts = self._parts, []
        all_ends = (end for part in parts for end in part.ends)
        cuts = {
            index: end
            for index, end in enumerate(all_ends)
            if isinstance(end, _Cut) and not is_pending(end)
        }
        for part, is_cycle in _join_parts(parts, _match_cuts(cuts)):
            points, values, ends = part
            if is_cycle:
                node = self._create_terminal("loop")
                yield Line(np.append(points, points[0]), np.append(values, values[0]), node, node)
            elif any(map(is_pending, ends)):
                self._parts.append(part)
            elif len(points) > 1:
                yield Line(points, values, close_end(ends[0]), close_end(ends[1]))


def _match_cuts(cuts: dict[int, _Cut]) -> dict[int, int]:
    """Pair the cuts of different windows, nearest first. Return each one's partner, by key."""
    if not cuts:  # A scene of one window does not need SciPy, which is slow to import.
        return {}
    from scipy.spatial import KDTree

    keys = list(cuts)
    midpoints = np.array([cut.midpoint for cut in cuts.values()], complex)
    pairs = KDTree(midpoints.view(float).reshape(-1, 2)).query_pairs(
        _MAX_MISMATCH, output_type="ndarray"
    )
    distances = abs(midpoints[pairs[:, 0]] - midpoints[pairs[:, 1]])
    partners: dict[int, int] = {}
    for pair in pairs[np.argsort(distances, kind="stable")].tolist():
        first, second = keys[pair[0]], keys[pair[1]]
        is_free = first not in partners and second not in partners
        if is_free and cuts[first].window_index != cuts[second].window_index:
            partners[first], partners[second] = second, first
    return partners


def _join_parts(parts: list[_Part], partners: dict[int, int]) -> Iterator[tuple[_Part, bool]]:
    """Yield each sequence of linked parts as one, and whether it is a cycle.

    The ends of part i have the indices 2 * i and 2 * i + 1 in `partners`.
    """
    is_visited = [False] * len(parts)
    # After the walks from all free ends, only cycles remain.
    for first_end in sorted(range(2 * len(parts)), key=partners.__contains__):
        entries, entry = [], first_end
        while entry >= 0 and not is_visited[entry // 2]:
            is_visited[entry // 2] = True
            entries.append(entry)
            entry = partners.get(entry ^ 1, -1)
        if entries:
            steps = [(parts[entry // 2], -1 if entry % 2 else 1) for entry in entries]
            points = np.concatenate([part.points[::step] for part, step in steps])
            values = np.concatenate([part.values[::step] for part, step in steps])
            start, end = (parts[i // 2].ends[i % 2] for i in (first_end, entries[-1] ^ 1))
            yield _Part(points, values, (start, end)), first_end in partners
