import numpy as np
import pytest

from edgekit.geometry.profiles import classify_line_profile
from tests.scenes import make_disc_distance, render_scene

ROWS, COLUMNS = np.mgrid[:160, :160]
DISC = make_disc_distance(80.3, 79.6, 50)


@pytest.mark.parametrize("is_misplaced", [False, True])
@pytest.mark.parametrize("width", [None, 4, 13, 30])
def test_steps_and_ridges_are_classified_despite_noise_and_misplaced_labels(width, is_misplaced):
    distance = (lambda x, y: width / 2 - abs(DISC(x, y))) if width else DISC
    image = render_scene(distance, ROWS.shape, blur=1, noise=15)
    label_offset = is_misplaced * (width / 8 if width else 1.5)
    lines = abs(DISC(COLUMNS, ROWS) - label_offset) < 0.7
    assert classify_line_profile([(image, lines)]) == ("ridge" if width else "step")


def test_outline_of_small_object_is_step():
    disc = make_disc_distance(80.3, 79.6, 5)
    lines = abs(disc(COLUMNS, ROWS)) < 0.7
    assert classify_line_profile([(render_scene(disc, ROWS.shape, noise=5), lines)]) == "step"


def test_profile_is_unknown_without_labels_or_contrast():
    image = np.zeros((*ROWS.shape, 1), np.uint8)
    assert classify_line_profile([(image, ROWS < 0), (image, ROWS == 9)]) is None
