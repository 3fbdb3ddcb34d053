import csv
import json

import networkx as nx
import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.geometry import Branch, Graph, Node, extract_graph


@pytest.fixture
def mask():
    """A T whose bar is 200 x 11 pixels, and whose stem is 5 pixels wide and 180 long."""
    mask = np.zeros((200, 200), bool)
    mask[15:26] = mask[20:, 148:153] = True
    return mask


def test_csv_has_one_row_per_branch(mask, tmp_path):
    text = extract_graph(mask, "0.5µm").to_csv(tmp_path / "branches.csv")
    assert (tmp_path / "branches.csv").read_text("utf-8") == text
    rows = sorted(csv.DictReader(text.splitlines()), key=lambda row: float(row["length"]))
    assert [float(row["length"]) for row in rows] == pytest.approx([24.75, 75.25, 89.75], abs=0.1)
    assert [float(row["mean_width"]) for row in rows] == pytest.approx([5.5, 5.5, 2.5], abs=0.05)
    for row in rows:
        assert ({row["start_kind"], row["end_kind"]}, row["unit"]) == ({"border", "junction"}, "µm")


@pytest.mark.parametrize("pixel_size", [1, 2e-7])
def test_json_preserves_graph(mask, pixel_size):
    graph = extract_graph(mask, pixel_size)
    document = json.loads(graph.to_json())
    assert document["total_length"] == pytest.approx(graph.total_length, rel=1e-5)
    assert [node["kind"] for node in document["nodes"]] == [node.kind for node in graph.nodes]
    for record, branch in zip(document["branches"], graph.branches, strict=True):
        assert np.allclose(record["points"], branch.points, atol=0.006)
        assert np.allclose(record["widths"], branch.widths, rtol=0.002, atol=0)


def test_networkx_shortest_path_follows_branches(mask):
    network = extract_graph(mask).to_networkx()
    left, bottom = (
        function(network, key=lambda node, axis=axis: network.nodes[node][axis])
        for function, axis in ((min, "x"), (max, "y"))
    )
    assert nx.shortest_path_length(network, left, bottom, "length") == pytest.approx(330, abs=0.2)


def test_overlay_colors_mask_by_width(mask):
    graph, background = extract_graph(mask, 0.2), np.full(mask.shape, 100, np.uint8)
    overlay = graph.draw_overlay(background, legend=False)
    is_drawn = (overlay != 100).any(axis=2)
    assert (is_drawn != mask).sum() < 0.01 * mask.sum()
    assert overlay[17, 50, 0] > overlay[100, 149, 0]
    assert (background == 100).all()
    changed_rows = np.flatnonzero((graph.draw_overlay(background) != overlay).any(axis=(1, 2)))
    assert changed_rows.min() > 150
    with pytest.raises(EdgekitError, match="graph's size"):
        graph.draw_overlay(background[1:])


def test_graph_without_widths_exports_missing_values():
    branch = Branch(0, 1, np.array([[1.0, 2], [7, 2]]), 6.0, None, None, None)
    graph = Graph([Node(1, 2, 1, "endpoint"), Node(7, 2, 1, "endpoint")], [branch], (5, 9))
    (row,) = csv.DictReader(graph.to_csv().splitlines())
    assert (row["length"], row["mean_width"], row["max_width"]) == ("6.0", "", "")
    assert json.loads(graph.to_json())["branches"][0]["widths"] is None
    assert graph.draw_overlay()[:, 4].any(axis=1).tolist() == [False, False, True, False, False]
