"""Encoded images as inputs, the options of a single call, and streams of images."""

import io
import weakref

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from skimage import data

import edgekit
from edgekit import EdgekitError
from edgekit.images import load_image
from edgekit.inference.predictor import Predictor
from edgekit.training import DetectorModule
from tests.inference.toys import make_checkpoint, make_image


@pytest.fixture(scope="module")
def model():
    return Predictor(make_checkpoint(), "cpu")


def encode_image(pixels, image_format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


class UnseekableStream:
    def __init__(self, contents):
        self.read = io.BytesIO(contents).read


@pytest.mark.parametrize("name", ["rotated.jpg", "deep.png", "nodata.tif"])
def test_bytes_and_file_objects_load_like_paths(name, tmp_path):
    path, pixels = tmp_path / name, make_image()
    if name == "rotated.jpg":
        exif = Image.Exif()
        exif[274] = 6
        Image.fromarray(pixels).save(path, exif=exif)
    elif name == "deep.png":
        Image.fromarray(pixels[..., 0] * np.uint16(9)).save(path)
    else:
        tifffile.imwrite(path, pixels[..., 0] / np.float32(999), extratags=[(42113, "s", 0, "0")])
    expected, contents = load_image(path), path.read_bytes()
    written_buffer = io.BytesIO()
    written_buffer.write(contents)
    with path.open("rb") as file:
        for source in (
            contents,
            bytearray(contents),
            file,
            written_buffer,
            UnseekableStream(contents),
        ):
            np.testing.assert_equal(load_image(source), expected)
        assert not file.closed


def test_invalid_bytes_and_file_objects_report_cause(model):
    closed_file = io.BytesIO()
    closed_file.close()
    second_page = [Image.fromarray(make_image(seed=1))]
    stack = encode_image(make_image(), "TIFF", save_all=True, append_images=second_page)
    for source, message in [
        (b"", "it is empty"),
        (b"photo.jpg", "it is not a JPEG"),
        (encode_image(make_image())[:200], "cut off"),
        (stack, "holds 2 pages"),
        (io.StringIO("text"), "mode 'rb'"),
        (closed_file, "closed file"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            model(source)


def test_per_call_detail_matches_load_and_does_not_persist(model):
    image, coarse = make_image(48, 60), Predictor(make_checkpoint(), "cpu", detail=0.5)
    expected = model(image)
    for method in "__call__", "lines", "draw_overlay", "segment_regions":
        actual = getattr(model, method)(image, detail=0.5)
        np.testing.assert_array_equal(actual, getattr(coarse, method)(image))
    assert len(model.trace(image, detail=0.5)) == len(coarse.trace(image))
    assert model.extract_graph(image, detail=0.5).to_dict() == coarse.extract_graph(image).to_dict()
    np.testing.assert_array_equal(next(model.many([image], detail=0.5)), coarse(image))
    np.testing.assert_array_equal(coarse(image, detail="native"), expected)
    np.testing.assert_array_equal(model(image), expected)


def test_invalid_options_raise_before_iteration(model):
    for options, message in [
        ({"detail": 0}, "above 0"),
        ({"color": "cyan"}, "overlay=True"),
        ({"overlay": True, "color": ["red", "blue"]}, "2 colors"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            model.many([], **options)
    with pytest.raises(EdgekitError, match="iterable of images"):
        model.many("photo.jpg")
    with pytest.raises(EdgekitError, match="cannot apply"):
        edgekit.load("saliency", device="cpu")(make_image(), detail="native")


@pytest.mark.parametrize("read_ahead", [True, False])
def test_many_yields_lines_and_overlays(model, read_ahead):
    images = [make_image(seed=seed) for seed in range(2)]
    options = {"lines": True, "read_ahead": read_ahead}
    np.testing.assert_equal(list(model.many(images, **options)), list(map(model.lines, images)))
    overlays = model.many(map(encode_image, images), overlay=True, color="cyan", width=2, **options)
    np.testing.assert_equal(list(overlays), [model.draw_overlay(x, "cyan", 2) for x in images])


def test_many_without_read_ahead_requests_one_frame_for_each_result(model):
    events = []

    def generate_frames():
        for index in range(3):
            events.append(f"frame {index}")
            yield make_image(seed=index)

    for index, _ in enumerate(model.many(generate_frames(), read_ahead=False)):
        events.append(f"map {index}")
    assert events == [f"{event} {index}" for index in range(3) for event in ("frame", "map")]


def test_many_accepts_reused_buffers_and_files_closed_by_producer(model):
    images = [make_image(seed=seed) for seed in range(3)]

    def generate_in_one_buffer():
        buffer = np.empty_like(images[0])
        for image in images:
            buffer[:] = image
            yield buffer

    def open_files():
        for image in images:
            with io.BytesIO(encode_image(image)) as file:
                yield file

    for sources in generate_in_one_buffer(), open_files():
        np.testing.assert_allclose(list(model.many(sources)), list(map(model, images)), atol=1e-5)


def test_many_does_not_retain_inputs(model):
    references = []

    def generate_images():
        for _ in range(4):
            references.append(weakref.ref(image := make_image()))
            yield image

    results = model.many(generate_images())
    next(results)
    assert references[0]() is None


def test_overlay_type_matches_input_type(model):
    image = make_image()
    expected, tensor = model.draw_overlay(image), torch.tensor(image).permute(2, 0, 1)
    assert (expected.shape, expected.dtype) == (image.shape, np.uint8)
    np.testing.assert_array_equal(model.draw_overlay(image, output="pil"), expected)
    np.testing.assert_array_equal(model.draw_overlay(tensor).permute(1, 2, 0), expected)
    assert model.draw_overlay(torch.stack([tensor, tensor])).shape == (2, *tensor.shape)


@pytest.mark.parametrize("name", ["default", "tiny"])
def test_lightning_module_outputs_match_checkpoint(name, tmp_path):
    if name == "tiny":
        make_checkpoint().save(name := tmp_path / "tiny.ckpt")
    module, image = (
        DetectorModule.load_from_checkpoint(name).train(),
        data.astronaut()[:64, 150:230],
    )
    rng_state = torch.get_rng_state()
    predictor = module.to_predictor()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert module.model.training
    for weight in module.parameters():
        weight.data.zero_()
    expected = edgekit.load(name, device="cpu")
    np.testing.assert_allclose(predictor(image), expected(image), atol=1e-5)
    np.testing.assert_array_equal(predictor.draw_overlay(image), expected.draw_overlay(image))
