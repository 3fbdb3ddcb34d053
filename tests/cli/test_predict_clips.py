import io
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

import edgekit
from edgekit import EdgekitError
from edgekit._utils import console
from edgekit.cli import app
from edgekit.images import quantize
from edgekit.inference import pipeline
from edgekit.inference.clips import write_clip
from tests.clips import decode_clip, make_frames, save_clip


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    return edgekit.load("canny", device="cpu")


def predict(*arguments, out="out"):
    app(["predict", *arguments, "--out", out, "--model", "canny"], standalone_mode=False)


def list_files(directory):
    paths = Path(directory).rglob("[!.]*.*")
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_clip_maps_match_frame_maps_and_timestamps(model):
    timing = {"timestamps": [0, 10, 15, 300], "time_base": Fraction(1, 100)}
    save_clip(Path("a.mov"), make_frames(4, 33, 47), pixel_format="yuv444p", **timing)
    frames, expected_times, _ = decode_clip("a.mov")
    predict("a.mov")
    maps, times, _ = decode_clip("out/a.mp4", "gray")
    assert times == expected_times
    assert maps.any()
    np.testing.assert_array_equal(maps, [quantize(model(frame)) for frame in frames])
    predict("a.mov", "--lines", "--invert")
    expected = [~model.lines(frame) * 255 for frame in frames]
    np.testing.assert_array_equal(decode_clip("out/a.mp4", "gray")[0], expected)
    predict("a.mov", "--max-side", "20")
    assert decode_clip("out/a.mp4", "gray")[0].shape == (4, 14, 20)


def test_clip_overlay_matches_frame_overlays(model):
    frames = decode_clip(save_clip(Path("a.mp4"), make_frames(3, 64, 96)))[0]
    predict("a.mp4", "--overlay", "--lines", "--color", "white", "--width", "4")
    expected = np.stack([model.draw_overlay(frame, "white", 4) for frame in frames]).astype(int)
    assert abs(decode_clip("out/a.mp4")[0] - expected).mean() < abs(frames - expected).mean() / 3


def test_mixed_directory_with_truncated_clip(caplog):
    for name in "a.mov", "nested/b.mkv", "nested/b.avi", "cut.mkv":
        save_clip(Path("in", name), make_frames(2))
    Image.fromarray(make_frames(1)[0]).save("in/a.jpg")
    Path("in/source.ts").write_text("export {};\n")
    Path("in/cut.mkv").write_bytes(Path("in/cut.mkv").read_bytes()[:-100])
    with pytest.raises(EdgekitError, match=r"1 of 5 .* The others were written"):
        predict("in")
    assert "cut.mkv: it is cut off" in caplog.text
    assert list_files("out") == ["a.mp4", "a.png", "nested/b.avi.mp4", "nested/b.mkv.mp4"]

    predict("in", "--format", "svg", out="drawings")
    assert "Skipped 4 clips" in caplog.text
    assert list_files("drawings") == ["a.svg"]
    with pytest.raises(EdgekitError, match=r"a\.mov is a clip"):
        predict("in/a.mov", "--regions")


def test_only_unmodified_outputs_are_replaced():
    save_clip(Path("in/a.mov"), make_frames(2))
    for _ in range(2):
        predict("in", out="in")
    assert list_files("in") == ["a.mov", "a.mp4"]
    expected = save_clip(Path("in/a.mp4"), make_frames(3)).read_bytes()
    with pytest.raises(EdgekitError, match="did not write"):
        predict("in/a.mov", out="in")
    with pytest.raises(EdgekitError, match="inputs would be lost"):
        predict("in/a.mp4", "--overwrite", out="in")
    assert Path("in/a.mp4").read_bytes() == expected


def test_missing_pyav_is_named_and_images_are_still_written(monkeypatch, caplog):
    save_clip(Path("in/a.mp4"), make_frames(2))
    Image.fromarray(make_frames(1)[0]).save("in/b.png")
    monkeypatch.setitem(sys.modules, "av", None)
    for name in "inference.clips", "io.video", "io.video_encoding":
        monkeypatch.delitem(sys.modules, f"edgekit.{name}")
    predict("in")
    assert "Skipped 1 clips" in caplog.text
    with pytest.raises(EdgekitError, match="1 of 2"):
        predict("in/a.mp4", "in/b.png", out="named")
    assert caplog.text.count("pip install av") == 2
    assert list_files("out") == list_files("named") == ["b.png"]


def test_wrong_color_count_is_not_reported_as_unreadable_clip():
    save_clip(Path("a.mp4"), make_frames(2))
    with pytest.raises(EdgekitError, match="`color` has 2 colors"):
        predict("a.mp4", "--overlay", "--color", "red", "--color", "blue")


def test_progress_shows_clip_name(monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=100)
    monkeypatch.setattr(console, "stderr_console", terminal)
    save_clip(Path("[red]a.mp4"), make_frames(2))
    predict("[red]a.mp4")
    assert "[red]a.mp4" in terminal.file.getvalue()


def test_memory_is_independent_of_clip_length(model, monkeypatch):
    monkeypatch.setattr(pipeline, "_CPU_BATCH_PIXELS", 1)
    monkeypatch.setattr(pipeline, "_MAX_CONCURRENT_CPU_BATCHES", 1)
    monkeypatch.setattr("edgekit.inference.batching.count_usable_cores", lambda: 1)

    def measure_peak_bytes(frame_count):
        path = save_clip(Path("a.mp4"), make_frames(frame_count, 64, 96))
        tracemalloc.start()
        write_clip(model, path, [Path("out.mp4")], lambda result: [quantize(result.crisp)])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    short_peak_bytes = measure_peak_bytes(30)
    assert measure_peak_bytes(300) < 1.5 * short_peak_bytes
