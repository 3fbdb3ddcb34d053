import numpy as np
import pytest
from skimage.morphology import thin

from edgekit.ops.warping import warp_lines


def warp_by_definition(lines, matrix, size):
    points, output = set(map(tuple, np.argwhere(lines)[:, ::-1])), np.zeros(size[::-1], bool)
    for x, y in points:
        for dx, dy in (0, 0), (1, 0), (0, 1), (1, 1), (-1, 1):
            has_corner = dx and dy and {(x + dx, y), (x, y + dy)} & points
            if (x + dx, y + dy) in points and not has_corner:
                start, end = np.floor(np.array([[x, y, 1], [x + dx, y + dy, 1]]) @ matrix.T + 0.5)
                step_count = max(int(np.abs(end - start).max()), 1)
                for step in range(step_count + 1):
                    column, row = (start + np.rint((end - start) * step / step_count)).astype(int)
                    if 0 <= column < size[0] and 0 <= row < size[1]:
                        output[row, column] = True
    return thin(output)


@pytest.mark.parametrize("seed", range(20))
def test_warp_matches_per_pixel_definition(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 12), [1, 61, 62, 63, 64, 65, 127, 140][seed % 8]
    lines = rng.random((2, height, width)) < rng.uniform(0.05, 0.5)
    rotation = rng.uniform(0.5, 3) * np.exp(2j * np.pi * rng.random())
    linear = np.array([[rotation.real, -rotation.imag], [rotation.imag, rotation.real]])
    size = tuple(rng.integers(20, 200, 2).tolist())
    matrix = np.column_stack([linear, np.divide(size, 2) - linear @ (width / 2, height / 2)])
    expected = [warp_by_definition(plane, matrix, size) for plane in lines]
    assert np.array_equal(warp_lines(lines, matrix, size), expected)
