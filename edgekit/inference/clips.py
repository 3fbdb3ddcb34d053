"""Predicting a clip as a stream: decoding, inference and encoding overlap, in constant memory."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.console import track_progress
from edgekit.inference.batching import create_io_map
from edgekit.inference.prediction import Prediction
from edgekit.inference.predictor import Predictor
from edgekit.io.video import ClipInfo, Frame, open_clip
from edgekit.io.video_encoding import ClipWriter, create_clip


def write_clip(
    predictor: Predictor,
    path: Path,
    outputs: Sequence[Path],
    render: Callable[[Prediction], Sequence[NDArray[np.uint8]]],
    show_progress: bool = False,
) -> None:
    """Predict each frame of the clip `path`, and write the results as clips with its timing.

    Args:
        predictor: The model.
        path: The input clip.
        outputs: The MP4 files. None is replaced unless all frames could be read.
        render: Returns a map (H, W) or an RGB image (H, W, 3) for each of `outputs`.
        show_progress: Show a progress bar if standard error is a terminal.

    Raises:
        EdgekitError: If the clip cannot be read, does not fit the model, or cannot be encoded.
    """
    with open_clip(path) as (info, frames), ExitStack() as stack:
        map_concurrently = create_io_map(math.prod(info.size))
        pending_timings: deque[tuple[int, int]] = deque()

        def read_pixels() -> Iterator[NDArray]:
            for frame in frames:
                pending_timings.append((frame.timestamp, frame.duration))
                yield frame.pixels

        writers: list[ClipWriter] = []
        rendered_images: dict[int, Sequence[NDArray[np.uint8]]] = {}
        written_count, write_lock = 0, Lock()

        def write_images(images: Sequence[NDArray[np.uint8]]) -> None:
            if not writers:
                for output, image in zip(outputs, images, strict=True):
                    clip = create_clip(output, _resize_clip(info, image), image.ndim == 3)
                    writers.append(stack.enter_context(clip))
            timing = pending_timings.popleft()
            for writer, image in zip(writers, images, strict=True):
                writer.write_frame(Frame(image, *timing))

        def write_prediction(item: tuple[int, Prediction]) -> None:
            """Render a frame, then encode the consecutive frames from `written_count` on."""
            nonlocal written_count
            index, prediction = item
            rendered_images[index] = render(prediction)
            with write_lock:
                while written_count in rendered_images:
                    write_images(rendered_images.pop(written_count))
                    written_count += 1

        predictions = predictor.pipeline.predict(
            map_concurrently(predictor.preprocess, read_pixels())
        )
        results = map_concurrently(write_prediction, enumerate(predictions))
        try:
            total = info.estimated_frame_count
            deque(track_progress(results, total, path.name) if show_progress else results, maxlen=0)
        finally:
            if isinstance(results, Generator):  # Its threads must end before the clips are closed.
                results.close()


def _resize_clip(info: ClipInfo, image: NDArray) -> ClipInfo:
    """Return `info` with the size of `image`, which `max_side` may have reduced."""
    return info._replace(size=(image.shape[0], image.shape[1]))
