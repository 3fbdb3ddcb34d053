from functools import partial

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from edgekit import Detector
from edgekit.detectors import Window
from edgekit.inference.backends import base
from edgekit.inference.backends import torch as torch_backend
from edgekit.inference.backends.tiling import compute_spans
from edgekit.models.model import Model
from tests.inference.toys import (
    StridedDetector,
    build_model_with_head,
    make_image,
    predict_maps,
    randomize_weights,
    to_tensor,
)

assert_close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)


def record_input_sizes(model):
    input_sizes = []
    model.detector.register_forward_pre_hook(
        lambda _, inputs: input_sizes.append(inputs[0].shape[-2:])
    )
    return input_sizes


def test_spans_cover_each_pixel_once_with_context():
    rng = np.random.default_rng(0)
    for length, tile, context, alignment in rng.integers(1, (900, 400, 70, 33), (500, 4)):
        spans = compute_spans(length, tile, context, alignment)
        assert [i for span in spans for i in range(length)[span.output]] == list(range(length))
        for inputs, outputs in spans:
            assert inputs.start % alignment == 0
            assert 0 <= inputs.start <= max(outputs.start - context, 0)
            assert length >= inputs.stop >= min(outputs.stop + context, length)
            assert inputs.stop - inputs.start <= max(tile, 3 * (context + alignment))


@pytest.mark.parametrize("size", [(401, 333), (3, 1500), (1500, 1), (129, 128)])
def test_tiled_output_equals_untiled_output(size):
    model, images = build_model_with_head(StridedDetector()), torch.rand(2, 3, *size)
    expected = model.predict_raw(images), model(images)
    input_sizes = record_input_sizes(model)
    assert_close(predict_maps(model, images, tile=128), expected)
    assert len(input_sizes) > 1
    assert max(size.numel() for size in input_sizes) <= 128**2


def test_wider_feature_maps_reduce_tile_size(monkeypatch):
    monkeypatch.setattr(torch_backend, "MIN_AUTO_TILE_SIDE", 96)
    monkeypatch.setattr(torch_backend, "_TILE_BYTES", 2**24)
    narrow, wide = Model(StridedDetector()).eval(), Model(StridedDetector()).eval()
    wide.detector.layers[0] = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 4, 1))
    input_sizes = record_input_sizes(narrow), record_input_sizes(wide)
    for model in narrow, wide:
        predict_maps(model, torch.rand(1, 3, 300, 300))
    assert input_sizes[0][-1] == (300, 300)
    assert max(size.numel() for size in input_sizes[1]) * 64 * 4 <= 2**24 / 4


def test_memory_budget_scales_area_of_automatic_tiles(monkeypatch):
    monkeypatch.setattr(base, "MIN_AUTO_TILE_SIDE", 64)
    model, images = Model(StridedDetector()).eval(), torch.rand(1, 3, 600, 600)
    model.detector.tile = 400
    input_sizes = record_input_sizes(model)
    expected = torch_backend.TorchBackend(model).compute_maps(images)
    assert 200**2 < max(size.numel() for size in input_sizes) <= 400**2
    input_sizes.clear()
    assert_close(
        torch_backend.TorchBackend(model, memory_budget=0.25).compute_maps(images), expected
    )
    assert 100**2 < max(size.numel() for size in input_sizes) <= 200**2


@torch.no_grad()
def test_half_precision_applies_to_detector_but_not_head():
    model, images, dtypes = build_model_with_head(StridedDetector()), torch.rand(2, 3, 32, 40), []
    expected = model.predict_raw(images)
    for layer in model.detector.layers[0], model.head.layers[0]:
        layer.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    backend = torch_backend.TorchBackend(model, autocast_dtype=torch.bfloat16)
    raw, crisp = backend.compute_maps(images)
    assert dtypes == [torch.bfloat16, torch.float32]
    assert raw.dtype == crisp.dtype == torch.float32
    assert_close(raw, expected, atol=0.01)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 3), (33, 47)])
