import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
from scipy import ndimage
from skimage import draw, measure

from edgekit import EdgekitError
from edgekit.geometry import extract_graph
from edgekit.geometry.linking import fill_holes
from tests.geometry.strokes import (
    SHAPES,
    compute_graph_errors,
    make_scene,
    make_segment,
    render_distances,
)

ROWS, COLUMNS = np.mgrid[:128, :160]


def draw_strokes(*strokes):
    """Each stroke is (start, end, width), with round caps."""
    masks = [
        render_distances(make_segment(start, end), ROWS.shape) <= width / 2
        for start, end, width in strokes
    ]
    return np.any(masks, axis=0)


def get_kinds(graph):
    return sorted(node.kind for node in graph.nodes)


def get_lengths(graph):
    return sorted(branch.length for branch in graph.branches)


@pytest.mark.parametrize("width", [3, 6.5, 15])
@pytest.mark.parametrize("shape", SHAPES)
def test_generated_curves_are_measured_within_tolerance(shape, width):
    scene = make_scene(shape, width, np.random.default_rng([len(shape), int(width)]))
    for mask in scene.mask, scene.coverage:
        errors = compute_graph_errors(scene, extract_graph(mask))
        assert errors.branch_count == 0
        assert errors.length < 0.01
        assert errors.width < 0.5
        assert errors.center < 0.3


def test_probabilities_resolve_center_and_width_of_axis_aligned_line():
    coverage = (5.4 / 2 + 0.5 - abs(ROWS - 60.4)).clip(0, 1)
    for mask in coverage, (coverage * 255).round().astype(np.uint8):
        (branch,) = extract_graph(mask).branches
        assert branch.points[:, 1] == pytest.approx(60.4, abs=0.1)
        assert branch.mean_width == pytest.approx(5.4, abs=0.15)


@pytest.mark.parametrize("angle", np.linspace(0, 1.5, 6))
@pytest.mark.parametrize("width", [8, 15])
def test_rectangle_length_includes_flat_ends(width, angle):
    local = (COLUMNS - 80.3 + 1j * (ROWS - 63.6)) * np.exp(-1j * angle)
    graph = extract_graph((abs(local.real) < 55) & (abs(local.imag) < width / 2))
    assert get_lengths(graph) == pytest.approx([110], rel=0.01)


@pytest.mark.parametrize("angle", [20, 45, 90])
@pytest.mark.parametrize("width", [3, 9, 15])
def test_centerline_ends_at_image_border(width, angle):
    crossing, direction = 40.3 - 0.5j, np.exp(1j * np.radians(angle))
    graph = extract_graph(
        draw_strokes((crossing - 60 * direction, crossing + 110 * direction, width))
    )
    assert get_kinds(graph) == ["border", "endpoint"]
    assert graph.total_length == pytest.approx(110, rel=0.01)


@pytest.mark.parametrize("angle", [40, 65, 90])
def test_crossing_of_unequal_lines_is_one_junction(angle):
    center, offset = 80.2 + 64.4j, 55 * np.exp(1j * np.radians(angle + 7))
    wide_stroke = center - 55 * np.exp(0.12j), center + 55 * np.exp(0.12j), 13
    graph = extract_graph(draw_strokes(wide_stroke, (center - offset, center + offset, 4)))
    (junction,) = (node for node in graph.nodes if node.kind == "junction")
    assert junction.degree == 4
    assert abs(complex(junction.x, junction.y) - center) < 1
    widths = sorted(branch.mean_width for branch in graph.branches)
    assert widths == pytest.approx([4, 4, 13, 13], abs=0.5)


def test_widths_follow_doubly_tapered_line():
    def compute_width(x):
        return 4 + 8 * np.sin(np.pi * (x + 0.5) / 160) ** 2

    mask = abs(ROWS - 50 - 0.1 * COLUMNS) < compute_width(COLUMNS) / 2
    (branch,) = extract_graph(mask).branches
    assert branch.widths == pytest.approx(compute_width(branch.points[:, 0]), abs=0.7)
    assert branch.mean_width == pytest.approx(8, abs=0.2)
    assert branch.max_width == pytest.approx(12, abs=0.5)


