import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin
from skimage import data
from typer.testing import CliRunner

import edgekit
from edgekit import EdgekitError
from edgekit.cli import app
from edgekit.images import quantize, read_image
from edgekit.inference import batching
from tests import commands
from tests.inference.toys import make_checkpoint, make_image

GDAL_NODATA_TAG = 42113


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    make_checkpoint().save(path := tmp_path_factory.mktemp("model") / "model.ckpt")
    return path


@pytest.fixture(scope="module")
def model(model_path):
    return edgekit.load(model_path)


@pytest.fixture
def predict(model_path, tmp_path, monkeypatch):
    """Run the command in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_predict(*arguments, out="out"):
        arguments = ["predict", "--model", str(model_path), "--out", out, *arguments]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    return run_predict


def save_image(name, pixels=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else None
    (image or Image.fromarray(make_image() if pixels is None else pixels)).save(name, **options)


def read_pixels(name):
    with Image.open(name) as image:
        return np.array(image)


def list_files(directory):
    return sorted(
        p.relative_to(directory).as_posix() for p in Path(directory).rglob("*") if p.is_file()
    )


def assert_map(name, expected):
    """Batching and threading change the rounding, by up to one gray level."""
    np.testing.assert_allclose(read_pixels(name), quantize(expected).astype(int), atol=1, rtol=0)


@pytest.mark.parametrize("max_buffered_pixels", [batching._MAX_BUFFERED_PIXELS, 1])
def test_directory_is_mirrored_with_scored_maps(predict, model, monkeypatch, max_buffered_pixels):
    monkeypatch.setattr(batching, "_MAX_BUFFERED_PIXELS", max_buffered_pixels)
    stems = ["a.1", "deep/er/b", "deep/é [x] y", "z"]
    images = [make_image(*size, i) for i, size in enumerate([(24, 31), (1, 1), (31, 24), (24, 31)])]
    for stem, pixels in zip(stems, images, strict=True):
        save_image(f"in/{stem}.BMP", pixels)
    for name in "Thumbs.db", "._a.1.BMP", "notes.txt":
        Path("in", name).write_text("not an image")
    predict("in")
    predict("in", "--raw", out="raw")
    assert list_files("out") == [f"{stem}.png" for stem in stems]
    for stem, maps in zip(stems, model.predict_maps(images), strict=True):
        np.testing.assert_array_equal(
            read_pixels(f"out/{stem}.png"), quantize(maps.crisp), strict=True
        )
        np.testing.assert_array_equal(
            read_pixels(f"raw/{stem}.png"), quantize(maps.raw), strict=True
        )


def test_color_modes_and_orientations_match_plain_copy(predict, model):
    color, gray = Image.fromarray(make_image()), make_image()[..., 0]
    palette, exif = color.quantize(64), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = color.transpose(Image.Transpose.ROTATE_90)
    cases = {
        "webp.webp": (color, {"lossless": True}, color),
        "rgba.png": (color.convert("RGBA"), {}, color),
        "cmyk.tif": (color.convert("CMYK"), {}, color),
        "turned.png": (rotated, {"exif": exif}, color),
        "turned too.TIFF": (rotated, {"exif": exif}, color),
        "palette.png": (palette, {}, palette.convert("RGB")),
        "grey.png": (gray, {}, np.dstack([gray] * 3)),
        "deep.png": (gray * np.uint16(257), {}, np.dstack([gray] * 3)),
    }
    for name, (pixels, options, _) in cases.items():
        save_image(f"in/{name}", pixels, **options)
    save_image("in/phone.JPG", rotated, exif=exif)
    predict("in")
    for name, (*_, plain_copy) in cases.items():
        assert_map(f"out/{Path(name).stem}.png", model(np.array(plain_copy)))
    assert_map("out/phone.png", model(np.rot90(read_pixels("in/phone.JPG"), -1)))


def test_unreadable_images_are_reported_and_rest_written(predict, model, model_path):
    for seed, name in enumerate("abd"):
        save_image(f"in/{name}.jpg", make_image(seed=seed))
    Path("in/b.jpg").write_bytes(Path("in/b.jpg").read_bytes()[:-200])
    Path("in/c.png").touch()
    arguments = "predict", "in", "gone.jpg", "--model", model_path, "--out", "out"
    errors = commands.run_edgekit(*arguments, status=2).stderr
    assert all(text in errors for text in ("b.jpg", "c.png", "gone.jpg", "3 of 5"))
    assert list_files("out") == ["a.png", "d.png"]
    assert_map("out/d.png", model("in/d.jpg"))


def test_unsupported_images_are_reported_and_system_files_ignored(predict, caplog):
    save_image("in/a.jpg")
    for name in "IMG_1.HEIC", "._IMG_1.HEIC", "Thumbs.db":
        Path("in", name).touch()
    with pytest.raises(EdgekitError, match="1 of 2 inputs"):
        predict("in")
    assert list_files("out") == ["a.png"]
    assert caplog.text.count("IMG_1.HEIC") == 1
    assert "Thumbs" not in caplog.text


def test_file_name_may_start_with_tilde(predict):
    save_image("~copy 1.jpg")
    predict(".", out="~maps")
    assert list_files("~maps") == ["~copy 1.png"]


def test_conflicting_output_names_are_made_unique(predict, model, caplog):
    outputs = {
        "x/a.bmp": "a.bmp.2.png",
        "x/a.bmp.tif": "a.bmp.png",
        "x/a.png": "a.png.png",
        "x/é.png": "é.png.png",
        "y/A.png": "A.png.2.png",
        "y/e\u0301.bmp": "e\u0301.bmp.png",
    }
    for seed, name in enumerate(outputs):
        save_image(name, make_image(seed=seed))
    predict("x", "y", "x/../x/a.bmp")
    assert list_files("out") == sorted(outputs.values())
    for name, output in outputs.items():
        assert_map(f"out/{output}", model(name))
    assert "A.png -> A.png.2.png" in caplog.text


def test_input_is_never_overwritten(predict):
    save_image("in/a.png")
    save_image("in/b.jpg")
    Path("link").symlink_to("in")
    for out in "in", "link", "in/../in":
        with pytest.raises(EdgekitError, match=r"(?s)inputs would be lost.*a\.png"):
            predict("in", "--overwrite", out=out)
    assert list_files("in") == ["a.png", "b.jpg"]
    assert np.array_equal(read_pixels("in/a.png"), make_image())


def test_only_predictions_are_replaced_without_overwrite(predict, model):
    save_image("a.jpg")
    save_image("out/a.png")
    with pytest.raises(EdgekitError, match="--overwrite"):
        predict("a.jpg")
    assert np.array_equal(read_pixels("out/a.png"), make_image())
    predict("a.jpg", "--overwrite")
    predict("a.jpg", "--raw")
    assert_map("out/a.png", model("a.jpg", raw=True))


@pytest.mark.parametrize(("out", "output"), [("in/edges", "edges/a.png"), ("in", "a.png")])
def test_outputs_inside_input_directory_are_not_read(predict, out, output):
    save_image("in/a.jpg")
    for _ in range(2):
        predict("in", out=out)
    assert list_files("in") == ["a.jpg", output]


def test_invert_threshold_overlay_and_nms_options(predict, model):
    save_image("a.png")
    edges = model(make_image())
    median = round(float(np.median(edges)), 2)
    predict("a.png", "--invert")
    assert np.array_equal(read_pixels("out/a.png"), 255 - quantize(edges))
    predict("a.png", "--threshold", str(median))
    assert np.array_equal(read_pixels("out/a.png"), (quantize(edges) / 255 >= median) * 255)
    predict("a.png", "--overlay")
    assert np.array_equal(read_pixels("out/a.png"), model.draw_overlay("a.png", lines=False))
    predict("a.png", "--overlay", "--lines", "--color", "cyan", "--width", "3")
    assert np.array_equal(read_pixels("out/a.png"), model.draw_overlay("a.png", "cyan", 3))
    predict("a.png", "--raw", "--nms")
    assert_map("out/a.png", model(make_image(), raw=True, nms=True))


def test_model_options_are_applied(predict, model_path):
    save_image("a.png")
    predict("a.png", "--scales", "0.5,1", "--max-side", "20", "--set", "detector.schedule=baseline")
    options = {"scales": [0.5, 1], "max_side": 20}
    overridden = edgekit.load(model_path, overrides=["detector.schedule=baseline"], **options)(
        make_image()
    )
    assert_map("out/a.png", overridden)
    assert abs(overridden - edgekit.load(model_path, **options)(make_image())).max() > 2 / 255


def test_svg_and_json_contain_traced_polylines(predict, model):
    save_image("a.png")
    lines = model.trace(make_image(), raw=True)
    assert lines
    for format in "json", "svg", "json", "svg":
        predict("a.png", "--raw", "--format", format)
    document = json.loads(Path("out/a.json").read_text())
    svg = ElementTree.parse("out/a.svg").getroot()
    assert (document["width"], document["height"], svg.get("viewBox")) == (31, 24, "0 0 31 24")
    elements = svg.iter("{http://www.w3.org/2000/svg}polyline")
    for line, entry, element in zip(lines, document["polylines"], elements, strict=True):
        pairs = [list(map(float, pair.split(","))) for pair in element.get("points").split()]
        assert line.points.round(2).tolist() == entry["points"] == pairs
        confidences = entry["confidence"], float(element.get("stroke-opacity"))
        assert confidences == pytest.approx((line.confidence,) * 2, abs=1e-3)


def test_lines_and_binary_maps_use_model_threshold(predict, tmp_path):
    save_image("a.png", pixels := data.astronaut()[:160, 120:320])
    default = edgekit.load()
    predict("a.png", "--model", "default", "--lines")
    assert np.array_equal(read_pixels("out/a.png"), default.lines(pixels) * 255)
    predict("a.png", "--model", "default", "--binary")
    assert np.array_equal(
        read_pixels("out/a.png") > 0, quantize(default(pixels)) >= default.threshold * 255
    )
    predict("a.png", "--model", "default", "--lines", "--threshold", "0.5", "--detail", "0.3")
    coarse = edgekit.load(detail=0.3).lines(pixels, threshold=0.5)
    assert np.array_equal(read_pixels("out/a.png"), coarse * 255)
    predict("a.png", "--model", "default", "--format", "json", "--simplify", "1")
    written = json.loads(Path("out/a.json").read_text())["polylines"]
    counts = [len(line.points) for line in default.trace(pixels, simplify=1)]
    assert [len(line["points"]) for line in written] == counts != []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty", "holds no images"),
        ("a.jpg --out a.jpg", "is a file"),
        ("a.jpg --threshold 128", "at most 1"),
        ("a.jpg --scales 0", "predict.scales"),
        ("a.jpg --scales 1,5000", "over the limit"),
        ("a.jpg --tile 3", "at least 64"),
        ("a.jpg --device cuda:99", "Choose from: auto, cpu"),
        ("a.jpg --device cuda:0 --devices 2", "names one device"),
        ("a.jpg --precision float16 --device cpu", "requires a GPU"),
        ("a.jpg --model saliency --tile 128", "cannot apply"),
        ("a.jpg --detail 0", "above 0"),
        ("a.jpg --simplify 1", "for polylines"),
        ("a.jpg --format svg --simplify -1", "0 or more"),
        ("a.jpg --model a.onnx", "Cannot read"),
        ("a.jpg --crf", "saliency only"),
        ("a.jpg --format svg --overlay", "for png"),
        ("a.jpg --invert --overlay", "one of"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(predict, arguments, message):
    save_image("a.jpg")
    Path("empty").mkdir()
    with pytest.raises(EdgekitError, match=message):
        predict(*arguments.split())
    assert list_files(".") == ["a.jpg"]


def test_plain_prediction_imports_no_heavy_packages(predict, model_path):
    save_image("a.jpg")
    arguments = "-X", "importtime", "-m", "edgekit", "predict", "a.jpg", "--out", "out", "--model"
    process = subprocess.run(
        [sys.executable, *arguments, model_path], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert list_files("out") == ["a.png"]
    assert "torch" in imported
    assert not imported & {"lightning", "numba", "torchmetrics", "scipy", "onnx", "cv2"}


def test_each_tiff_page_gets_map(predict, model):
    pages = [Image.fromarray(np.roll(make_image(), 5 * page, axis=1)) for page in range(3)]
    save_image("in/s.tif", pages[0], save_all=True, append_images=pages[1:])
    predict("in")
    for page, page_image in enumerate(pages, 1):
        written = np.array(Image.open(f"out/s_page{page:04}.png")).astype(int)
        assert np.abs(written - quantize(model(page_image))).max() <= 1


@pytest.mark.parametrize("format", ["png", "svg", "json"])
def test_edited_prediction_is_not_replaced(predict, format):
    save_image("a.png")
    for _ in range(2):
        predict("a.png", "--format", format)
    output = Path(f"out/a.{format}")
    if format == "png":
        with Image.open(output) as image:
            metadata = PngImagePlugin.PngInfo()
            for key, text in image.text.items():
                metadata.add_text(key, text)
            image.putpixel((0, 0), 255 - image.getpixel((0, 0)) // 2)
            image.save(output, pnginfo=metadata)
    else:
        output.write_text(output.read_text().replace("height", "HEIGHT"))
    edited = output.read_bytes()
    with pytest.raises(EdgekitError, match="--overwrite"):
        predict("a.png", "--format", format)
    assert output.read_bytes() == edited


def test_out_with_file_suffix_is_rejected(predict):
    save_image("a.png")
    with pytest.raises(EdgekitError, match="looks like a file"):
        predict("a.png", out="one.svg")


def test_bands_option_selects_input_bands(predict, model, caplog):
    bands = np.dstack([make_image(seed=1), make_image(), make_image(seed=2)[..., :2]])
    tifffile.imwrite("tile.tif", bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(EdgekitError, match="1 of 1"):
        predict("tile.tif")
    assert "--bands" in caplog.text
    predict("tile.tif", "--bands", "6,5,4")
    assert_map("out/tile.png", model(make_image()[..., ::-1]))


def test_nodata_is_zero_and_draws_no_border(predict):
    scene = (data.astronaut()[:160, 120:320, 1] * np.float32(10)).astype(np.int16)
    tifffile.imwrite("complete.tif", scene)
    scene[:, :16] = -9999
    tifffile.imwrite("partial.tif", scene, extratags=[(GDAL_NODATA_TAG, "s", 0, "-9999")])
    predict("complete.tif", "partial.tif", "--model", "default")
    expected, actual = read_pixels("out/complete.png"), read_pixels("out/partial.png")
    assert not actual[:, :16].any()
    assert (actual[:, 14:19] > 64).any(axis=1).mean() < 0.2
    assert (actual[:, 40:] > 64).sum() == pytest.approx((expected[:, 40:] > 64).sum(), rel=0.1)


@pytest.mark.parametrize("gain", [16, 0.02])
def test_image_outside_sensor_range_needs_explicit_range(predict, model, caplog, gain):
    make_checkpoint().with_config(sensor_range=(0, 4000)).save(Path("sensor.ckpt"))
    values = (make_image()[..., 0] * (4000 * gain / 255)).astype(np.uint16)
    save_image("a.png", values)
    with pytest.raises(EdgekitError, match="1 of 1"):
        predict("a.png", "--model", "sensor.ckpt")
    assert "--sensor-range" in caplog.text
    assert not Path("out/a.png").exists()
    predict("a.png", "--model", "sensor.ckpt", "--sensor-range", f"0,{4000 * gain}")
    assert_map("out/a.png", model(read_image(values, (0, 4000 * gain))))


def test_complex_tiff_is_reported_and_later_images_are_written(predict, caplog):
    save_image("in/b.png")
    tifffile.imwrite("in/a.tif", np.ones((24, 31), np.complex64))
    with pytest.raises(EdgekitError, match="1 of 2"):
        predict("in")
    assert "a.tif" in caplog.text
    assert list_files("out") == ["b.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems restrict file names further")
def test_long_and_latin_1_file_names(predict, model):
    long_stem, latin_1_stem = "a" * 245, os.fsdecode(b"caf\xe9")
    for stem in long_stem, latin_1_stem:
        save_image(f"in/{stem}.bmp")
    pages = [Image.fromarray(make_image(seed=seed)) for seed in (1, 2)]
    save_image(f"in/{'b' * 251}.tif", pages[0], save_all=True, append_images=pages[1:])
    for _ in range(2):
        predict("in")
    long_name, *page_names, latin_1_name = sorted(list_files("out"), key=lambda x: (x[0], x[-8:]))
    assert (long_name, latin_1_name) == (f"{long_stem}.png", f"{latin_1_stem}.png")
    for number, (name, page) in enumerate(zip(page_names, pages, strict=True), 1):
        assert name.endswith(f"_page{number:04}.png")
        assert_map(f"out/{name}", model(page))
    predict(f"in/{latin_1_stem}.bmp")  # This prints the output's name.


def test_each_webp_frame_gets_map(predict, model):
    frames = [Image.fromarray(make_image(seed=seed)) for seed in range(3)]
    save_image("a.webp", frames[0], save_all=True, append_images=frames[1:], lossless=True)
    predict("a.webp")
    assert len(list_files("out")) == 3
    for number, frame in enumerate(frames, 1):
        assert_map(f"out/a_page{number:04}.png", model(frame))
