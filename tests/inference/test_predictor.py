import threading
from functools import partial
from itertools import chain, islice, repeat

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from scipy.special import softmax
from skimage import data

import edgekit
from edgekit import EdgekitError
from edgekit._utils import parallel
from edgekit.cli import app
from edgekit.images import read_image
from edgekit.inference import crf
from edgekit.inference.backends.torch import TorchBackend
from edgekit.inference.pipeline import Pipeline
from edgekit.inference.predictor import Predictor
from tests.inference.toys import (
    StridedDetector,
    build_model_with_head,
    make_checkpoint,
    make_image,
    predict_maps,
    to_tensor,
)

assert_close = partial(np.testing.assert_allclose, atol=1e-5, rtol=0)
SIZES = [(24, 31), (31, 24), (1, 1), (24, 31), (200, 310), (31, 24), (520, 520), (24, 31)] * 2


@pytest.fixture(scope="module")
def predictor():
    return Predictor(make_checkpoint(), "cpu")


@pytest.fixture
def two_threads():
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous)


@torch.no_grad()
def test_call_matches_unfolded_model(predictor, tmp_path):
    model, pixels = make_checkpoint().build_model(), make_image()
    Image.fromarray(pixels).save(path := tmp_path / "image.png")
    read_only = pixels.copy()
    read_only.flags.writeable = False
    views = read_only, pixels[::-1].copy()[::-1], pixels / 255
    for source in pixels, path, str(path), Image.fromarray(pixels), *views:
        assert_close(predictor(source), model(to_tensor(pixels))[0, 0])
    assert_close(predictor(pixels, raw=True), model.predict_raw(to_tensor(pixels))[0, 0])
    assert predictor(pixels).dtype == np.float32


def test_imported_pidinet_matches_official_output(shared_data, tmp_path):
    weights, path = shared_data / "pidinet/weights/table5_pidinet.pth", tmp_path / "pidinet.ckpt"
    app(["import", "pidinet", str(weights), "--out", str(path)], standalone_mode=False)
    edges = edgekit.load(path)(shared_data / "bsds500/images/test/100007.jpg")
    actual = edges.mean(), edges[0, 0], edges[41, 204], edges[160, 240], edges[320, 480]
    assert actual == pytest.approx((0.152581, 0.818823, 0.551829, 0.007220, 0.780573), abs=1e-4)


