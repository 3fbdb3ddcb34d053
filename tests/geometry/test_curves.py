import numpy as np
import pytest
from scipy import ndimage
from skimage import morphology

from edgekit.geometry.curves import extract_curves, extract_ridges
from edgekit.geometry.snapping import snap_curves
from tests.scenes import (
    compute_rms_distance,
    make_disc_distance,
    make_half_plane_distance,
    render_scene,
)

ROWS, COLUMNS = np.mgrid[:64, :80]


def get_coordinates(curves):
    return np.stack([curves.points.real, curves.points.imag], axis=1)


@pytest.mark.parametrize("seed", range(10))
def test_upscaling_preserves_connected_components(seed):
    lines = morphology.thin(np.random.default_rng(seed).random((12, 15)) < 0.35)
    lines &= ndimage.convolve(lines * 1, np.ones((3, 3)), mode="constant") > 1
    upscaled = np.zeros((60, 75), bool)
    indices, _ = (
        extract_curves(lines).rescale(lines.shape, upscaled.shape).rasterize(upscaled.shape)
    )
    upscaled.ravel()[indices] = True
    assert np.array_equal(upscaled[2::5, 2::5], lines)
    assert ndimage.label(upscaled, np.ones((3, 3)))[1] == ndimage.label(lines, np.ones((3, 3)))[1]


def test_ring_ridge_is_one_closed_curve_through_peak_pixels():
    ring = make_disc_distance(40.3, 31.6, 20.2)
    edges = np.exp(-2 * ring(COLUMNS, ROWS) ** 2).astype(np.float32)
    curves = extract_ridges(edges, 0.1)
    assert compute_rms_distance(ring, get_coordinates(curves)) < 0.1
    assert (curves.degrees == 2).all()
    assert edges.ravel()[curves.pixels].min() > 0.6


@pytest.mark.parametrize("angle", np.linspace(0, 6, 7))
def test_offset_line_snaps_to_chromatic_step_edge(angle):
    edge = make_half_plane_distance(40.2, 31.7, angle)
    image = render_scene(edge, ROWS.shape)
    image[..., 1], image[..., 2] = 250 - image[..., 0], 0
    is_inner = np.hypot(COLUMNS - 40, ROWS - 32) < 22
    initial_curves = extract_curves(
        morphology.thin(is_inner & (abs(edge(COLUMNS, ROWS) - 1.3) < 0.7))
    )
    assert (
        compute_rms_distance(
            edge, get_coordinates(snap_curves(initial_curves.smooth_points(6), image, 6))
        )
        < 0.15
    )


@pytest.mark.parametrize("channel_count", [1, 5])
def test_snapping_supports_any_channel_count(channel_count):
    image = np.full((*ROWS.shape, channel_count), 40, np.uint8)
    image[32:, :, -1] = 200
    snapped = snap_curves(extract_curves(ROWS == 30), image, 6)
    assert snapped.points.imag == pytest.approx(31.5, abs=0.05)


@pytest.mark.parametrize("ridge_width", [0, 1, 2, 3, 4])
def test_points_do_not_move_on_ridge_or_uniform_region(ridge_width):
    image = np.full((*ROWS.shape, 3), 200, np.uint8)
    image[30 - ridge_width // 2 : 30 + (ridge_width + 1) // 2] = 40
    initial_curves = extract_curves(ROWS == 30)
    assert abs(snap_curves(initial_curves, image, 6).points - initial_curves.points).max() < 0.1
