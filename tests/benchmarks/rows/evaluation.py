"""Scoring of edges, saliency and masks, through the commands, `evaluate` and the Metrics."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from edgekit._utils.cores import count_usable_cores
from edgekit.labels import read_edges
from edgekit.scoring.evaluation import evaluate
from edgekit.scoring.folders import pair_folders
from tests.benchmarks import inputs
from tests.benchmarks.commands import LABELS, MAPS, copy_files_cyclically
from tests.benchmarks.rows import Row, make_command_job, prepare_peer_script
from tests.benchmarks.scoring import measure_peer_seconds, select_representative_names
from tests.benchmarks.scoring_peers import score_with_pysodmetrics, score_with_scikit

copy_bsds = partial(inputs.copy_pairs, sources=inputs.BSDS_SOURCES)
copy_sod = partial(inputs.copy_pairs, sources=inputs.SOD_SOURCES)


def prepare_command(write_input, options, directory, size):
    options = [option.format(directory) for option in options]
    return make_command_job("eval", *write_input(directory, size), *options)


def prepare_function(write_input, task, directory, size):
    paths = write_input(directory, size)
    return lambda: evaluate(pair_folders(*paths, task), task, protocols=["standard"])


def prepare_test(directory, count):
    for split, split_size in ("train", 1), ("val", 1), ("test", count):
        copy_files_cyclically(inputs.IMAGES, directory / "images" / split, split_size)
        copy_files_cyclically(LABELS, directory / "labels" / split, split_size)
    return make_command_job("test", "default", "data.name=folder", f"data.root={directory}")


def prepare_compare(directory, count):
    first, second = directory / "first", directory / "second"
    make_command_job("eval", *copy_bsds(directory, count), "--protocol=standard", "--out", first)()
    shutil.copytree(first, second)
    return make_command_job("compare", first, second)


def load_bsds(count):
    labels = inputs.load_cyclically(lambda path: read_edges([path]), LABELS, count)
    return inputs.load_cyclically(inputs.read_gray, MAPS, count), labels


def load_sod(count):
    maps, masks = inputs.SOD_SOURCES
    labels = inputs.load_cyclically(lambda path: inputs.read_gray(path) > 127, masks, count)
    return inputs.load_cyclically(inputs.read_gray, maps, count), labels


def prepare_metric(class_name, load, options, _, count):
    from edgekit import metrics

    maps, labels = load(count)
    probabilities = [np.divide(pixels, 255, dtype=np.float32) for pixels in maps]

    def compute_scores():
        metric = getattr(metrics, class_name)(**options)
        for prediction, label in zip(probabilities, labels, strict=True):
            metric.update([prediction], [label])
        metric.compute()

    return compute_scores


def prepare_pyedgeeval(_, count):
    """Score the median image in `count` processes, as the peer's own pool would."""
    (name,) = select_representative_names(1)
    job = partial(measure_peer_seconds, os.environ["PYEDGEEVAL_PYTHON"])
    return lambda: list(ThreadPoolExecutor(count).map(job, [name] * count))


def prepare_peer_on_files(score, _, count):
    paths = [inputs.select_paths(source, count) for source in inputs.SOD_SOURCES]
    return lambda: score(zip(*(map(inputs.read_gray, side) for side in paths), strict=True))


def prepare_peer_on_arrays(score, _, count):
    maps, labels = load_sod(count)
    masks = [label * np.uint8(255) for label in labels]
    return lambda: score(zip(maps, masks, strict=True))


def make_edge_row(name, prepare, size=30):
    peer = "pyEdgeEval", prepare_pyedgeeval
    return Row(name, prepare, size, "BSDS500 maps", *peer, peer_size=count_usable_cores())


def make_task_rows(task, class_name, peer, score):
    on_files = partial(prepare_peer_on_files, score)
    command = partial(prepare_command, copy_sod, ["--task", task])
    function = partial(prepare_function, copy_sod, task)
    metric = partial(prepare_metric, class_name, load_sod, {})
    on_arrays = partial(prepare_peer_on_arrays, score)
    script = partial(prepare_peer_script, task, copy_sod)
    return [
        Row(f"`eval --task {task}`", command, 150, "SOD maps", peer, script),
        Row(f"`evaluate`, {task}", function, 40, "SOD maps", peer, on_files),
        Row(f"`{class_name}`", metric, 40, "SOD maps", peer, on_arrays),
    ]


STANDARD, SALIENCY = ["--protocol=standard"], ["--task=saliency", "--no-invert"]
ROWS = [
    make_edge_row("`eval`", partial(prepare_command, copy_bsds, STANDARD)),
    make_edge_row(
        "`eval --out`",
        partial(prepare_command, copy_bsds, [*STANDARD, "--out", "{}/out", "--overwrite"]),
    ),
    make_edge_row("`evaluate`, edges", partial(prepare_function, copy_bsds, "edge"), 10),
    make_edge_row(
        "`BoundaryScore`",
        partial(prepare_metric, "BoundaryScore", load_bsds, {"protocol": "standard"}),
        10,
    ),
    Row("`SkeletonScore`", partial(prepare_metric, "SkeletonScore", load_bsds, {}), 10, "maps"),
    make_edge_row("`test`", prepare_test, 10),
    Row(
        "`eval`, one map with three annotators",
        partial(prepare_command, inputs.write_annotated_mosaic, []),
        400,
        "kilopixels",
        min_size=20,
    ),
    *make_task_rows("saliency", "SaliencyScore", "pysodmetrics", score_with_pysodmetrics),
    *make_task_rows("mask", "MaskScore", "scikit-learn, scikit-image", score_with_scikit),
    Row(
        "`eval`, TIFF stacks",
        partial(prepare_command, inputs.write_stacks, SALIENCY),
        300,
        "pages",
        "tifffile, pysodmetrics",
        partial(prepare_peer_script, "stacks", inputs.write_stacks),
    ),
    Row(
        "`eval`, one COCO file",
        partial(prepare_command, inputs.write_coco_pairs, SALIENCY),
        500,
        "maps",
        "pycocotools, pysodmetrics",
        partial(prepare_peer_script, "coco", inputs.write_coco_pairs),
    ),
    Row("`compare`", prepare_compare, 10, "maps", min_size=2),
]
