"""Decoding clips with PyAV, one frame at a time and in their displayed orientation."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.io.image_files import MAX_PIXELS, CorruptFileError
from edgekit.io.rasters import TRANSPOSED_ORIENTATIONS, apply_orientation
from edgekit.io.video_files import read_declared_size

with explain_missing_packages():
    import av
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

log = logging.getLogger(__name__)

BT709 = 1
"""The code of BT.709 in ITU-T H.273: as a matrix, as primaries and as a transfer function."""

_HDR_TRANSFER_FUNCTIONS = (16, 18)  # PQ and HLG
# Playlists and manifests name further files and URLs. Their demuxers are not in this list, and no
# demuxer may use a protocol, so that FFmpeg reads only the file object that it is given.
_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,asf,flv,ogg,mxf,mpeg,mpegts,mpegvideo,yuv4mpegpipe,h264,"
    "hevc",
    "protocol_whitelist": "none",
}
_DEFAULT_FRAME_RATE = 25  # FFmpeg's, for a stream without timing.
_MAX_TIMESTAMP_JITTER_SECONDS = 1  # A longer step backward is a restart of the recorder's clock.
# By the signs of (a, b, c, d) in a display matrix, which maps (x, y) to (ax + cy, bx + dy).
_EXIF_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Frame(NamedTuple):
    """One image of a clip. Times are in units of the clip's `time_base`."""

    pixels: NDArray
    """uint8 RGB (H, W, 3), or (H, W): a uint8 map, or a frame of a uint16 grayscale clip."""
    timestamp: int
    """When the frame is shown. It increases strictly."""
    duration: int


class ClipInfo(NamedTuple):
    """The properties of a clip, as it is displayed."""

    size: tuple[int, int]
    """(height, width)."""
    time_base: Fraction
    """The unit of timestamps, in seconds."""
    frame_rate: Fraction
    """The mean number of frames per second."""
    pixel_aspect_ratio: Fraction
    estimated_frame_count: int | None


def read_frames(path: str | os.PathLike[str]) -> Iterator[NDArray]:
    """Yield the pixels of each frame of a clip, for `model.many`.

    Yields:
        uint8 RGB (H, W, 3), or uint16 (H, W) for a 16-bit grayscale clip.

    Raises:
        EdgekitError: As `open_clip` does.
    """
    with open_clip(path) as (_, frames):
        for frame in frames:
            yield frame.pixels


@contextmanager
def open_clip(path: str | os.PathLike[str]) -> Iterator[tuple[ClipInfo, Iterator[Frame]]]:
    """Open the main video stream of a local file. Read its frames inside the block.

    Yields:
        The clip's properties, and its frames. All frames are scaled to the size of the first.

    Raises:
        EdgekitError: If the file is missing, truncated, corrupt, a playlist, or has no video. An
            error inside the stream is raised when the iteration reaches it.
    """
    path = expand_path(path)
    with ExitStack() as stack:
        with _wrap_read_errors(path):
            container = _open_container(path, stack)
            stream = _select_stream(container, path)
            decoded_frames = _decode_frames(container, stream, path)
            first_frame = next(decoded_frames, None)
        if first_frame is None:
            raise CorruptFileError.from_reason(path, "it has no frame that can be decoded")
        orientation = _read_orientation(first_frame)
        info = _describe_clip(container, stream, first_frame, orientation)
        # A broadcast's timestamps count from an arbitrary time, and may wrap around.
        has_arbitrary_start = bool(container.format.flags & av.format.Flags.ts_discont.value)
        all_frames = chain([first_frame], decoded_frames)
        yield info, _convert_frames(all_frames, info, orientation, has_arbitrary_start, path)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise CorruptFileError.from_reason(path, error.strerror) from None
    except OSError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror or error}.") from None


def _open_container(path: Path, stack: ExitStack) -> InputContainer:
    file = stack.enter_context(path.open("rb"))
    file_size = os.fstat(file.fileno()).st_size
    if not file_size:
        raise EdgekitError(f"Cannot read {path}: it is empty. Copy or save it again.")
    if file_size < (declared_size := read_declared_size(file)):
        raise CorruptFileError(
            f"Cannot read {path}: it is cut off after {file_size:,} of at least {declared_size:,} "
            "bytes. Copy it again, or save its intact part with `ffmpeg -i CLIP -c copy new.mkv`."
        )
    file.seek(0)
    try:
        container = av.open(file, "r", container_options=_CONTAINER_OPTIONS)
    except av.FFmpegError:
        raise EdgekitError(
            f"Cannot read {path}: it is cut off, or is not a clip in a supported container, such "
            "as MP4, MOV, MKV, WebM or AVI. Playlists are not followed. Copy or convert it."
        ) from None
    stack.callback(container.close)
    return container


