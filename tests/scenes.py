"""Synthetic images whose edges are known exactly."""

import numpy as np
from scipy.ndimage import gaussian_filter


def make_disc_distance(x, y, radius):
    """Return the signed distance function of a disc. It is negative inside."""
    return lambda columns, rows: np.hypot(columns - x, rows - y) - radius


def make_half_plane_distance(x, y, angle):
    """Return the signed distance function of a half-plane whose normal has `angle`, in radians."""
    return lambda columns, rows: (columns - x) * np.cos(angle) + (rows - y) * np.sin(angle)


def render_scene(distance, size, blur=0, noise=0, seed=0):
    """Render a signed distance function as antialiased RGB, 130 gray levels brighter inside."""
    margin = round(4 * blur) + 1  # The filter's mirror padding would bend a blurred edge.
    rows, columns = np.ogrid[-margin : size[0] + margin, -margin : size[1] + margin]
    coverage = gaussian_filter(np.clip(0.5 - distance(columns, rows), 0, 1), blur)
    gray = 60 + 130 * coverage[margin:-margin, margin:-margin]
    gray += np.random.default_rng(seed).normal(0, noise, size) if noise else 0
    return np.dstack([gray.clip(0, 255).round().astype(np.uint8)] * 3)


def compute_rms_distance(distance, points):
    """Return the root mean square of `distance` over `points` (N, 2), given as x and y."""
    return float(np.sqrt(np.mean(distance(*np.transpose(points)) ** 2)))


def find_pixel_coordinates(mask):
    """Return the x and y of the nonzero pixels, (N, 2)."""
    return np.argwhere(mask)[:, ::-1]
