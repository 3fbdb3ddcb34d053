"""`predict_batch`, validity masks, and models with other numbers of channels and classes."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn

import edgekit
from edgekit import Detector, EdgekitError
from edgekit.detectors import Window
from edgekit.inference import pipeline as pipeline_module
from edgekit.inference.backends.torch import TorchBackend
from edgekit.inference.export import export_checkpoint
from edgekit.inference.pipeline import Pipeline, predict_batch
from edgekit.inference.predictor import Predictor
from edgekit.matched.head import MatchEDHead
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from tests.inference.toys import (
    StridedDetector,
    build_model_with_head,
    make_checkpoint,
    make_image,
    randomize_weights,
)
from tests.scenes import make_disc_distance, render_scene

assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
WINDOWED = {"name": "ranked", "width": 8, "window": 64, "overlap": 8}
CLASS_NAMES = "road", "river", "roof"


@pytest.mark.parametrize(
    ("checkpoint_options", "working_size"),
    [
        ({}, None),
        ({}, 20),
        ({"head": False}, 20),
        ({"predict": {"scales": [0.5, 1]}}, None),
        ({"detector": WINDOWED}, None),
        ({"task": "saliency", "head": False, "predict": {"crf": True}}, None),
        ({"task": "saliency", "head": False, "predict": {"crf": True}}, 20),
    ],
)
def test_predict_batch_equals_load(checkpoint_options, working_size, tmp_path):
    checkpoint = make_checkpoint(**checkpoint_options).with_config(working_size=working_size)
    checkpoint.save(path := tmp_path / "model.ckpt")
    loaded, model = edgekit.load(path, device="cpu"), checkpoint.build_model()
    images = np.stack([data.astronaut()[top : top + 70, 150:240] for top in (40, 300)])
    expected = [[[loaded(image, raw=raw)] for image in images] for raw in (True, False)]
    batch = torch.from_numpy(images).permute(0, 3, 1, 2)
    for inputs in batch, batch / 255:
        with torch.autocast("cpu", torch.bfloat16):  # As in a mixed-precision Trainer.
            raw, crisp = predict_batch(model, checkpoint.config, inputs)
        assert raw.dtype == crisp.dtype == torch.float32
        # The CRF quantizes its input and output, so rounding errors can change a few gray levels.
        tolerance = 4 / 255 if checkpoint.config.predict.crf else 1e-4
        assert_close(torch.stack([raw, crisp]), expected, atol=tolerance)
    assert np.ptp(expected[1]) > 0.02


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"predict": {"scales": [0.5, 1]}}])
def test_predict_batch_does_not_synchronize(options):
    checkpoint = make_checkpoint(**options)
    model, images = checkpoint.build_model().cuda(), torch.rand(2, 3, 70, 90, device="cuda")
    expected = predict_batch(model, checkpoint.config, images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = predict_batch(model, checkpoint.config, images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


def test_later_gpu_batches_are_submitted_while_first_is_pending(monkeypatch):
    all_submitted, submitting_threads = threading.Event(), []

    class DelayedBackend(TorchBackend):
        device = "cuda"

        def submit(self, *arguments):
            maps = super().submit(*arguments)()
            submitting_threads.append(threading.current_thread())
            if len(submitting_threads) == 4:
                all_submitted.set()
            return lambda: maps if all_submitted.wait(timeout=60) else pytest.fail("No overlap.")

    monkeypatch.setattr(pipeline_module, "_GPU_BATCH_PIXELS", 2 * 64**2)
    model, images = build_model_with_head(StridedDetector()), [make_image(seed=i) for i in range(8)]
    actual, expected = (
        [result.crisp for result in pipeline.predict(map(pipeline.preprocess, images))]
        for pipeline in (Pipeline(DelayedBackend(model)), Pipeline(TorchBackend(model)))
    )
    assert submitting_threads == [threading.current_thread()] * 4
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [("default", {}), ("default", {"detail": 0.25}), ("saliency", {}), ("saliency", {"crf": True})],
)
def test_nan_pixels_are_zero_in_every_output_and_draw_no_border(name, options):
    model, disc = edgekit.load(name, device="cpu", **options), make_disc_distance(100, 80, 50)
    image = render_scene(disc, (160, 200)) / np.float32(255)
    image[:, :70] = np.nan
    for source in image, torch.from_numpy(image).permute(2, 0, 1):
        for raw in False, True:
            edges = model(source, raw=raw, output="array")
            assert not edges[:, :70].any()
            assert edges.max() > 0.5
    rows, columns = model.lines(image, threshold=0.3).nonzero()
    points = np.vstack([polyline.points for polyline in model.trace(image, threshold=0.3)])
    for x, y in (columns, rows), points.T:
        assert 69.5 <= x.min() < 75
        assert abs(disc(x, y)).max() < 4


def test_max_side_resizes_validity_mask():
    image = make_image(40, 60) / np.float32(255)
    image[:, :30] = np.nan
    edges = Predictor(make_checkpoint(), "cpu", max_side=30)(image)
    assert np.array_equal(edges > 0, np.tile(np.arange(30) >= 15, (20, 1)))


class MultiBandDetector(Detector):
    context = 1

    def __init__(self, in_channels: int = 5, num_classes: int = 3):
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.mean, self.std = (0.5,) * in_channels, (0.25,) * in_channels
        self.conv = nn.Conv2d(in_channels, num_classes, 3, padding=1)

    def forward(self, images):
        return self.conv(images)


@pytest.fixture
def multi_band_model():
    model = Model(MultiBandDetector(), MatchEDHead((4, 4), (1, 2)), class_names=CLASS_NAMES)
    return randomize_weights(model).requires_grad_(False)


@pytest.fixture
def multi_band_checkpoint(multi_band_model):
    return Checkpoint(multi_band_model.get_config(), multi_band_model.state_dict())


def test_five_channels_and_three_classes_match_model(multi_band_model, multi_band_checkpoint):
    batch = torch.randint(256, (2, 5, 150, 140), dtype=torch.uint8)
    expected, array = multi_band_model(batch / 255), batch[0].permute(1, 2, 0).numpy()
    predictor = Predictor(multi_band_checkpoint, "cpu", tile=100)
    assert predictor.class_names == CLASS_NAMES
    for source in array, array / 255, batch[0], batch[0] / 255:
        assert_close(predictor(source), expected[0])
    assert_close(predictor(batch), expected)
    assert_close(predictor.module()(batch), expected)
    assert_close(predict_batch(multi_band_model, predictor.config, batch)[1], expected)
    reversed_bands = Predictor(multi_band_checkpoint, "cpu", bands=[5, 4, 3, 2, 1])
    assert_close(reversed_bands(array[..., ::-1]), expected[0])


def test_sliding_windows_keep_channels_and_classes_apart(multi_band_model):
    images = torch.rand(2, 5, 32, 64)
    expected = torch.cat(
        [multi_band_model.predict_raw(half) for half in images.split(32, dim=3)], dim=3
    )
    multi_band_model.detector.window = Window(32, 32)
    assert_close(TorchBackend(multi_band_model).compute_maps(images)[0], expected)


def assert_lines_match(actual, expected):
    """A rounding error can move a redrawn point to the next pixel, so a few may differ."""
    mismatch_count = (~torch.isclose(actual.float(), expected.float(), atol=1e-4)).sum()
    assert mismatch_count <= 0.01 * expected.count_nonzero()


def test_each_class_is_upscaled_like_single_class_model(multi_band_checkpoint):
    checkpoint, images = (
        multi_band_checkpoint.with_config(working_size=30),
        torch.rand(1, 5, 90, 99),
    )
    predictor = Predictor(checkpoint, "cpu")
    maps, lines = predictor(images[0]), predictor.lines(images[0], threshold=0.05)
    assert_lines_match(
        predict_batch(checkpoint.build_model(), checkpoint.config, images)[1][0], maps
    )
    assert predictor.module()(images).shape == (1, 3, 90, 99)
    for index in range(3):
        weights = {
            name: value[index : index + 1] if name.startswith("detector.conv") else value
            for name, value in checkpoint.weights.items()
        }
        config = checkpoint.with_config(class_names=()).config
        single = Predictor(Checkpoint(config, weights), "cpu")
        assert_lines_match(maps[index], single(images[0]))
        assert_lines_match(lines[index], single.lines(images[0], threshold=0.05))
    assert lines.any()


def test_export_keeps_channels_and_classes(multi_band_model, multi_band_checkpoint, tmp_path):
    export_checkpoint(multi_band_checkpoint, path := tmp_path / "model.onnx")
    loaded, images = edgekit.load(path, tile=100), torch.rand(2, 5, 150, 140)
    assert loaded.class_names == CLASS_NAMES
    assert_close(loaded(images), multi_band_model(images))


def test_multi_band_model_rejects_rgb_image(multi_band_checkpoint):
    with pytest.raises(EdgekitError, match=r"gives 3 band\(s\), but the model takes 5"):
        Predictor(multi_band_checkpoint, "cpu")(make_image())


def test_model_with_classes_gives_one_region_image(multi_band_checkpoint):
    regions = Predictor(multi_band_checkpoint, "cpu").segment_regions(torch.rand(5, 9, 12))
    assert regions.shape == (9, 12)
    assert regions.min() == 1


def test_single_channel_model_takes_grayscale_and_rejects_color():
    model = Model(MultiBandDetector(1, 1)).eval().requires_grad_(False)
    checkpoint, image = Checkpoint(model.get_config(), model.state_dict()), make_image()
    expected = model(torch.tensor(image[..., 1])[None, None] / 255)[0, 0]
    assert_close(Predictor(checkpoint, "cpu")(Image.fromarray(image[..., 1])), expected)
    assert_close(Predictor(checkpoint, "cpu", bands=[2])(image), expected)
    with pytest.raises(EdgekitError, match="--bands"):
        Predictor(checkpoint, "cpu")(image)
