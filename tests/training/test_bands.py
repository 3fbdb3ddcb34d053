"""Training on bands other than RGB, and predicting with the result."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from typer.testing import CliRunner

import edgekit
from edgekit import EdgekitError
from edgekit.cli import app
from edgekit.config.recipe import Recipe
from edgekit.data.module import DataModule
from edgekit.data.teacher_maps import TeacherMapCache
from edgekit.images import Raster, load_channels, quantize
from edgekit.inference.backends.exported import build_metadata
from edgekit.inference.backends.onnx import OnnxBackend, is_onnx_runtime_installed
from edgekit.inference.input_reader import InputReader
from edgekit.inference.predictor import Predictor
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.recipe import load_recipe
from edgekit.training import DetectorModule, train
from edgekit.training.initialization import build_initial_model
from tests.rgbd import make_scene, write_scenes

IMAGE, DEPTH, _ = make_scene(3, 48)  # The test image.


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rgbd")
    write_scenes(root, 48, train=2, val=1, test=1)
    return root


@pytest.fixture(scope="module")
def overrides(root):
    return [f"data.root={root}", "data.extra_bands=depth", "data.crop=32", "data.batch_size=2"]


@pytest.fixture(scope="module")
def model_path(root, overrides):
    run = train("default/finetune", [*overrides, "trainer.max_steps=2"], root / "run")
    return run.folder / "best.ckpt"


@pytest.fixture(scope="module")
def model(model_path):
    return edgekit.load(model_path, device="cpu")


def test_all_input_types_give_same_map(root, model, tmp_path):
    expected = model((IMAGE, DEPTH))
    assert isinstance(model.backend, OnnxBackend) or not is_onnx_runtime_installed()
    assert np.abs(expected - model((IMAGE, DEPTH[::-1]))).max() > 0.01
    stacked = np.dstack([IMAGE, DEPTH])
    tifffile.imwrite(tmp_path / "a.tif", stacked, photometric="minisblack", planarconfig="contig")
    paths = root / "images/test/003.png", root / "depth/test/003.png"
    scaled = torch.from_numpy(model.read(stacked)).permute(2, 0, 1)
    sources = [paths[0], paths, tuple(x.read_bytes() for x in paths), stacked, tmp_path / "a.tif"]
    for actual in model.many([*sources, scaled]):
        assert np.allclose(actual, expected, atol=1e-4)
    assert np.allclose(model.module()(scaled[None])[0, 0], expected, atol=1e-4)


def test_command_reads_depth_by_pattern_only_as_extra_band(model, model_path, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    Image.fromarray(DEPTH).save(tmp_path / "a_d.png")
    arguments = ["predict", tmp_path, "--model", model_path, "--out", tmp_path / "out"]
    result = CliRunner().invoke(app, [*map(str, arguments), "--extra-bands", "<name>_d.png"])
    assert result.exit_code == 0, result.exception
    (path,) = (tmp_path / "out").iterdir()
    assert np.array_equal(Image.open(path), quantize(model((IMAGE, DEPTH))))
    with pytest.raises(EdgekitError, match=r"a\.png has no file of extra bands"):
        model(tmp_path / "a.png")


def test_export_metadata_has_scaling(model):
    lows, highs = np.array(json.loads(build_metadata(model.config, None)["band_ranges"])).T
    expected = (np.dstack([IMAGE, DEPTH]) - lows) / (highs - lows)
    assert np.allclose(model.read((IMAGE, DEPTH)), expected.clip(0, 1), atol=1e-6)


def test_downscaling_keeps_bit_depth(model):
    depth = np.tile(np.arange(2000, 2048, dtype=np.uint16), (48, 1))  # 3 of 255 gray levels
    assert len(np.unique(model.preprocess((IMAGE, depth), 0.5).network_input[0, :, 3])) == 24


def test_windows_share_ranges_and_are_not_rejected(model):
    reader = model.reader.freeze_ranges(Raster(IMAGE), Raster(DEPTH))
    assert (reader.load((Raster(IMAGE), Raster(DEPTH * 10))).pixels[..., 3] == 1).all()
    rgb_reader = edgekit.load().reader.freeze_ranges(Raster(DEPTH))
    expected = rgb_reader.load(Raster(DEPTH)).pixels[:4]
    assert np.array_equal(rgb_reader.load(Raster(DEPTH[:4])).pixels, expected)


def test_rgb_model_rejects_band_options():
    for options in {"extra_bands": "depth"}, {"sensor_range": [0, 1, 0, 2]}:
        with pytest.raises(EdgekitError, match=r"fine-tune|one `sensor_range`"):
            edgekit.load(**options)


def test_color_augmentation_changes_only_colors_and_geometry_moves_all_bands(overrides):
    def load_crops(*changes):
        data = DataModule.from_recipe("default/finetune", [*overrides, *changes])
        return torch.cat([batch.images for batch in data.train_dataloader()])

    plain = load_crops("data.augment.colour=0")
    jittered = load_crops("data.augment.colour=1")
    assert torch.equal(jittered[..., 3], plain[..., 3])
    assert not torch.equal(jittered[..., :3], plain[..., :3])
    assert torch.equal(load_crops("data.augment.colour=1", "data.color_band_count=0"), plain)
    pytest.importorskip("albumentations")
    transforms = "data.augment.transforms=[{name: InvertImg, p: 1}, {name: VerticalFlip, p: 1}]"
    actual = load_crops("data.augment.colour=0", transforms).flip(1)
    assert torch.allclose(actual, torch.cat([1 - plain[..., :3], plain[..., 3:]], -1), atol=1e-6)


def test_command_never_replaces_extra_file(model_path, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.jpg")
    Image.fromarray(DEPTH).save(tmp_path / "a.png")
    arguments = ["predict", tmp_path / "a.jpg", "--model", model_path, "--out", tmp_path]
    options = ["--extra-bands", str(tmp_path / "<name>.png"), "--overwrite"]
    with pytest.raises(EdgekitError, match="inputs would be lost"):
        app([*map(str, arguments), *options], standalone_mode=False)
    assert np.array_equal(Image.open(tmp_path / "a.png"), DEPTH)


def test_unselected_band_does_not_replace_missing_extra_file(model_path, tmp_path):
    checkpoint, path = Checkpoint.open(model_path), tmp_path / "infrared.tif"
    bands = checkpoint.config.bands.model_copy(update={"numbers": (1, 2, 3)})
    config, pixels = checkpoint.with_config(bands=bands).config, np.dstack([IMAGE, DEPTH])
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    with pytest.raises(EdgekitError, match="has no file of extra bands"):
        InputReader.from_config(config).load(path)
    assert InputReader.from_config(config, [1, 2, 3, 4]).load(path).pixels.shape == pixels.shape


def test_module_channels_match_recipe_data(overrides):
    module = DetectorModule.from_recipe("default/finetune", [*overrides, "data.bands=[2]"])
    assert module.model.in_channels == 2


def test_frozen_detector_keeps_stored_ranges(model, model_path, overrides, tmp_path):
    bands = model.config.bands.with_ranges([(0, 9000)])
    Checkpoint.open(model_path).with_config(bands=bands).save(tmp_path / "init.ckpt")
    changes = [*overrides, f"init={tmp_path / 'init.ckpt'}", "freeze_detector=true"]
    assert DataModule.from_recipe("default/finetune", changes).band_config == bands


def test_teacher_receives_rgb_or_stored_ranges(model, model_path, tmp_path):
    bands = model.config.bands.with_ranges([(0, 9000)])
    image = load_channels((IMAGE, DEPTH), bands).pixels
    for name, source in ("default", IMAGE), (model_path, (IMAGE, DEPTH)):
        cache = TeacherMapCache(Checkpoint.open(name), tmp_path, bands)
        cache.compute_missing([image], 1, torch.device("cpu"))
        expected = Predictor(Checkpoint.open(name), "cpu", precision="float32")(source, raw=True)
        assert np.allclose(np.load(cache.get_path(image)), expected, atol=0.02)


@pytest.mark.parametrize("in_channels", [1, 8])
def test_adapted_default_model_still_detects_gray_edges(in_channels):
    start, recipe = Checkpoint.open("default").without_head(), load_recipe("default/finetune")
    gray = torch.from_numpy(IMAGE.mean(2, np.float32))[None, None] / 255
    adapted = build_initial_model(recipe, start, in_channels, pretrained=False).eval()
    with torch.no_grad():
        maps = [x.predict_raw(gray).flatten() for x in (adapted, start.build_model())]
    assert torch.corrcoef(torch.stack(maps))[0, 1] > 0.9


def test_adapted_resnet_runs_on_shipped_graph():
    pytest.importorskip("onnxruntime")
    recipe = load_recipe("default/finetune", ["init=fine", "matched=null"])
    adapted = build_initial_model(recipe, Checkpoint.open("fine"), 1, pretrained=False).eval()
    predictor = Predictor(Checkpoint(adapted.get_config(), adapted.state_dict()), "cpu")
    images = torch.from_numpy(IMAGE[..., 0] / np.float32(255))[None, None]
    assert isinstance(predictor.backend, OnnxBackend)
    assert torch.allclose(predictor(images), adapted(images), atol=1e-4)


def test_only_rgb_weights_are_adapted():
    recipe = Recipe.from_dict({"detector": {"name": "pidinet", "size": "tiny"}})
    model = Model.from_config(recipe.to_model_config().model_copy(update={"in_channels": 4}))
    start = Checkpoint(model.get_config(), model.state_dict())
    assert build_initial_model(recipe, start, None, pretrained=False).in_channels == 4
    with pytest.raises(EdgekitError, match="takes 4 channels, but the data has 5"):
        build_initial_model(recipe, start, 5, pretrained=False)


def test_state_dict_round_trips_bands(model, model_path):
    module = DetectorModule.load_from_checkpoint(model_path)
    state, module.metadata.bands = module.state_dict(), None
    module.load_state_dict(state)
    assert module.get_config().bands == model.config.bands
