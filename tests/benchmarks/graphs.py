"""The errors and the speed of `extract_graph`, beside those of skeletonize and skan.

    python -m tests.benchmarks.graphs [accuracy] [speed] [scaling] [--masks 'labels/*.png']

skan is not a dependency: `pip install skan`. Times are the least CPU time of several runs on one
thread, after compilation.
"""

import argparse
import glob
import time

import numpy as np
import skan
from PIL import Image
from scipy import ndimage
from skimage.morphology import skeletonize

from edgekit.geometry import extract_graph
from tests.geometry.strokes import SHAPES, compute_errors, compute_graph_errors, make_scene

TARGETS = 0.01, 0.5, 0.3, 0
SCENES_PER_SHAPE = 25


def run_skan(mask, measure_widths=False):
    """With `measure_widths`, skan averages twice the distance transform minus 1, as is usual."""
    skeleton = skeletonize(mask)
    if measure_widths:
        skeleton = skeleton * (2 * ndimage.distance_transform_edt(mask) - 1)
    skeleton = skan.Skeleton(skeleton)
    return skeleton, skan.summarize(skeleton, separator="_")


def compute_skan_errors(scene):
    skeleton, table = run_skan(scene.mask, measure_widths=True)
    points = skeleton.coordinates[:, ::-1]
    return compute_errors(scene, points, table.branch_distance, table.mean_pixel_value)


def measure_cpu_time(function, mask, repeat_count):
    durations = []
    for _ in range(repeat_count):
        start = time.process_time()
        function(mask)
        durations.append(time.process_time() - start)
    return min(durations)


def make_mosaic(tile_count):
    """Return a square of `tile_count` x `tile_count` scenes, repeated from one of each shape."""
    rng = np.random.default_rng(1)
    masks = [make_scene(shape, rng.uniform(3, 15), rng).mask for shape in SHAPES]
    indices = np.arange(tile_count**2).reshape(tile_count, -1) % len(masks)
    return np.block([[masks[index] for index in row] for row in indices])


def report_accuracy(_):
    rng = np.random.default_rng(0)
    scenes = [
        make_scene(shape, width, rng)
        for shape in SHAPES
        for width in np.linspace(3, 15, SCENES_PER_SHAPE)
    ]
    methods = {
        "edgekit": lambda scene: compute_graph_errors(scene, extract_graph(scene.mask)),
        "edgekit, anti-aliased": lambda scene: compute_graph_errors(
            scene, extract_graph(scene.coverage)
        ),
        "skan": compute_skan_errors,
    }
    print(f"{len(scenes)} scenes. Each error: mean, maximum, and scenes within the target.")
    for method, compute_scene_errors in methods.items():
        errors = np.array([compute_scene_errors(scene) for scene in scenes])
        print(method)
        names = "relative length", "width", "center", "branch count"
        for name, values, target in zip(names, errors.T, TARGETS, strict=True):
            print(f"  {name:16}{values.mean():8.4f}{values.max():8.4f}{sum(values <= target):5}")


def report_speed(arguments):
    mask_sets = {"generated, 4.2 MP": [make_mosaic(8)]}
    for pattern in arguments.masks:
        paths = sorted(glob.glob(pattern))  # noqa: PTH207
        mask_sets[pattern] = [np.array(Image.open(path).convert("L")) > 127 for path in paths]
    for name, masks in mask_sets.items():
        edgekit_time, skan_time = (
            1000 * np.mean([measure_cpu_time(function, mask, 5) for mask in masks])
            for function in (extract_graph, run_skan)
        )
        print(
            f"{name}: edgekit {edgekit_time:.1f} ms, skeletonize and skan without widths "
            f"{skan_time:.1f} ms, ratio {skan_time / edgekit_time:.1f}"
        )


def report_scaling(_):
    for tile_count in 4, 8, 16, 28:
        mask = make_mosaic(tile_count)
        duration, megapixels = measure_cpu_time(extract_graph, mask, 3), mask.size / 1e6
        print(f"{megapixels:5.1f} MP: {duration:.3f} s, {1000 * duration / megapixels:.1f} ms/MP")


if __name__ == "__main__":
    reports = {"accuracy": report_accuracy, "speed": report_speed, "scaling": report_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", choices=list(reports))
    parser.add_argument("--masks", action="append", default=[], help="A glob of masks to time.")
    arguments = parser.parse_args()
    for report in arguments.reports or reports:
        reports[report](arguments)
