"""Properties of the shipped models."""

import numpy as np
import pytest
from scipy import ndimage

import edgekit
from edgekit.images import read_map
from edgekit.models.checkpoint import Checkpoint
from edgekit.registry import list_shipped_models
from tests.training.runs import train_tiny

EDGE_MODELS = ["default", "fine", "large"]


@pytest.fixture(scope="module")
def load_model(hub):
    def load(name):
        if foundation := Checkpoint.open(name).config.detector.options.get("foundation"):
            hub(f"timm/{foundation}")
        return edgekit.load(name, device="cpu")

    return load


def render_shape(distance):
    """Render an anti-aliased RGB image from a signed distance that is negative inside."""
    inside = (0.5 - distance).clip(0, 1)[..., None]
    return np.uint8(inside * (220, 190, 60) + (1 - inside) * (40, 60, 110) + 0.5)


def test_shipped_models_are_small_and_have_metadata():
    sizes = [path.stat().st_size for path in list_shipped_models().values()]
    assert max(sizes) <= 10e6
    assert sum(sizes) <= 45e6
    for name in list_shipped_models():
        checkpoint = Checkpoint.open(name)
        assert checkpoint.config.trained_on
        assert checkpoint.config.threshold
        assert not checkpoint.find_absolute_paths()
        assert checkpoint.recipe["data"].get("report_split", "test") == "test"


@pytest.mark.parametrize("name", EDGE_MODELS)
def test_disk_outlines_have_no_systematic_offset(load_model, name):
    model, (y, x), offsets = load_model(name), np.mgrid[:96, :96], []
    for center in np.random.default_rng(0).uniform(42, 54, (8, 2)):
        distance = np.hypot(y - center[0], x - center[1]) - 27
        outline = (model(render_shape(distance)) >= model.threshold) & (abs(distance) < 4)
        rows, columns = np.nonzero(outline)
        assert len(rows) > 120
        # The least-squares circle: y^2 + x^2 = 2 cy y + 2 cx x + c.
        design_matrix = np.column_stack([2 * rows, 2 * columns, np.ones(len(rows))])
        offsets.append(
            np.linalg.lstsq(design_matrix, rows**2 + columns**2, rcond=None)[0][:2] - center
        )
    assert abs(np.mean(offsets, axis=0)).max() < 0.25


@pytest.mark.parametrize("name", EDGE_MODELS)
def test_edges_extend_to_image_border(load_model, name):
    model, (y, x) = load_model(name), np.mgrid[:96, :112]
    for distance, axis in (x - 50.3 - 0.1 * y, 1), (y - 40.3 - 0.1 * x, 0):
        edge_band = ndimage.binary_dilation(abs(distance) < 2)
        peak_values = (model(render_shape(distance)) * edge_band).max(axis)
        assert peak_values.min() >= model.threshold


@pytest.mark.parametrize("name", EDGE_MODELS)
def test_constant_image_has_no_edges(load_model, name):
    model = load_model(name)
    for color in (0, 0, 0), (255, 255, 255), (200, 30, 60):
        assert model(np.full((64, 80, 3), color, np.uint8)).max() < model.threshold


def test_saliency_matches_horse_mask_and_skeleton_medial_axis(load_model, shared_data):
    image = shared_data / "horses/images/horse300.jpg"
    saliency, skeleton = load_model("saliency"), load_model("skeleton")
    predicted_mask = saliency(image) >= saliency.threshold
    mask = read_map(shared_data / "horses/masks" / image.name)
    horse_mask = ndimage.zoom(mask, np.divide(predicted_mask.shape, mask.shape), order=1) > 128
    assert (predicted_mask & horse_mask).sum() > 0.75 * (predicted_mask | horse_mask).sum()

    depth = ndimage.distance_transform_edt(horse_mask)[skeleton.lines(image)]
    assert len(depth) > 100
    assert (depth > 0).mean() > 0.9
    assert depth.max() > 0.8 * ndimage.distance_transform_edt(horse_mask).max()


@pytest.mark.parametrize("name", ["fine", "saliency", "skeleton"])
def test_shipped_model_serves_as_init_and_teacher(load_model, name, tmp_path):
    config = load_model(name).config
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"init: {name}\ndistill: {{teacher: {name}}}\ndata: {{name: shapes}}\n")
    run = train_tiny(tmp_path / "run", "trainer.max_steps=1", recipe=recipe)
    tuned_config = Checkpoint.open(run.folder / "best.ckpt").config
    rebuilt_config = (
        Checkpoint.open(name).build_model().get_config()
    )  # Includes options newer than the file.
    assert (tuned_config.task, tuned_config.detector) == (config.task, rebuilt_config.detector)
    assert rebuilt_config.detector.to_dict().items() >= config.detector.to_dict().items()
    assert set(config.trained_on) < set(tuned_config.trained_on)
