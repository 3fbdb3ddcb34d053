"""Subpixel positions of endpoints and junctions, by extrapolation of the chains' cores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.cross_sections import Cores
from edgekit.geometry.curves import Indices, Points
from edgekit.geometry.foreground import Foreground
from edgekit.ops.jit import kernel

_MIN_FIT_LENGTH = 12  # A fit covers this many points, and more for a longer extrapolation.
_MAX_FIT_ERROR = 0.3  # A fit with a larger RMS residual, in pixels, is repeated on fewer points.
_CURVATURE_PENALTY = 2000.0  # A ridge penalty that makes a fit to fewer than 15 points linear.
_SKELETON_WEIGHT = 0.002  # The weight of a junction's skeleton position, relative to one chain's.
_MAX_JUNCTION_SHIFT = 4  # In inscribed radii. Thinning shifts a fork of 30 degrees by almost 4.
_CAP_OFFSETS = np.linspace(-0.85, 0.85, 7)[:, None]  # The rays across a cap, in radii.
_ROUND_CAP_PRIOR = 0.05  # The variance, in square pixels, by which a flat cap must fit better.


class Extensions(NamedTuple):
    """Parabolas that continue E ends of cores outward, parametrized by the distance from the end.

    Attributes:
        origins: (E,) points at distance 0.
        tangents: (E,) unit tangents at distance 0.
        curvatures: (E,) signed curvatures.
        weights: (E,) reliability in (0, 1], which is low for a short core.
    """

    origins: Points
    tangents: Points
    curvatures: NDArray[np.float64]
    weights: NDArray[np.float64]

    def select_ends(self, indices: NDArray) -> "Extensions":
        """Return the extensions at `indices`, an integer or boolean index."""
        return Extensions(*(values[indices] for values in self))

    def compute_points(self, distances: NDArray) -> Points:
        """Return the (E,) points at `distances` (E,)."""
        return self.origins + self.tangents * distances * (1 + 0.5j * self.curvatures * distances)

    def compute_tangents(self, distances: NDArray) -> Points:
        """Return the (E,) unit tangents at `distances` (E,)."""
        tangents = self.tangents * (1 + 1j * self.curvatures * distances)
        return tangents / abs(tangents)

    def project_points(self, points: Points) -> NDArray[np.float64]:
        """Return the (E,) signed distances of `points` (E,) along the tangents."""
        return ((points - self.origins) * self.tangents.conj()).real


def fit_extensions(cores: Cores, nodes: Points) -> Extensions:
    """Fit a parabola to each end of B cores: first to all starts, and then to all ends.

    Args:
        cores: The cores.
        nodes: (2 * B,) skeleton positions of the nodes to which the cores will be extended.
    """
    return Extensions(*_fit_parabolas(cores.points, cores.chains.bounds, cores.tangents, nodes))


def locate_junctions(
    foreground: Foreground, extensions: Extensions, nodes: Indices, points: Points, radii: NDArray
) -> Points:
    """Move each junction to the least-squares intersection of the extensions that meet there.

    A junction keeps its position if the intersection is distant or in the background.

    Args:
        foreground: The foreground.
        extensions: E extensions.
        nodes: (E,) index of each extension's junction.
        points: (E,) initial position of that junction. The first one of each junction is used.
        radii: (E,) its inscribed radius.

    Returns:
        (E,) positions, which are identical for the extensions of one junction.
    """
    _, first_ends, groups = np.unique(nodes, return_index=True, return_inverse=True)
    points = points[first_ends][groups]

    def sum_groups(values: Points) -> Points:
        return np.bincount(groups, values.real) + 1j * np.bincount(groups, values.imag)

    weights, shifts = extensions.weights, np.zeros(len(first_ends), complex)
    trace = np.bincount(groups, weights) + 2 * _SKELETON_WEIGHT
    for _ in range(2):
        distances = extensions.project_points(points + shifts[groups]).clip(0)
        normals = 1j * extensions.compute_tangents(distances)
        offsets = ((extensions.compute_points(distances) - points) * normals.conj()).real
        # In complex form, the normal equations are trace * z + anisotropy * conj(z) = 2 * target.
        anisotropy, target = (
            sum_groups(weights * normals**2),
            sum_groups(weights * offsets * normals),
        )
        shifts = (
            2 * (trace * target - anisotropy * target.conj()) / (trace**2 - abs(anisotropy) ** 2)
        )
    lengths, directions = abs(shifts), np.exp(1j * np.angle(shifts))
    is_inside = foreground.cast_rays(points[first_ends], directions, lengths).distances >= lengths
    is_near = lengths <= _MAX_JUNCTION_SHIFT * radii[first_ends]
    return points + (shifts * (is_inside & is_near))[groups]


def locate_endpoints(
    foreground: Foreground, extensions: Extensions, points: Points, radii: NDArray
) -> tuple[Points, NDArray[np.bool_]]:
    """Extend lines to the image border, the center of a round cap, or the edge of a flat cap.

    Args:
        foreground: The foreground.
        extensions: E extensions.
        points: (E,) skeleton positions of the endpoints. They remain for a line of one pixel's
            width, and where an extension leaves the foreground early.
        radii: (E,) half of each line's width.

    Returns:
        The (E,) positions, and whether each is on the image border.
    """
    reach = foreground.cast_rays(extensions.origins, extensions.tangents).distances
    # Straight rays follow a curved line only from a base near its tip.
    base_distances = np.maximum(reach - radii - 1, -radii)
    bases = extensions.compute_points(base_distances)
    tangents = extensions.compute_tangents(base_distances)
    rays = foreground.cast_rays(bases + 1j * tangents * radii * _CAP_OFFSETS, tangents)
    reach, is_clipped = (values[len(_CAP_OFFSETS) // 2] for values in rays)
    flat_ends, round_ends = rays.distances, rays.distances - radii * np.sqrt(1 - _CAP_OFFSETS**2)
    is_flat = flat_ends.var(axis=0) + _ROUND_CAP_PRIOR < round_ends.var(axis=0) / 2
    cap_distances = np.where(is_flat, flat_ends.mean(axis=0), np.median(round_ends, axis=0))
    is_complete = base_distances + reach + radii / 2 >= extensions.project_points(points)
    is_located = is_clipped | (is_complete & (radii >= 1))
    located = bases + tangents * np.where(is_clipped, reach, cap_distances)
    return np.where(is_located, located, points), is_clipped


@kernel
def _fit_parabolas(
    points: Points, bounds: Indices, skeleton_tangents: Points, nodes: Points
) -> tuple[Points, Points, NDArray[np.float64], NDArray[np.float64]]:
    chain_count = len(bounds) - 1
    origins, tangents = np.empty_like(nodes), np.empty_like(nodes)
    curvatures, weights = np.zeros(len(nodes)), np.empty(len(nodes))
    for end in range(len(nodes)):
        chain, step = end % chain_count, 1 if end < chain_count else -1
        start = bounds[chain] if step == 1 else bounds[chain + 1] - 1
        origins[end], tangents[end] = points[start], -step * skeleton_tangents[chain]
        count = _MIN_FIT_LENGTH + int(2 * abs(nodes[end] - points[start]))
        count = min(count, bounds[chain + 1] - bounds[chain])
        while count > 4:
            origin, tangent, curvature, error = _fit_parabola(points, start, step, count)
            if error <= _MAX_FIT_ERROR:
                origins[end], tangents[end], curvatures[end] = origin, tangent, curvature
                break
            count = 2 * count // 3
        weights[end] = min(count / _MIN_FIT_LENGTH, 1.0) ** 2
    return origins, tangents, curvatures, weights


@kernel
def _fit_parabola(
    points: Points, start: int, step: int, count: int
) -> tuple[complex, complex, float, float]:
    """Return the point, outward tangent and curvature at `start`, and the fit's RMS residual."""
    chord = points[start] - points[start + step * (count - 1)]
    if abs(chord) < 1:
        return 0j, 0j, 0.0, np.inf
    axis, center = chord / abs(chord), 0j
    for index in range(count):
        center += points[start + step * index] / count
    # Fit y = a * (x**2 - mean(x**2)) + b * x, with the x axis along the chord.
    xx = xxx = xxxx = xy = xxy = yy = 0.0
    for index in range(count):
        local = (points[start + step * index] - center) * axis.conjugate()
        x, y = local.real, local.imag
        xx, xxx, xxxx = xx + x * x, xxx + x**3, xxxx + x**4
        xy, xxy, yy = xy + x * y, xxy + x * x * y, yy + y * y
    xxxx += _CURVATURE_PENALTY - xx * xx / count
    determinant = xxxx * xx - xxx * xxx
    a, b = (xxy * xx - xy * xxx) / determinant, (xy * xxxx - xxy * xxx) / determinant
    x = ((points[start] - center) * axis.conjugate()).real
    tangent = complex(1, 2 * a * x + b)
    return (
        center + axis * complex(x, a * (x * x - xx / count) + b * x),
        axis * tangent / abs(tangent),
        2 * a / abs(tangent) ** 3,
        np.sqrt(max(yy - a * xxy - b * xy, 0.0) / count),
    )
