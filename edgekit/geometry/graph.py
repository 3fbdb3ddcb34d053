"""The graph of a thin structure, and its conversion to tables, JSON and networkx."""

import csv
import io
import json
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit._utils.paths import parse_user_path
from edgekit.errors import explain_missing_packages
from edgekit.io.files import write_atomically

if TYPE_CHECKING:
    import networkx as nx

BRANCH_COLUMNS = (
    "branch",
    "length",
    "mean_width",
    "max_width",
    "unit",
    *(f"{end}_{field}" for end in ("start", "end") for field in ("node", "kind", "x", "y")),
)


class Node(NamedTuple):
    """A point at which branches end.

    Attributes:
        x: The column in pixels, with pixel centers at integers.
        y: The row.
        degree: The number of branch ends at this node.
        kind: "endpoint", "junction", "border" where a line leaves the image, or "loop" for the
            arbitrary first point of a closed line without a junction.
    """

    x: float
    y: float
    degree: int
    kind: Literal["endpoint", "junction", "border", "loop"]


class Branch(NamedTuple):
    """A centerline between two nodes. Its widths are None if it comes from a line model.

    Attributes:
        start_node: The index in `Graph.nodes` of its first point.
        end_node: The index of its last point, which equals `start_node` for a loop.
        points: float64 (N, 2) coordinates x and y, in pixels.
        length: The arc length, in the graph's unit.
        mean_width: The mean of `widths` over the arc length.
        max_width: The maximum of `widths`.
        widths: float64 (N,) width at each point, in the graph's unit.
    """

    start_node: int
    end_node: int
    points: NDArray[np.float64]
    length: float
    mean_width: float | None
    max_width: float | None
    widths: NDArray[np.float64] | None


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The nodes and branches of an image's thin structures.

    Attributes:
        nodes: The nodes.
        branches: The branches.
        image_size: The image's (height, width) in pixels.
        pixel_size: The side length of a pixel, in the unit of the lengths and widths.
        unit: The name of that unit, or "" if `pixel_size` was given without one.
    """

    nodes: list[Node]
    branches: list[Branch]
    image_size: tuple[int, int]
    pixel_size: float = 1.0
    unit: str = "px"

    def __repr__(self) -> str:
        length = f"{self.total_length:.6g} {self.unit}".strip()
        return f"Graph({len(self.nodes)} nodes, {len(self.branches)} branches, length {length})"

    @property
    def total_length(self) -> float:
        """The sum of the branches' lengths."""
        return math.fsum(branch.length for branch in self.branches)

    def to_records(self) -> list[dict[str, Any]]:
        """Return one row per branch with the keys `BRANCH_COLUMNS`, as `pandas.DataFrame` takes."""
        records = []
        for index, branch in enumerate(self.branches):
            row: list[Any] = [index, *_round_measurements(branch).values(), self.unit]
            for node_index in branch.start_node, branch.end_node:
                node = self.nodes[node_index]
                row += node_index, node.kind, round(node.x, 2), round(node.y, 2)
            records.append(dict(zip(BRANCH_COLUMNS, row, strict=True)))
        return records

    def to_dict(self) -> dict[str, Any]:
        """Return the whole graph as JSON types, with coordinates rounded to 0.01 pixels."""
        width_decimals = 2 - math.floor(math.log10(self.pixel_size))

        def convert_branch(branch: Branch) -> dict[str, Any]:
            widths = branch.widths
            return {
                "start_node": branch.start_node,
                "end_node": branch.end_node,
                **_round_measurements(branch),
                "points": branch.points.round(2).tolist(),
                "widths": None if widths is None else widths.round(width_decimals).tolist(),
            }

        return {
            "width": self.image_size[1],
            "height": self.image_size[0],
            "pixel_size": self.pixel_size,
            "unit": self.unit,
            "total_length": _round_measurement(self.total_length),
            "nodes": [
                node._asdict() | {"x": round(node.x, 2), "y": round(node.y, 2)}
                for node in self.nodes
            ],
            "branches": list(map(convert_branch, self.branches)),
        }

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return `to_records` as CSV, and write it to `path` if one is given."""
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, BRANCH_COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.to_records())
        return _write_text(buffer.getvalue(), path)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return `to_dict` as JSON, and write it to `path` if one is given."""
        return _write_text(json.dumps(self.to_dict(), separators=(",", ":")) + "\n", path)

    @explain_missing_packages()
    def to_networkx(self) -> "nx.MultiGraph":
        """Convert the graph to networkx.

        Returns:
            A multigraph, because two nodes can share several branches. Its nodes and edge keys are
            indices in `nodes` and `branches`, and their attributes are the fields of `Node` and
            `Branch`.
        """
        import networkx as nx

        graph = nx.MultiGraph(pixel_size=self.pixel_size, unit=self.unit)
        graph.add_nodes_from(enumerate(node._asdict() for node in self.nodes))
        for index, branch in enumerate(self.branches):
            graph.add_edge(branch.start_node, branch.end_node, index, **branch._asdict())
        return graph

    def draw_overlay(
        self, image: ArrayLike | None = None, *, legend: bool = True
    ) -> NDArray[np.uint8]:
        """Draw each branch at its measured width, in a color that encodes that width.

        Args:
            image: The background (H, W) or (H, W, C) with 1, 3 or 4 channels, as bool, unsigned
                integers, or floats in [0, 1]. Defaults to black.
            legend: Draw the color scale in the lower left corner, if the image is large enough.

        Returns:
            uint8 RGB (H, W, 3).

        Raises:
            EdgekitError: If the size of `image` differs from `image_size`.
        """
        from edgekit.geometry.graph_overlay import GraphOverlay  # It imports Pillow's fonts.

        max_width = max((branch.max_width or 0 for branch in self.branches), default=0)
        overlay = GraphOverlay(image, self.image_size, max_width / self.pixel_size)
        for branch in self.branches:
            widths = None if branch.widths is None else branch.widths / self.pixel_size
            overlay.draw_line(branch.points, widths)
        for node in self.nodes:
            overlay.draw_node((node.x, node.y))
        if legend and max_width:
            overlay.draw_legend(self.pixel_size, self.unit)
        return np.array(overlay.image)


def _round_measurement(value: float) -> float:
    return float(f"{value:.6g}")


def _round_measurements(branch: Branch) -> dict[str, float | None]:
    values = {name: getattr(branch, name) for name in ("length", "mean_width", "max_width")}
    return {name: value and _round_measurement(value) for name, value in values.items()}


def _write_text(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        with write_atomically(parse_user_path(path)) as file:
            file.write(text.encode())
    return text
