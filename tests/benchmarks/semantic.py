"""Check Cityscapes' labels against pyEdgeEval's, and time the scoring of 19 classes in CPU time.

    python3.12 -m venv /tmp/peer
    /tmp/peer/bin/pip install pyEdgeEval opencv-python-headless scikit-image
    python -m tests.benchmarks.semantic MAPS CITYSCAPES --peer /tmp/peer/bin/python

MAPS holds the raw maps of the val images, as `edgekit predict --raw` writes them. Both tools score
the first image on one core, with NMS and thinning at 99 thresholds. Each row compares the same
input: arrays in memory, or the files, from which both tools derive the labels. Only the first row
compares the same output, because the others also compute AC. pyEdgeEval matches each class at every
`--stride`-th threshold, from a different start, and that time is scaled to all thresholds.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

from edgekit.datasets.benchmarks.cityscapes import Cityscapes
from edgekit.labels import extract_class_edges
from edgekit.metrics import BoundaryScore
from edgekit.scoring.class_pairing import pair_benchmark_directories
from edgekit.scoring.evaluation import evaluate
from edgekit.scoring.settings import ScoreSettings

CHECKED_IMAGE_COUNT = 2
REPEAT_COUNT = 8
PEER_SCRIPT = """
import json, sys, time
import numpy as np
from PIL import Image
from pyEdgeEval.common.multi_label import evaluate_boundaries_threshold
from pyEdgeEval.datasets import cityscapes_attributes as cityscapes
from pyEdgeEval.edge_tools import loop_instance_mask2edge
from pyEdgeEval.preprocess import fast_nms
from pyEdgeEval.utils import edge_label2trainId, mask2onehot
from skimage.morphology import thin

def derive_edges(class_ids, instance_ids, radius):
    edges = loop_instance_mask2edge(
        mask2onehot(class_ids, cityscapes.CITYSCAPES_labelIds), instance_ids,
        cityscapes.CITYSCAPES_inst_labelIds, [2, 3], radius, thin=radius == 1)
    return edge_label2trainId(edges, cityscapes.CITYSCAPES_label2trainId)

data, stride = dict(np.load(sys.argv[1])), int(sys.argv[2])
for class_ids, instance_ids, raw, lines in zip(
        *(data[key] for key in ("classes", "instances", "raw", "thin"))):
    assert np.array_equal(raw, derive_edges(class_ids, instance_ids, 2)), "The raw labels differ."
    # pyEdgeEval's thinning stops at the first idle pass, before it converges.
    expected = [thin(edges) for edges in derive_edges(class_ids, instance_ids, 1)]
    assert np.array_equal(lines, expected), "The thin labels differ."

start = time.process_time()
for path in sys.argv[3:]:
    np.array(Image.open(path))
derive_edges(data["classes"][0], data["instances"][0], 1)
seconds = {"reading": time.process_time() - start, "scoring": 0}
for index, (prediction, edges) in enumerate(zip(data["maps"], data["labels"])):
    start = time.process_time()
    prediction = fast_nms(prediction / 255)
    seconds["scoring"] += time.process_time() - start
    thresholds = np.arange(1, 100)[index % stride :: stride] / 100
    start = time.process_time()
    evaluate_boundaries_threshold(thresholds, prediction, edges.astype(np.uint8), max_dist=0.0035)
    seconds["scoring"] += (time.process_time() - start) * 99 / len(thresholds)
print(json.dumps(seconds))
"""


def collect_labels(benchmark, names):
    """Return the masks of `names` in the data set's own encoding, and edgekit's labels of them."""
    arrays = {key: [] for key in ("classes", "instances", "raw", "thin")}
    for name in names:
        class_ids, instance_ids, void = benchmark.read_masks(
            benchmark.find_mask_files()["val"][name]
        )
        if instance_ids.max() < 1000:  # They are object numbers, from the polygons.
            instance_ids = np.where(
                instance_ids, class_ids.astype(int) * 1000 + instance_ids, class_ids
            )
        masks = class_ids, list(benchmark.names_by_value), instance_ids, void
        labels = extract_class_edges(*masks, thin=False), extract_class_edges(*masks)
        for key, array in zip(arrays, (class_ids, instance_ids, *labels), strict=True):
            arrays[key].append(array)
    return arrays


def make_jobs(case, class_names, settings):
    """Return each of edgekit's interfaces as a function that scores `case` on one thread."""
    maps, labels, _ = case.read()
    maps = maps["standard"] if isinstance(maps, dict) else maps
    probabilities = np.divide(maps, 255, dtype=np.float32)

    def update_metric():
        metric.update(probabilities[None], labels[None])
        metric.state_dict()  # This waits for the scoring thread.

    metric = BoundaryScore(tolerance=settings.tolerance, num_classes=len(maps), workers=1)
    options = {"protocols": ["standard"], "workers": 1, "class_names": class_names}
    jobs = {
        "counts, from arrays": lambda: [*map(settings.scorers["standard"].measure, maps, labels)],
        "BoundaryScore, from arrays": update_metric,
        "evaluate, from files": lambda: evaluate([case], "edge", settings.tolerance, **options),
    }
    return jobs, {"maps": maps, "labels": labels[:, 0]}


def measure_cpu_seconds(job):
    job()  # This loads the kernels.
    return timeit.timeit(job, timer=time.process_time, number=REPEAT_COUNT) / REPEAT_COUNT


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("maps", type=Path)
    parser.add_argument("cityscapes", type=Path)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has pyEdgeEval")
    parser.add_argument("--stride", type=int, default=5, help="1 times the peer at all thresholds")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # One image lacks several classes.

    benchmark = Cityscapes("edge", options.cityscapes)
    settings = ScoreSettings.create("edge", ["standard"], benchmark.tolerance)
    cases = pair_benchmark_directories(options.maps, benchmark, settings, subset=True)
    jobs, arrays = make_jobs(cases[0], cases.class_names, settings)
    seconds = {name: [measure_cpu_seconds(job)] for name, job in jobs.items()}

    names = [case.name for case in cases[:CHECKED_IMAGE_COUNT]]
    mask_files = benchmark.find_mask_files()["val"][names[0]]
    image_files = [*options.maps.glob(f"class_*/{names[0]}*"), *mask_files]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sample.npz")
        np.savez(path, **arrays, **collect_labels(benchmark, names))
        command = [options.peer, "-W", "ignore", "-c", PEER_SCRIPT, path, str(options.stride)]
        command += [file for file in image_files if file.suffix != ".json"]
        peer = json.loads(subprocess.check_output(command).splitlines()[-1])

    print(f"The labels of {len(names)} images equal pyEdgeEval's, once those are fully thinned.")
    for name, job in jobs.items():  # The load may have changed, so time both before and after.
        mean_seconds = np.mean([*seconds[name], measure_cpu_seconds(job)])
        peer_seconds = peer["scoring"] + (peer["reading"] if name.endswith("files") else 0)
        print(
            f"{name:27}{mean_seconds:7.3f} s, pyEdgeEval {peer_seconds:.1f} s, "
            f"{peer_seconds / mean_seconds:,.0f} times as fast"
        )


if __name__ == "__main__":
    main()
