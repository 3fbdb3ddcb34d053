"""Time worst-case inputs against the standard case, through the command and the Metric.

    python -m tests.benchmarks.cliffs [--images 40]

Times are CPU milliseconds for each image, without start-up. The command's memory is its
total peak; the Metric's is what scoring adds to a process that already holds torch and the inputs.
"""

import argparse
import multiprocessing
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from edgekit.images import quantize, read_map, write_png
from edgekit.labels import find_labels, read_edges
from tests.benchmarks.commands import DATA, LABELS, MAPS, run_eval

CASES = [
    ("pidinet", "standard"),
    ("pidinet", "crisp"),
    ("pidinet", "suppressed"),  # Without NMS, thinning changes most pixels at each level.
    ("noise", "standard"),
    ("noise", "crisp"),
    ("noise", "suppressed"),
    ("constant", "standard"),
    ("constant", "crisp"),
    ("biped", "standard"),
    ("biped", "crisp"),
    ("tenfold", "standard"),
    ("tenfold", "crisp"),
]


def write_inputs(root, image_count):
    """Write a prediction directory and a label directory for each input in `CASES`."""
    import cv2

    from edgekit.ops.thinning import thin

    def write_case(input_name, name, prediction, *labels):
        write_png(root / input_name / "maps" / f"{name}.png", prediction)
        (root / input_name / "labels").mkdir(exist_ok=True)
        for label in labels:
            shutil.copy(label, root / input_name / "labels")

    def upsample_map(image):
        return cv2.resize(image, None, fx=10**0.5, fy=10**0.5)

    rng, paths = np.random.default_rng(0), sorted(MAPS.glob("*.png"))
    paths = [paths[index * len(paths) // image_count] for index in range(image_count)]
    for path in paths:
        edges, label = read_map(path), LABELS / f"{path.stem}.mat"
        write_case("pidinet", path.stem, edges, label)
        write_case("noise", path.stem, rng.integers(0, 256, edges.shape, np.uint8), label)
        write_case("constant", path.stem, np.full_like(edges, 100), label)

    for path in paths[:: max(image_count // 4, 1)]:
        write_case("tenfold", path.stem, upsample_map(read_map(path)))
        labels = read_edges([LABELS / f"{path.stem}.mat"])
        lines = [thin(upsample_map(label.astype(np.float32)) > 0.25) for label in labels]
        write_mat(root / "tenfold" / "labels" / f"{path.stem}.mat", lines)

    # No published BIPED predictions are available. Blurred gradients are as thick, and denser.
    biped = DATA / "biped" / "edges"
    for label in sorted((biped / "edge_maps" / "test").rglob("*.png"))[:4]:
        image = cv2.imread(next((biped / "imgs" / "test").rglob(f"{label.stem}.jpg")), 0)
        gradient = np.hypot(*np.gradient(cv2.GaussianBlur(image.astype(np.float32), None, 2)))
        write_case("biped", label.stem, quantize(np.minimum(gradient / 16, 1)), label)

    write_case("tiny", "line", np.eye(16, dtype=np.uint8) * 255)
    write_mat(root / "tiny" / "labels" / "line.mat", [np.eye(16)])


def write_mat(path, labels):
    from scipy.io import savemat

    cells = np.array([[{"Boundaries": label.astype(np.uint8)} for label in labels]])
    savemat(path, {"groundTruth": cells}, do_compression=True)


def measure_metric(directory, protocol):
    import torch

    from edgekit.metrics import BoundaryScore

    def score_images(maps, labels):
        metric = BoundaryScore(protocol, workers=1)
        metric.update(maps, labels)
        metric.compute()

    def get_resource_usage():
        return np.array([time.process_time(), resource.getrusage(0).ru_maxrss / 1024])

    torch.set_num_threads(1)
    files = find_labels(directory / "labels")
    maps = [torch.tensor(read_map(directory / "maps" / f"{name}.png")) / 255 for name in files]
    labels = [torch.tensor(read_edges(paths)) for paths in files.values()]
    score_images([torch.eye(16)], [torch.eye(16)])
    initial_usage = get_resource_usage()
    score_images(maps, labels)
    return get_resource_usage() - initial_usage


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process, so that each peak memory is measured separately."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["edgekit.metrics"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def measure_command(directory, protocol):
    return run_eval(directory / "maps", directory / "labels", protocol, "--no-invert")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--images", type=int, default=40, help="the number of images for each input"
    )
    image_count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as work_directory:
        root = Path(work_directory)
        run_in_subprocess(write_inputs, root, image_count)
        startup_seconds = min(
            measure_command(root / "tiny", "standard") for _ in range(3)
        ).cpu_seconds
        print(f"The command starts in {startup_seconds:.2f} s.\n")
        print(f"{'':21} command: ms  ratio    MB    Metric: ms  ratio    MB")
        baseline_times = None
        for input_name, protocol in CASES:
            command = measure_command(root / input_name, protocol)
            metric_seconds, metric_megabytes = run_in_subprocess(
                measure_metric, root / input_name, protocol
            )
            seconds = np.array([command.cpu_seconds - startup_seconds, metric_seconds])
            times = 1000 * seconds / len(list((root / input_name / "maps").iterdir()))
            baseline_times = times if baseline_times is None else baseline_times
            ratios = times / baseline_times
            print(
                f"{input_name:10}{protocol:11}"
                f"{times[0]:12.1f}{ratios[0]:7.1f}{command.megabytes:6.0f}"
                f"{times[1]:14.1f}{ratios[1]:7.1f}{metric_megabytes:6.0f}"
            )


if __name__ == "__main__":
    main()
