"""Writing and inspecting clips directly with PyAV, independently of edgekit's reader and writer."""

from fractions import Fraction

import av
import numpy as np


def make_frames(frame_count=6, height=32, width=48):
    """Return RGB frames of a yellow square that moves over a blue background."""
    frames = np.full((frame_count, height, width, 3), (30, 60, 160), np.uint8)
    for index, frame in enumerate(frames):
        left = 4 + 2 * index % (width // 2)
        frame[height // 8 : height // 2, left : left + width // 3] = (230, 200, 40)
    return frames


def save_clip(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    *,
    timestamps=None,
    time_base=Fraction(1001, 30000),
    configure_stream=lambda stream: None,
    **container_options,
):
    """Encode RGB or 16-bit gray `frames`. The container follows the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, Fraction(30000, 1001))
        context = stream.cctx
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt, context.time_base, context.thread_count = pixel_format, time_base, 1
        configure_stream(stream)
        for timestamp, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray16le")
            frame.pts, frame.time_base = timestamp, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_clip(path, pixel_format="rgb24"):
    """Return the stored frames, their times in seconds, and the time at which the last one ends."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    time_base = Fraction(frames[0].time_base.numerator, frames[0].time_base.denominator)
    pixels = np.stack([frame.to_ndarray(format=pixel_format) for frame in frames])
    times = [frame.pts * time_base for frame in frames]
    return pixels, times, times[-1] + frames[-1].duration * time_base
