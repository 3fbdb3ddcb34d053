"""Clips, beside `many` on their decoded frames."""

from collections import deque
from pathlib import Path

import numpy as np
from PIL import Image

from tests.benchmarks.rows import Job, Row, make_command_job


def save_panning_clip(
    directory: Path, frame_count: int, size: tuple[int, int] = (360, 640)
) -> Path:
    """Write an H.264 clip of `size` (height, width) that pans over a photo."""
    from skimage import data

    from tests.clips import save_clip

    height, width = size
    scene = np.array(Image.fromarray(data.coffee()).resize((width + 100, height)))
    offsets = (abs(index % 200 - 100) for index in range(frame_count))
    return save_clip(directory / "clip.mp4", [scene[:, left : left + width] for left in offsets])


def prepare_command(directory: Path, frame_count: int) -> Job:
    clip = save_panning_clip(directory, frame_count)
    return make_command_job("predict", clip, "--out", directory / "out", "--device", "cpu")


def prepare_writing(directory: Path, frame_count: int, overlay: bool = False, **options) -> Job:
    import edgekit
    from edgekit.inference.formats import Style
    from edgekit.inference.planning import plan
    from edgekit.inference.writing import write_predictions

    model, style = edgekit.load(device="cpu"), Style(overlay=overlay)
    jobs = plan([save_panning_clip(directory, frame_count, **options)], directory / "out", style)
    return lambda: list(write_predictions(model, jobs, style))


def prepare_many(directory: Path, frame_count: int, overlay: bool = False, **options) -> Job:
    import edgekit
    from edgekit.io.video import read_frames

    model = edgekit.load(device="cpu")
    frames = list(read_frames(save_panning_clip(directory, frame_count, **options)))
    return lambda: deque(model.many(frames, overlay=overlay), maxlen=0)


_MANY = "`many` on the decoded frames"
ROWS = [
    Row("`edgekit predict clip.mp4`, 640 x 360", prepare_command, 10, "frames"),
    Row("`write_predictions` on a clip", prepare_writing, 10, "frames", _MANY, prepare_many),
]