def test_batched_maps_equal_single_calls(predictor, two_threads):
    images = [make_image(*size, seed) for seed, size in enumerate(SIZES)]
    for batched, image in zip(predictor.many(images), images, strict=True):
        assert_close(batched, predictor(image))
    assert list(predictor.many([])) == []

    thread_counts = []
    thread = threading.Thread(target=lambda: thread_counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert thread_counts == [torch.get_num_threads()] == [2]


def test_plugin_detector_runs_batched_on_calling_thread(two_threads):
    calls = []

    class PluginDetector(StridedDetector):
        def forward(self, images):
            calls.append((threading.current_thread(), len(images)))
            return super().forward(images)

    pipeline = Pipeline(TorchBackend(build_model_with_head(PluginDetector())))
    list(pipeline.predict(map(pipeline.preprocess, [make_image(24, 31), make_image(31, 24)] * 3)))
    assert calls == [(threading.current_thread(), 3)] * 2


def test_rare_size_does_not_block_infinite_stream(predictor):
    maps = islice(predictor.predict_maps(chain([make_image(5, 5)], repeat(make_image()))), 2)
    assert [result.raw.shape for result in maps] == [(5, 5), (24, 31)]


def test_scales_default_to_recipe(tmp_path):
    checkpoint = make_checkpoint(predict={"scales": [0.5, 1]})
    checkpoint.save(path := tmp_path / "model.ckpt")
    for options, scales in ({}, (0.5, 1)), ({"scales": [2]}, (2,)):
        expected = predict_maps(checkpoint.build_model(), to_tensor(make_image()), scales)[1][0, 0]
        assert_close(edgekit.load(path, **options)(make_image()), expected)


def test_max_side_downscales_only_longer_images():
    capped = Predictor(make_checkpoint(), max_side=20)
    shapes = [capped(make_image(*size)).shape for size in [(30, 40), (20, 7), (1, 100)]]
    assert shapes == [(15, 20), (20, 7), (1, 20)]


def test_out_of_memory_error_names_options(predictor, monkeypatch):
    def raise_out_of_memory(images):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(predictor.backend.model.detector, "forward", raise_out_of_memory)
    with pytest.raises(EdgekitError, match=r"--tile.*--max-side"):
        predictor(make_image())


@pytest.mark.parametrize("max_pixels", [crf.MAX_CRF_PIXELS, 60_000])
def test_crf_sharpens_blurred_masks(shared_data, monkeypatch, max_pixels):
    monkeypatch.setattr(crf, "MAX_CRF_PIXELS", max_pixels)
    blurred_error = refined_error = 0
    for path in sorted((shared_data / "ecssd/images").iterdir())[:3]:
        mask = read_image(shared_data / f"ecssd/ground_truth_mask/{path.stem}.png")[..., 0] > 127
        blurred = gaussian_filter(mask.astype(np.float32), 6)
        blurred_error += abs(blurred - mask).mean()
        refined_error += abs(crf.refine_saliency(read_image(path), blurred) - mask).mean()
    assert refined_error < blurred_error / 2


def test_crf_matches_dense_mean_field_iteration():
    image = np.ascontiguousarray(data.astronaut()[100:260:4, 150:330:4])
    saliency = np.random.default_rng(0).integers(40, 216, image.shape[:2]) / np.float32(255)
    probabilities = np.stack([1 - saliency.ravel(), saliency.ravel()], 1)
    logits = np.log(probabilities) * (1 + np.exp(-probabilities)) / 1.05
    initial, positions = softmax(logits, 1), np.argwhere(saliency)
    for weight, points in (
        (3, positions / 3),
        (5, np.hstack([positions / 60, image.reshape(-1, 3) / 5])),
    ):
        kernel = np.exp(-cdist(points, points, "sqeuclidean") / 2)
        logits += weight * kernel / np.sqrt(np.outer(kernel.sum(1), kernel.sum(1))) @ initial
    actual = crf.refine_saliency(image, saliency.astype(np.float32))
    assert abs(actual.ravel() - softmax(logits, 1)[:, 1]).mean() < 0.02


def test_recipe_enables_crf():
    plain = Predictor(make_checkpoint(head=False, task="saliency"))
    refined = Predictor(make_checkpoint(head=False, task="saliency", predict={"crf": True}))
    for pixels in make_image(), make_image(1, 1):
        assert np.array_equal(refined(pixels), crf.refine_saliency(pixels, plain(pixels)))


def test_crf_is_rejected_for_thin_tasks():
    with pytest.raises(EdgekitError, match="saliency only"):
        Predictor(make_checkpoint(predict={"crf": True}))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("checkpoint_options", "options"),
    [
        ({}, {}),
        ({}, {"tile": 256}),
        ({"predict": {"scales": [0.5, 1]}}, {}),
        ({"task": "saliency", "head": False}, {}),
        ({"detector": {"name": "outline"}}, {}),
        ({"detector": {"name": "ranked", "width": 8, "window": 256}}, {}),
    ],
)
def test_gpu_agrees_with_cpu(checkpoint_options, options):
    gpu, cpu = (
        Predictor(make_checkpoint(**checkpoint_options), device, **options)
        for device in ("auto", "cpu")
    )
    assert gpu.backend.model.mean.is_cuda
    images = [make_image(*size, seed) for seed, size in enumerate([*SIZES[:6], (90, 700)])]
    previous = torch.backends.cudnn.allow_tf32
    for actual, expected in zip(gpu.predict_maps(images), cpu.predict_maps(images), strict=True):
        assert_close(actual, expected, atol=2e-4)
    assert torch.backends.cudnn.allow_tf32 == previous


@pytest.mark.cuda
def test_asynchronous_gpu_batches_equal_single_calls():
    model = edgekit.load(device="cuda")
    images = [np.roll(data.astronaut()[:321, :481], 7 * i, axis=1) for i in range(150)]
    maps = list(model.many(images))
    for index in range(0, len(images), 7):
        assert_close(maps[index], model(images[index]), atol=1e-3)
    assert not any(torch.from_numpy(edges).is_pinned() for edges in maps)


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "max_mean_error"), [("float16", 0.001), ("bfloat16", 0.008)])
def test_half_precision_is_close_to_float32(precision, max_mean_error):
    expected = edgekit.load(device="cuda")(data.astronaut(), raw=True)
    actual = edgekit.load(device="cuda", precision=precision)(data.astronaut(), raw=True)
    assert actual.dtype == np.float32
    assert 0 < abs(actual - expected).mean() < max_mean_error


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("saliency", {"tile": 256}, "--tile 256 cannot apply.*whole image"),
        ("saliency", {"detail": "native"}, "--detail native cannot apply"),
        ("saliency", {"detail": 4}, "--detail 4 cannot apply"),
        ("default", {"precision": "float16"}, "requires a GPU"),
        ("default", {"precision": "half"}, "Unknown precision"),
        ("default", {"sensor_range": (9, 1)}, "minimum < maximum"),
    ],
)
def test_inapplicable_option_is_rejected(name, options, message):
    with pytest.raises(EdgekitError, match=message):
        edgekit.load(name, device="cpu", **options)


def test_tile_is_rejected_for_windowed_detector(tmp_path):
    checkpoint = make_checkpoint({"name": "ranked", "width": 8, "window": 64, "overlap": 8})
    checkpoint.save(path := tmp_path / "model.ckpt")
    with pytest.raises(EdgekitError, match="windows of 64 pixels"):
        edgekit.load(path, tile=128)


def test_prediction_preserves_torch_thread_count(predictor, two_threads, monkeypatch):
    monkeypatch.setattr(parallel, "count_compute_threads", lambda: 1)  # As under a CPU quota.
    predictor(make_image())
    assert torch.get_num_threads() == 2
