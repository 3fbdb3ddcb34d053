"""Graphs and regions from arrays, and the scores of regions."""

from functools import partial

import numpy as np

from tests.benchmarks import inputs
from tests.benchmarks.commands import LABELS, MAPS
from tests.benchmarks.rows import Row, make_command_job, prepare_peer_script
from tests.benchmarks.scoring_peers import (
    read_partitions,
    score_regions_with_scikit,
    segment_regions_with_scikit,
)


def prepare_calls(function, load, _, size):
    items = load(size)
    return lambda: [function(item) for item in items]


def load_stroke_mask(tile_count):
    """Return one mask, a row of `tile_count` generated scenes of strokes."""
    from tests.geometry.strokes import SHAPES, make_scene

    rng = np.random.default_rng(1)
    masks = [make_scene(shape, rng.uniform(3, 15), rng).mask for shape in SHAPES]
    return [np.hstack([masks[index % len(masks)] for index in range(tile_count)])]


def extract_graph(mask):
    from edgekit import geometry

    return geometry.extract_graph(mask)


def extract_graph_with_skan(mask):
    from tests.benchmarks.graphs import run_skan

    return run_skan(mask, measure_widths=True)


def segment_regions(boundaries):
    from edgekit import geometry

    return geometry.segment_regions(boundaries)


def load_partitions(count):
    """Return pairs of a segmented map (H, W) and its annotators' partitions (A, H, W)."""

    def read_pair(path):
        partitions = read_partitions(LABELS / f"{path.stem}.mat")
        return segment_regions(inputs.read_gray(path)), partitions

    return inputs.load_cyclically(read_pair, MAPS, count)


def prepare_region_metric(_, count):
    from edgekit.metrics import RegionScore

    pairs = load_partitions(count)

    def compute_scores():
        metric = RegionScore()
        for regions, partitions in pairs:
            metric.update([regions], [partitions])
        metric.compute()

    return compute_scores


def prepare_region_command(directory, count):
    paths = inputs.copy_pairs(directory, count, inputs.BSDS_SOURCES)
    return make_command_job("eval", *paths, "--regions", "--level", 0.23)


load_maps = partial(inputs.load_cyclically, inputs.read_gray, MAPS)
ROWS = [
    Row(
        "`extract_graph`",
        partial(prepare_calls, extract_graph, load_stroke_mask),
        16,
        "scenes in one mask",
        "skan",
        partial(prepare_calls, extract_graph_with_skan, load_stroke_mask),
    ),
    Row(
        "`segment_regions`",
        partial(prepare_calls, segment_regions, load_maps),
        5,
        "maps",
        "scikit-image",
        partial(prepare_calls, segment_regions_with_scikit, load_maps),
    ),
    Row(
        "`RegionScore`",
        prepare_region_metric,
        10,
        "maps",
        "scikit-image",
        partial(prepare_calls, score_regions_with_scikit, load_partitions),
    ),
    Row(
        "`eval --regions`",
        prepare_region_command,
        20,
        "maps",
        "scikit-image",
        partial(prepare_peer_script, "regions", inputs.copy_pairs),
    ),
]
