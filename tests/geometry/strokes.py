"""Generated masks whose centerlines, widths and branch counts are known exactly."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

SIZE = 256
SPACING = 0.1  # The distance in pixels between the samples of a centerline.


class Scene(NamedTuple):
    """`coverage` is anti-aliased, and `mask` has the pixels within half a width of `centerline`."""

    mask: np.ndarray
    coverage: np.ndarray
    centerline: np.ndarray
    length: float
    width: float
    branch_count: int


class Errors(NamedTuple):
    """The relative error of the total length, and the other errors in pixels."""

    length: float
    width: float
    center: float
    branch_count: int


def make_segment(start, end):
    return np.linspace(start, end, int(abs(end - start) / SPACING) + 1, dtype=complex)


def make_arc(radius, angle):
    return radius * np.exp(1j * np.linspace(0, angle, int(radius * angle / SPACING)))


def make_star(*degrees):
    return [make_segment(0, 100 * np.exp(1j * np.radians(angle))) for angle in degrees]


def make_sine(half_length):
    x = make_segment(-half_length, half_length).real
    return x + 15j * np.sin(x / 20)


# Each shape is a list of branches around the origin, as x + iy.
SHAPES = {
    "segment": [make_segment(-100, 100)],
    "arc": [make_arc(70, 4)],
    "sine": [make_sine(100)],
    "ring": [make_arc(50, 2 * np.pi)],
    "ring_with_tail": [make_arc(45, 2 * np.pi), make_segment(45, 110)],
    "tee": make_star(0, 90, 180),
    "wye": make_star(0, 120, 240),
    "fork_35": make_star(0, 35, 180),
    "cross": make_star(0, 90, 180, 270),
    "cross_50": make_star(0, 50, 180, 230),
    "chord": [make_segment(-250 + 50j, 250 + 50j)],
    "clipped_arc": [make_arc(260, np.pi) * -1j - 230],
}


def render_distances(points, size=(SIZE, SIZE), max_distance=12):
    """Return each pixel's distance from the nearest of the complex `points`."""
    pixels = np.indices(size)[::-1].reshape(2, -1).T
    tree = KDTree(np.stack([points.real, points.imag], axis=1), compact_nodes=False)
    return tree.query(pixels, distance_upper_bound=max_distance)[0].reshape(size)


def make_scene(shape, width, rng):
    """Render `SHAPES[shape]` at a random angle and subpixel offset."""
    rotation = np.exp(2j * np.pi * rng.random())
    center = (SIZE / 2 + rng.random(2)) @ [1, 1j]
    branches = [center + rotation * branch for branch in SHAPES[shape]]
    distances = render_distances(np.concatenate(branches), max_distance=width / 2 + 1)
    visible_branches = [
        branch[
            np.maximum(abs(branch.real - (SIZE - 1) / 2), abs(branch.imag - (SIZE - 1) / 2))
            <= SIZE / 2
        ]
        for branch in branches
    ]
    return Scene(
        mask=distances <= width / 2,
        coverage=(width / 2 + 0.5 - distances).clip(0, 1),
        centerline=np.concatenate(visible_branches),
        length=sum(abs(np.diff(branch)).sum() for branch in visible_branches),
        width=width,
        branch_count=len(branches),
    )


def compute_errors(scene, points, lengths, widths):
    """Compare (N, 2) `points` and per-branch `lengths` and mean `widths` with `scene`.

    The width error is that of the worst branch, and the center error is the mean over the points.
    """
    tree = KDTree(np.stack([scene.centerline.real, scene.centerline.imag], axis=1))
    return Errors(
        length=abs(sum(lengths) / scene.length - 1),
        width=max(abs(width - scene.width) for width in widths),
        center=tree.query(points)[0].mean(),
        branch_count=abs(len(lengths) - scene.branch_count),
    )


def compute_graph_errors(scene, graph):
    return compute_errors(
        scene,
        np.concatenate([branch.points for branch in graph.branches]),
        [branch.length for branch in graph.branches],
        [branch.mean_width for branch in graph.branches],
    )