def test_row_of_close_junctions_does_not_collapse():
    teeth = [(x + 64j, x + 64j + 40j * (-1) ** x, 3) for x in range(30, 130, 7)]
    graph = extract_graph(draw_strokes((10 + 64j, 150 + 64j, 9), *teeth))
    assert max(node.degree for node in graph.nodes) <= 5
    assert graph.total_length == pytest.approx(140 + 40 * len(teeth), rel=0.05)


@pytest.mark.parametrize("end", [(10, 140), (50, 140), (110, 110), (120, 30)])
def test_line_map_has_euclidean_length(end):
    lines = np.zeros(ROWS.shape, np.uint8)
    lines[draw.line(10, 10, *end)] = 1
    (branch,) = extract_graph(lines).branches
    assert branch.length == pytest.approx(np.hypot(end[0] - 10, end[1] - 10), rel=0.01)
    assert branch.mean_width == pytest.approx(1, abs=0.1)


def test_pixel_size_scales_measurements_and_options_but_not_points():
    mask = draw_strokes((10 + 40j, 70 + 50j, 5), (82 + 52j, 142 + 62j, 5))
    (in_pixels,) = extract_graph(mask, max_gap=10).branches
    graph = extract_graph(mask, "0.2 mm", max_gap=2)
    (scaled,) = graph.branches
    assert (graph.pixel_size, graph.unit) == (0.2, "mm")
    assert np.array_equal(scaled.points, in_pixels.points)
    for name in "length", "mean_width", "max_width", "widths":
        assert getattr(scaled, name) == pytest.approx(0.2 * getattr(in_pixels, name))


@pytest.mark.parametrize("width", [1.2, 4, 11])
def test_gap_is_closed_only_up_to_max_gap(width):
    start, direction = 15 + 30j, np.exp(0.4j)
    mask = draw_strokes(
        (start, start + 55 * direction, width),
        (start + (55 + width + 10) * direction, start + 135 * direction, width),
    )
    assert len(extract_graph(mask, max_gap=7).branches) == 2
    (branch,) = extract_graph(mask, max_gap=12).branches
    assert branch.length == pytest.approx(135, rel=0.01)
    assert branch.mean_width == pytest.approx(width, abs=0.5)


def test_gap_closing_forms_junction_and_keeps_parallel_lines_separate():
    tee = draw_strokes((10 + 20j, 150 + 20j, 3), (80 + 32j, 80 + 100j, 9))
    assert get_kinds(extract_graph(tee, max_gap=8)) == [*["endpoint"] * 3, "junction"]
    parallel = draw_strokes((10 + 20j, 150 + 20j, 5), (10 + 28j, 150 + 28j, 5))
    assert len(extract_graph(parallel, max_gap=8).branches) == 2


def test_pruning_removes_short_branches_and_joins_rest():
    mask = draw_strokes(
        (10 + 60j, 150 + 60j, 5),
        (50 + 60j, 50 + 45j, 5),
        (100 + 60j, 100 + 100j, 5),
        (20 + 10j, 32 + 10j, 5),
    )
    assert get_lengths(extract_graph(mask)) == pytest.approx([12, 15, 40, 40, 50, 50], abs=1)
    pruned = extract_graph(mask, min_branch_length=20)
    assert get_lengths(pruned) == pytest.approx([40, 50, 90], abs=1)
    assert max(branch.max_width for branch in pruned.branches) < 6.5


def test_pruning_keeps_longer_branch_of_fork():
    mask = draw_strokes(
        (10 + 60j, 110 + 60j, 3), (110 + 60j, 130 + 75j, 3), (110 + 60j, 119 + 48j, 3)
    )
    assert get_lengths(extract_graph(mask, min_branch_length=30)) == pytest.approx([125], abs=1.5)


