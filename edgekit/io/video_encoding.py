"""Encoding frames as an H.264 clip in an MP4 file."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from edgekit._utils.cores import count_usable_cores
from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.io.files import stage_file
from edgekit.io.ownership import record_files
from edgekit.io.video import BT709, ClipInfo, Frame

with explain_missing_packages():
    import av
    from av.container import OutputContainer
    from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

_CODEC: Final = "libx264"
_MAX_SIDE_LENGTH = 16384  # The limit of x264.
_PIXELS_PER_THREAD = 2**18  # On smaller frames, more threads only add latency and CPU time.
# Slower presets would cost a noticeable fraction of the model's time.
_MAP_OPTIONS = {"preset": "ultrafast", "qp": "0", "coder": "cabac"}
_OVERLAY_OPTIONS = {"preset": "ultrafast", "crf": "18"}


class ClipWriter:
    """Appends frames to a clip. `create_clip` creates one, and describes the arguments."""

    def __init__(self, container: OutputContainer, info: ClipInfo, is_color: bool) -> None:
        options = _OVERLAY_OPTIONS if is_color else _MAP_OPTIONS
        self._stream = container.add_stream(_CODEC, info.frame_rate, options)
        self._container, self._time_base, self._is_color = container, info.time_base, is_color
        self._durations: dict[int | None, int] = {}
        self._reformatter = VideoReformatter()
        context = self._stream.cctx
        context.height, context.width = info.size
        context.time_base = self._stream.time_base = info.time_base
        context.sample_aspect_ratio = info.pixel_aspect_ratio
        max_threads = math.ceil(math.prod(info.size) / _PIXELS_PER_THREAD)
        context.thread_type, context.thread_count = "FRAME", min(max_threads, count_usable_cores())
        if is_color:
            # 4:2:0 plays everywhere, but cannot represent an odd height or width.
            context.pix_fmt = "yuv444p" if info.size[0] % 2 or info.size[1] % 2 else "yuv420p"
            context.colorspace = context.color_primaries = context.color_trc = BT709
            context.color_range = ColorRange.MPEG
        else:
            context.pix_fmt, context.color_range = "gray", ColorRange.JPEG

    def write_frame(self, frame: Frame) -> None:
        """Encode `frame`, whose uint8 pixels are RGB (H, W, 3), or else a map (H, W)."""
        video_frame = av.VideoFrame.from_ndarray(
            frame.pixels, "rgb24" if self._is_color else "gray"
        )
        if self._is_color:
            video_frame = self._reformatter.reformat(
                video_frame,
                format=self._stream.cctx.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
        video_frame.pts, video_frame.time_base = frame.timestamp, self._time_base
        self._durations[frame.timestamp] = frame.duration
        self._write_packets(video_frame)

    def flush(self) -> None:
        """Write the frames that the encoder has buffered, and end the stream."""
        self._write_packets(None)

    def _write_packets(self, video_frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(video_frame):
            packet.duration = self._durations.pop(packet.pts)  # The encoder does not preserve it.
            self._container.mux(packet)


@contextmanager
def create_clip(path: Path, info: ClipInfo, is_color: bool) -> Iterator[ClipWriter]:
    """Yield a writer whose clip replaces `path`, and is recorded as owned, once it is complete.

    Args:
        path: The MP4 file. Call `check_replaceable` on it first.
        info: The size and the timing.
        is_color: Whether the frames are RGB, which is compressed with loss. Maps are lossless.

    Raises:
        EdgekitError: If the frames are too large, or FFmpeg cannot encode them.
    """
    if max(info.size) > _MAX_SIDE_LENGTH:
        raise EdgekitError(
            f"Cannot write {path}: H.264 holds at most {_MAX_SIDE_LENGTH} pixels a side, but the "
            f"frames have size {info.size}. Set --max-side."
        )
    if _CODEC not in av.codecs_available:
        raise EdgekitError(
            f"Cannot write {path}: this build of PyAV lacks {_CODEC}. Install PyAV's own wheel."
        )
    # The time scale of the movie would otherwise round the first timestamp to milliseconds.
    options = {"movflags": "faststart", "movie_timescale": str(info.time_base.denominator)}
    with stage_file(path) as partial_path:
        # The prefix keeps a name such as "http:x" from being read as a URL.
        container = av.open(f"file:{partial_path}", "w", "mp4", container_options=options)
        try:
            writer = ClipWriter(container, info, is_color)
            yield writer
            writer.flush()
            container.close()
        except av.FFmpegError as error:
            raise EdgekitError(f"Cannot write {path}: {error.strerror}.") from None
        finally:
            with suppress(av.FFmpegError):
                container.close()
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    record_files([path])