def _select_stream(container: InputContainer, path: Path) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or (
        stream.disposition & av.stream.Disposition.attached_pic
    ):
        raise EdgekitError(f"Cannot read {path}: it is cut off, or has no video stream.")
    if stream.cctx is None:
        raise EdgekitError(f"Cannot read {path}: its codec is not supported. Convert it to H.264.")
    stream.cctx.thread_type = "AUTO"
    stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}
    return stream


def _decode_frames(
    container: InputContainer, stream: av.VideoStream, path: Path
) -> Iterator[av.VideoFrame]:
    """Yield the frames in display order, each with its best known timestamp as `pts`."""
    frame_count = damaged_count = 0
    # AVI stores only decoding times. The frames take them in order, after their reordering.
    is_avi, decoding_times = container.format.name == "avi", deque[int | None]()
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if frame_count:
                raise
            continue  # A recording of a stream may start between two keyframes.
        if is_avi and packet.size:
            decoding_times.append(packet.dts)
        for frame in frames:
            frame.pts = decoding_times.popleft() if decoding_times else frame.best_effort_timestamp
            frame_count += 1
            damaged_count += bool(frame.is_corrupt or frame.decode_error_flags)
            yield frame
    if damaged_count:
        log.warning(
            "%s is damaged or cut off. The decoder filled in missing data in %d of its %d frames.",
            path,
            damaged_count,
            frame_count,
        )


def _read_orientation(frame: av.VideoFrame) -> int:
    """Return the EXIF orientation that is nearest to the frame's display matrix."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    coefficients = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _EXIF_ORIENTATIONS.get(tuple(np.sign(coefficients).tolist()), 1)


def _describe_clip(
    container: InputContainer, stream: av.VideoStream, frame: av.VideoFrame, orientation: int
) -> ClipInfo:
    size, aspect_ratio = (frame.height, frame.width), _to_fraction(stream.sample_aspect_ratio, 1)
    if orientation in TRANSPOSED_ORIENTATIONS:
        size, aspect_ratio = size[::-1], 1 / aspect_ratio
    frame_rate = _to_fraction(stream.average_rate or stream.guessed_rate, _DEFAULT_FRAME_RATE)
    frame_count = stream.frames or round((container.duration or 0) / av.time_base * frame_rate)
    time_base = _to_fraction(stream.time_base, 1 / frame_rate)
    return ClipInfo(size, time_base, frame_rate, aspect_ratio, frame_count or None)


def _to_fraction(value: "av.AVRational | None", default: Fraction | int) -> Fraction:
    return Fraction(value.numerator, value.denominator) if value else Fraction(default)


def _convert_frames(
    frames: Iterator[av.VideoFrame],
    info: ClipInfo,
    orientation: int,
    has_arbitrary_start: bool,
    path: Path,
) -> Iterator[Frame]:
    """Convert decoded frames to arrays, and repair missing or unordered timestamps."""
    height, width = info.size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else info.size
    mean_duration = max(round(1 / (info.frame_rate * info.time_base)), 1)
    reformatter = VideoReformatter()
    previous, next_timestamp, offset = -1, 0, 0
    with _wrap_read_errors(path):
        for frame in frames:
            timestamp = next_timestamp if frame.pts is None else frame.pts + offset
            if previous < 0:
                is_restart = has_arbitrary_start or timestamp < 0
            else:
                is_restart = (previous - timestamp) * info.time_base > _MAX_TIMESTAMP_JITTER_SECONDS
            if is_restart:
                offset, timestamp = offset + next_timestamp - timestamp, next_timestamp
            timestamp = max(timestamp, previous + 1)
            duration = frame.duration if frame.duration > 0 else mean_duration
            previous, next_timestamp = timestamp, timestamp + duration

            pixels = _convert_pixels(frame, reformatter, height, width)
            yield Frame(apply_orientation(pixels, orientation), timestamp, duration)


def _convert_pixels(
    frame: av.VideoFrame, reformatter: VideoReformatter, height: int, width: int
) -> NDArray:
    pixel_format = "gray16le" if frame.format.name.startswith("gray16") else "rgb24"
    # Without tone mapping, an HDR frame would lose up to half of its contrast.
    target = BT709 if frame.color_trc in _HDR_TRANSFER_FUNCTIONS else None
    return reformatter.reformat(
        frame, width, height, pixel_format, dst_color_trc=target, dst_color_primaries=target
    ).to_ndarray()
