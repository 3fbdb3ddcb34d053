import numpy as np
import pytest
import torch

from edgekit.data.teacher_maps import TeacherMapCache
from edgekit.models.checkpoint import Checkpoint

IMAGE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


@pytest.mark.parametrize("byte_count", [0, 20, 1000])
def test_truncated_map_is_recomputed(tmp_path, byte_count):
    cache = TeacherMapCache(Checkpoint.open("default"), tmp_path)
    cache.compute_missing([IMAGE], 1, torch.device("cpu"))
    path = cache.get_path(IMAGE)
    expected = path.read_bytes()
    path.write_bytes(expected[:byte_count])
    cache.compute_missing([IMAGE], 1, torch.device("cpu"))
    assert path.read_bytes() == expected


def test_path_depends_on_weights_and_pixels(tmp_path):
    teacher = Checkpoint.open("default")
    name = next(name for name in teacher.weights if name.startswith("detector."))
    retrained = Checkpoint(teacher.config, {**teacher.weights, name: teacher.weights[name] + 1})
    paths = {
        TeacherMapCache(checkpoint, tmp_path).get_path(image)
        for checkpoint in (teacher, retrained)
        for image in (IMAGE, IMAGE[::-1])
    }
    assert len(paths) == 4
