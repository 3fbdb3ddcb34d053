import socket
from fractions import Fraction
from itertools import pairwise

import av
import cv2
import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.io.ownership import is_owned
from edgekit.io.video import open_clip, read_frames
from edgekit.io.video_encoding import create_clip
from edgekit.io.video_files import is_clip
from tests.clips import decode_clip, make_frames, save_clip

CODECS = {
    "a.mp4": "libx264",
    "a.mov": "mpeg4",
    "a.mkv": "libx264",
    "a.webm": "libvpx-vp9",
    "a.avi": "mpeg4",
    "a.flv": "libx264",
}
NOISE = np.random.default_rng(0).integers(0, 256, (12, 32, 48, 3), np.uint8)


def copy_clip(source, output, is_color=True):
    with open_clip(source) as (info, frames), create_clip(output, info, is_color) as writer:
        for frame in frames:
            writer.write_frame(frame if is_color else frame._replace(pixels=frame.pixels[..., 0]))
    return output


@pytest.mark.parametrize("name", CODECS)
def test_copy_preserves_frames_timing_and_colors(name, tmp_path):
    source = save_clip(tmp_path / name, make_frames(), CODECS[name])
    expected, expected_times, _ = decode_clip(source)
    actual, actual_times, _ = decode_clip(copy_clip(source, tmp_path / "out.mp4"))
    assert actual_times == expected_times
    assert np.median(abs(actual.astype(int) - expected), axis=(0, 1, 2)).max() <= 2
    assert is_owned(tmp_path / "out.mp4")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("timestamps", [[0, 33, 40, 500, 501, 9000], [700, 740, 780], [0]])
def test_variable_frame_rate_is_preserved(name, timestamps, tmp_path):
    frames, time_base = make_frames(len(timestamps)), Fraction(1, 1000)
    source = save_clip(tmp_path / name, frames, timestamps=timestamps, time_base=time_base)
    _, times, end_time = decode_clip(copy_clip(source, tmp_path / "out.mp4"))
    assert times == [timestamp * time_base for timestamp in timestamps]
    assert end_time > times[-1]


@pytest.mark.parametrize("name", ["a.ts", "a.h264", "a.avi"])
def test_missing_and_restarting_timestamps_become_regular(name, tmp_path):
    source = save_clip(tmp_path / name, make_frames(40))
    repeat_count = 1 if name == "a.avi" else 2
    source.write_bytes(source.read_bytes() * repeat_count)
    _, times, _ = decode_clip(copy_clip(source, tmp_path / "out.mp4"))
    assert len(times) == 40 * repeat_count
    assert times[0] < 0.1
    intervals = [float(end - start) for start, end in pairwise(times)]
    assert intervals == pytest.approx([1001 / 30000] * len(intervals), abs=1e-4)


@pytest.mark.parametrize("size", [(31, 47), (32, 47), (1, 1)])
def test_maps_are_lossless_and_odd_sizes_are_preserved(size, tmp_path):
    frames = np.ascontiguousarray(NOISE[:3, : size[0], : size[1]])
    source = save_clip(tmp_path / "a.mkv", frames, "ffv1", "bgr0")
    maps = decode_clip(copy_clip(source, tmp_path / "maps.mp4", is_color=False), "gray")[0]
    np.testing.assert_array_equal(maps, frames[..., 0])
    np.testing.assert_array_equal(np.stack(list(read_frames(tmp_path / "maps.mp4")))[..., 1], maps)
    assert decode_clip(copy_clip(source, tmp_path / "color.mp4"))[0].shape == frames.shape


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frames_have_display_orientation(degrees, is_mirrored, tmp_path):
    def configure_stream(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    source = save_clip(tmp_path / "a.mp4", make_frames(2), configure_stream=configure_stream)
    expected = np.rot90(decode_clip(source)[0], degrees // 90, axes=(1, 2))
    expected = expected[:, :, ::-1] if is_mirrored else expected
    np.testing.assert_array_equal(list(read_frames(source)), expected)
    if not is_mirrored:  # OpenCV applies only the rotation.
        displayed = cv2.VideoCapture(str(source)).read()[1][..., ::-1]
        assert abs(displayed.astype(int) - expected[0]).mean() < 3
    with av.open(str(copy_clip(source, tmp_path / "out.mp4"))) as container:
        assert next(container.decode(video=0)).rotation == 0
        expected_ratio = Fraction(3, 4) if degrees % 180 else Fraction(4, 3)
        assert container.streams.video[0].sample_aspect_ratio == expected_ratio


def test_16_bit_gray_keeps_bit_depth(tmp_path):
    frames = NOISE[:2, ..., 0] + np.uint16(7000)
    source = save_clip(tmp_path / "a.mkv", frames, "ffv1", "gray16le")
    np.testing.assert_array_equal(list(read_frames(source)), frames)


def test_frames_are_scaled_to_first_frame_size(tmp_path):
    parts = [save_clip(tmp_path / f"{side}.ts", make_frames(3, side, side)) for side in (32, 64)]
    (source := tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert [frame.shape for frame in read_frames(source)] == [(32, 32, 3)] * 6


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})],
)
def test_truncated_file_is_rejected_before_first_frame(name, options, tmp_path):
    source = save_clip(tmp_path / name, NOISE, "mpeg4", **options)
    contents = source.read_bytes()
    for length in [*range(1, len(contents), len(contents) // 20), len(contents) - 200]:
        source.write_bytes(contents[:length])
        with pytest.raises(EdgekitError, match=f"{name}.*cut off"):
            next(read_frames(source))


def test_live_recording_without_declared_size_is_read(tmp_path):
    assert len(list(read_frames(save_clip(tmp_path / "a.mkv", NOISE, live="1")))) == len(NOISE)


def test_damaged_frames_are_reported(tmp_path, caplog):
    source = save_clip(tmp_path / "a.h264", NOISE)
    source.write_bytes(source.read_bytes()[:-300])
    assert len(list(read_frames(source))) == len(NOISE)
    assert "damaged or cut off" in caplog.text


def test_interrupted_writer_leaves_previous_file(tmp_path):
    source, output = save_clip(tmp_path / "a.mp4", make_frames()), tmp_path / "out" / "a.mp4"
    expected = copy_clip(source, output).read_bytes()

    def write_until_interrupt():
        with open_clip(source) as (info, frames), create_clip(output, info, True) as writer:
            writer.write_frame(next(frames))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_until_interrupt()
    assert output.read_bytes() == expected
    assert not list(output.parent.glob("*.partial"))


@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8", "a.ffconcat"])
@pytest.mark.parametrize(
    "template",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{url}'\n",
        "ffconcat version 1.0\nfile other.ts\n",
    ],
)
def test_playlists_are_not_followed(name, template, tmp_path):
    save_clip(tmp_path / "other.ts", make_frames())
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        (tmp_path / name).write_text(template.format(url=url))
        with pytest.raises(EdgekitError, match="Playlists are not followed"):
            next(read_frames(tmp_path / name))
        with pytest.raises(EdgekitError, match="No such file"):
            next(read_frames(url))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_file_without_video_is_rejected(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(EdgekitError, match="no video stream"):
        next(read_frames(tmp_path / "a.mp4"))


def test_typescript_is_not_detected_as_clip(tmp_path):
    (tmp_path / "source.ts").write_text("Graph.render();\n")
    assert not is_clip(tmp_path / "source.ts")
    assert is_clip(save_clip(tmp_path / "broadcast.ts", make_frames()))
    assert is_clip(tmp_path / "IMG_0001.MOV")
