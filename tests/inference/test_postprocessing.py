"""Postprocessing of maps whose lines are known."""

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.config.model import ModelConfig
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.prediction import Prediction, PreprocessedImage

THICK_LINE = np.tile(np.float32([0, 0, 0.2, 0.6, 0.9, 0.6, 0.2, 0, 0, 0]), (30, 1))
HEAD = {"widths": [4], "dilations": [1]}


def make_config(**fields):
    return ModelConfig(detector={"name": "pidinet"}, **fields)


def make_prediction(edges, scale=1):
    resized = np.zeros((*edges.shape, 3), np.uint8)
    return Prediction(
        PreprocessedImage(resized.repeat(scale, 0).repeat(scale, 1), resized, True), edges, edges
    )


@pytest.mark.parametrize("edges", [THICK_LINE, THICK_LINE.T])
def test_nms_and_lines_select_ridge_of_thick_line(edges):
    ridge, prediction = edges == edges.max(), make_prediction(edges)
    assert np.array_equal(PostProcessor(make_config(), nms=True).compute_map(prediction) > 0, ridge)
    assert np.array_equal(
        PostProcessor(make_config(), nms=True, threshold=0.5).compute_map(prediction), ridge
    )
    assert np.array_equal(PostProcessor(make_config()).compute_lines(prediction), ridge)


def test_thick_map_is_interpolated_but_ridge_stays_thin():
    prediction = make_prediction(THICK_LINE, scale=5)
    assert PostProcessor(make_config()).compute_map(prediction)[70].argmax() == 22
    assert (PostProcessor(make_config()).compute_map(prediction)[70] > 0.5).sum() > 10
    for compute_thin_output in (
        PostProcessor(make_config(), nms=True).compute_map,
        PostProcessor(make_config()).compute_lines,
    ):
        assert np.flatnonzero(compute_thin_output(prediction)[70]).tolist() == [22]
    (line,) = PostProcessor(make_config(), simplify=0.1).trace_polylines(prediction)
    assert line.points.tolist() == [[22, 2], [22, 147]]


def test_raw_and_crisp_maps_use_separate_thresholds():
    edges = np.zeros((9, 40), np.float32)
    edges[4] = 0.6  # Smoothing before NMS reduces this to 0.3.
    for thresholds, expected in ((0.5, 0.4), [40, 0]), ((0.7, 0.2), [0, 40]):
        config = make_config(head=HEAD, threshold=thresholds[0], raw_threshold=thresholds[1])
        actual = [
            PostProcessor(config, raw).compute_lines(make_prediction(edges)).sum()
            for raw in (False, True)
        ]
        assert actual == expected


def test_threshold_keeps_gray_levels_at_or_above_cutoff():
    ramp = make_prediction(np.arange(256, dtype=np.float32)[None] / 255)
    for threshold, min_level in (0.2, 51), (0.5, 128), (1, 255):
        assert (
            PostProcessor(make_config(), threshold=threshold).compute_map(ramp).argmax()
            == min_level
        )


def test_saliency_is_outlined_and_rejects_nms():
    config, region = make_config(task="saliency"), np.zeros((30, 40), np.float32)
    region[5:20, 10:30] = region[25, 3] = 1
    (line,) = PostProcessor(config).trace_polylines(make_prediction(region))
    assert line.points[0].tolist() == line.points[-1].tolist()
    assert [*line.points.min(0), *line.points.max(0)] == pytest.approx([10, 5, 29, 19], abs=0.1)
    with pytest.raises(EdgekitError, match="regions"):
        PostProcessor(config, nms=True)
