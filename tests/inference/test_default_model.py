"""The behavior of the shipped default weights."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

import edgekit
from edgekit.images import quantize
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import apply_model_overrides


@pytest.fixture(scope="module")
def model():
    return edgekit.load(device="cpu")


@pytest.mark.parametrize("size", [(1, 1), (5, 7), (64, 64), (16, 300), (97, 130)])
@pytest.mark.parametrize(
    "color", [(0, 0, 0), (128, 128, 128), (255, 255, 255), (200, 30, 60), (0, 0, 255)]
)
def test_uniform_image_has_no_edges(model, size, color):
    edges = model(np.full((*size, 3), color, np.uint8))
    assert edges.shape == size
    assert edges.max() < 0.05


def test_square_edges_are_not_shifted(model):
    image = np.full((181, 203, 3), 40, np.uint8)
    image[50:130, 61:141] = 220
    edges = model(image)
    for crossings, true_positions in (
        (edges[:, 75:125].T, (49.5, 129.5)),
        (edges[65:115], (60.5, 140.5)),
    ):
        profile, positions = crossings.mean(0), np.arange(crossings.shape[1])
        for true_position in true_positions:
            is_near = abs(positions - true_position) < 10
            assert profile[is_near].sum() > 0.3
            assert np.average(positions[is_near], weights=profile[is_near]) == pytest.approx(
                true_position, abs=1
            )


def test_tiled_and_untiled_maps_agree_within_one_gray_level(model):
    image = np.array(Image.fromarray(data.astronaut()).resize((2501, 151)))
    tiled = edgekit.load(device="cpu", tile=512)
    for actual, expected in zip(
        next(tiled.predict_maps([image])), next(model.predict_maps([image])), strict=True
    ):
        assert abs(quantize(actual).astype(int) - quantize(expected)).max() <= 1


def test_bsds500_validation_scores_are_unchanged(shared_data):
    overrides = [f"data.root={shared_data / 'bsds500'}", "data.report_split=val"]
    scores = evaluate_checkpoint(
        apply_model_overrides(Checkpoint.open("default"), overrides, "data")
    ).as_json()
    assert (scores["split"], scores["images"]) == ("val", 30)
    assert scores["crisp"]["ods"] == pytest.approx(0.8001, abs=2e-3)
    assert scores["ac"] == pytest.approx(0.9527, abs=2e-3)