@pytest.mark.parametrize("seed", range(40))
def test_random_mask_gives_consistent_graph(seed):
    rng = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(rng.random(rng.integers(1, 90, 2)), rng.uniform(0, 3))
    mask = noise > np.quantile(noise, rng.uniform(0.1, 0.8))
    original, min_branch_length = mask.copy(), 8 * (seed % 2)
    graph = extract_graph(mask, max_gap=seed % 3 * 3, min_branch_length=min_branch_length)
    assert np.array_equal(mask, original)
    assert dict(graph.to_networkx().degree) == dict(enumerate(node.degree for node in graph.nodes))
    for branch in graph.branches:
        ends = graph.nodes[branch.start_node], graph.nodes[branch.end_node]
        assert branch.points[[0, -1]].tolist() == [[node.x, node.y] for node in ends]
        assert branch.length == pytest.approx(np.hypot(*np.diff(branch.points, axis=0).T).sum())
        assert 0.99 < branch.mean_width <= branch.max_width
        assert ((branch.points >= -0.5) & (branch.points <= np.array(mask.shape[::-1]) - 0.5)).all()
        assert branch.length >= min_branch_length or min(node.degree for node in ends) > 1


def test_mesh_preserves_euler_number():
    mask = ((ROWS + 0.2 * COLUMNS) % 30 < 5) | ((COLUMNS - 0.3 * ROWS) % 37 < 7)
    network = extract_graph(mask).to_networkx()
    assert len(network) - network.number_of_edges() == measure.euler_number(mask)
    assert nx.number_connected_components(network) == measure.label(mask).max()


@pytest.mark.parametrize("mask", [np.zeros((9, 9)), np.ones((1, 1)), np.eye(1, 9, 4)])
def test_mask_without_lines_gives_empty_graph(mask):
    graph = extract_graph(mask, max_gap=3, min_branch_length=3)
    assert (graph.nodes, graph.branches, graph.total_length) == ([], [], 0)


def test_mask_types_and_memory_layouts_are_equivalent():
    mask = draw_strokes((10 + 40j, 140 + 90j, 7))
    expected = extract_graph(mask).total_length
    for values in mask * 7, mask * np.uint8(255), mask * np.float16(1), np.asfortranarray(mask):
        assert extract_graph(values).total_length == pytest.approx(expected)
    assert not extract_graph(mask * 0.4).branches
    assert extract_graph(mask * 0.4, threshold=0.2).total_length == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_hole_filling_agrees_with_scipy(seed):
    mask = np.random.default_rng(seed).random((30, 40)) < 0.6
    labels = ndimage.label(ndimage.binary_fill_holes(mask) & ~mask)[0]
    expected = mask | ((labels > 0) & (np.bincount(labels.ravel())[labels] <= 4))
    assert np.array_equal(fill_holes(mask, 4), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": np.zeros((4, 4, 3))}, r"shape \(4, 4, 3\)"),
        ({"mask": np.zeros((0, 4))}, "non-empty"),
        ({"mask": "mask.png"}, "numeric array"),
        ({"mask": np.full((4, 4), 255.0)}, r"must be in \[0, 1\]"),
        ({"mask": np.full((4, 4), np.nan)}, r"must be in \[0, 1\]"),
        ({"pixel_size": 0}, "`pixel_size` must"),
        ({"pixel_size": "0,2mm"}, "`pixel_size` must"),
        ({"pixel_size": "1=SUM(A1)"}, "`pixel_size` must"),
        ({"threshold": 128}, "`threshold` must"),
        ({"max_gap": -1}, "`max_gap` must"),
        ({"min_branch_length": np.nan}, "`min_branch_length` must"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(EdgekitError, match=message):
        extract_graph(**{"mask": np.zeros((4, 4), bool)} | arguments)


def test_package_import_does_not_load_numba_or_torch():
    code = "import sys, edgekit.geometry; assert not {'numba', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