@pytest.mark.parametrize("task", ["edge", "saliency"])
@pytest.mark.parametrize("window", [None, Window(16, 12)])
def test_output_size_equals_input_size(size, task, window):
    model = build_model_with_head(StridedDetector())
    model.task, model.detector.window = task, window
    for maps in predict_maps(model, torch.rand(2, 3, *size), scales=(0.3, 1, 1.5)):
        assert maps.shape == (2, 1, *size)
        assert maps.isfinite().all()


def test_uint8_and_float_inputs_give_equal_maps():
    model, images = build_model_with_head(StridedDetector()), to_tensor(make_image())
    for scales in (1,), (0.5, 1):
        assert_close(
            predict_maps(model, (images * 255).round().byte(), scales),
            predict_maps(model, images, scales),
        )


@torch.no_grad()
def test_windows_are_averaged_before_head():
    model, images = build_model_with_head(StridedDetector()), torch.rand(1, 3, 33, 49)
    stack = torch.full((4, 1, 1, 33, 49), torch.nan)
    for layer, (top, left) in zip(stack, [(0, 0), (0, 17), (1, 0), (1, 17)], strict=True):
        region = ..., slice(top, top + 32), slice(left, left + 32)
        layer[region] = model.predict_raw(images[region])
    model.detector.window = Window(32, 28)
    assert_close(
        predict_maps(model, images), (stack.nanmean(0), model.apply_head(stack.nanmean(0)))
    )


def test_windowed_detector_receives_only_full_windows():
    model = build_model_with_head(StridedDetector())
    model.detector.window = Window(32, 28)
    input_sizes = record_input_sizes(model)
    predict_maps(model, torch.rand(1, 3, 5, 70))
    assert input_sizes == [(32, 32)] * 3


@torch.no_grad()
def test_scales_are_averaged_before_head():
    model, pixels = build_model_with_head(StridedDetector()), make_image(40, 60) / np.float32(255)
    maps = []
    for size in (30, 20), (60, 40), (90, 60):
        raw = model.predict_raw(torch.from_numpy(cv2.resize(pixels, size)).permute(2, 0, 1)[None])
        maps.append(cv2.resize(raw[0, 0].numpy(), (60, 40)))
    mean = torch.from_numpy(np.mean(maps, 0))[None, None]
    assert_close(
        predict_maps(model, to_tensor(make_image(40, 60)), (0.5, 1, 1.5)),
        (mean, model.apply_head(mean)),
    )


def test_saliency_is_downscaled_instead_of_tiled():
    model = randomize_weights(Model(StridedDetector(), task="saliency"))
    input_sizes = record_input_sizes(model)
    raw, _ = predict_maps(model, torch.rand(1, 3, 400, 1600), tile=128)
    assert raw.shape == (1, 1, 400, 1600)
    predict_maps(model, torch.rand(1, 3, 300, 400), tile=128)
    model.detector.window = Window(64, 32)
    predict_maps(model, torch.rand(1, 3, 300, 400))
    assert input_sizes == [(640 // 4, 640), (300, 400), (64, 64)]


class LaplacianDetector(Detector):
    size_multiple = 32
    context = 1

    def forward(self, images):
        padded = nn.functional.pad(images.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
        kernel = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
        return nn.functional.conv2d(padded, kernel).abs() * 20 - 10


@pytest.mark.parametrize("options", [{}, {"tile": 96}, {"scales": (0.5, 1, 2)}])
def test_padding_adds_no_border_and_shifts_no_edge(options):
    model, images = Model(LaplacianDetector()).eval(), torch.full((1, 3, 150, 202), 0.9)
    assert predict_maps(model, images, **options)[0].max() < 0.001
    images[..., 40:100, 60:140] = 0
    rows, columns = (predict_maps(model, images, **options)[0][0, 0] > 0.5).nonzero().float().T
    assert (rows.mean(), columns.mean()) == (69.5, 99.5)
