"""Benchmark the MatchED target against dense matching on 4 x 4 tiles, the official method.

    python -m tests.benchmarks.target [--baseline PYTHON] [--device cuda]

With `--baseline`, it also compares a training batch with the edgekit installed for that Python.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch

import edgekit
from edgekit._utils.cores import count_usable_cores
from edgekit.data.augmentation import Augmenter
from edgekit.datasets import Sample
from edgekit.images import read_image, read_map
from edgekit.labels import read_edges
from edgekit.matched import matching_target
from edgekit.recipe import load_recipe
from tests.benchmarks.commands import DATA, LABELS, MAPS, run_and_measure
from tests.dense_matching import build_target_costs, find_best_pairs

ROUND_COUNT = 5

# Runs under either Python, pinned to one core. It prints the CPU time and the digest of each
# map type's target, through the public function or through the matcher that a training step calls.
BATCH_SCRIPT = """
import hashlib, json, os, sys, time
import numpy as np
import edgekit
getattr(edgekit, "tune_allocator", lambda: None)()  # The baseline may not have this function.
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
arrays = dict(np.load(sys.argv[1]))
labels, valid, annotators = (arrays.pop(name) for name in ("labels", "valid", "annotators"))
if sys.argv[2] == "matching_target":
    import torch
    from edgekit.matched import matching_target
    torch.set_num_threads(1)
    labels, valid, annotators = map(torch.from_numpy, (labels, valid[:, None], annotators))
    def match(maps):
        maps = torch.from_numpy(maps[:, None])
        return matching_target(maps, labels, valid=valid, annotators=annotators)
    def count_votes(target):
        return (target.flatten(1) * annotators[:, None]).round().long().numpy()
else:
    from edgekit.ops.matching.target import match_target_indices
    labels, valid = (np.packbits(mask, axis=-1, bitorder="little") for mask in (labels, valid))
    def match(maps):
        settings = {"alpha": 25, "max_distance": 4, "min_confidence": 0.01}
        return [
            match_target_indices(maps[index], labels[index, :count], valid[index], **settings)
            for index, count in enumerate(annotators)
        ]
    def count_votes(target):
        return np.array([np.bincount(indices, minlength=320 * 320) for indices in target])
results = {}
for name, maps in arrays.items():
    times = []
    for _ in range(5):
        start = time.process_time()
        target = match(maps)
        times.append(1000 * (time.process_time() - start))
    results[name] = min(times), hashlib.sha256(count_votes(target).tobytes()).hexdigest()
print(json.dumps(results))
"""


def compute_dense_tiled_target(
    probabilities, labels, alpha=25, max_distance=4, min_confidence=0.01
):
    """Compute the target with SciPy on 4 x 4 tiles, with the shapes of `matching_target`."""
    maps, label_masks = probabilities.detach().float().cpu().numpy(), labels.bool().cpu().numpy()
    target = np.zeros_like(maps)
    row_slices, column_slices = (
        [slice(size * index // 4, size * (index + 1) // 4) for index in range(4)]
        for size in maps.shape[2:]
    )
    for image, *tile in itertools.product(range(len(maps)), row_slices, column_slices):
        confidence, votes = maps[image, 0, *tile], target[image, 0, *tile]
        candidates = confidence >= min_confidence
        for label_mask in label_masks[image, :, *tile]:
            costs = build_target_costs(label_mask, candidates, confidence, alpha, max_distance)
            matched_labels, partners = find_best_pairs(costs)
            votes[*np.argwhere(candidates)[partners].T] += 1
            votes[*np.delete(np.argwhere(label_mask), matched_labels, axis=0).T] += 1
    return torch.from_numpy(target / label_masks.shape[1]).to(probabilities.device)


def select_map_paths(count):
    """Return `count` evenly spaced files of PiDiNet's BSDS500 maps."""
    paths = sorted(MAPS.glob("*.png"))
    return paths[:: len(paths) // count][:count]


def load_real_crops(count):
    """Yield crops of PiDiNet's maps (1, 1, 320, 320) with their labels (1, A, 320, 320)."""
    for path in select_map_paths(count):
        edges = torch.tensor(read_map(path)[None, None, :320, :320]) / 255
        yield edges, torch.tensor(read_edges([LABELS / f"{path.stem}.mat"])[None, :, :320, :320])


def measure_milliseconds(function, cases, repeats, clock=time.thread_time):
    """Return the mean milliseconds per case in the fastest of `repeats` rounds."""
    durations = []
    for _ in range(repeats):
        start = clock()
        for case in cases:
            function(*case)
        durations.append(clock() - start)
    return 1000 * min(durations) / len(cases)


def compare_with_dense_tiles(crops):
    print("320 x 320, one annotator, one core, in CPU milliseconds")
    map_types = {
        "PiDiNet's maps": (lambda edges: edges, len(crops)),
        "untrained head": (lambda edges: torch.sigmoid(0.2 * torch.randn_like(edges) - 4), 4),
        "uniform noise": (torch.rand_like, 4),
        "constant": (lambda edges: torch.full_like(edges, 0.5), 4),
    }
    for name, (make_map, count) in map_types.items():
        cases = [(make_map(edges), labels[:, :1]) for edges, labels in crops[:count]]
        rounds = [
            (
                measure_milliseconds(matching_target, cases, 10, time.process_time),
                measure_milliseconds(compute_dense_tiled_target, cases, 1, time.process_time),
            )
            for _ in range(ROUND_COUNT)
        ]
        sparse, dense = map(min, zip(*rounds, strict=True))
        print(f"  {name:16}{sparse:6.2f} against {dense:6.1f} on tiles: {dense / sparse:4.0f} x")


def measure_large_image():
    print("1280 x 720, BIPED's label, max_distance 11, every pixel a candidate")
    path = min((DATA / "biped" / "edges" / "edge_maps" / "test").rglob("*.png"))
    labels = torch.tensor(read_edges([path]))[None]
    for name, edges in ("noise", torch.rand(labels.shape)), ("constant", torch.ones(labels.shape)):
        case = edges.clamp_min(0.01), labels, 55, 11
        tracemalloc.start()  # It traces the allocations of NumPy and numba, but not of torch.
        target = matching_target(*case)
        peak_bytes = tracemalloc.get_traced_memory()[1] + target.nbytes
        tracemalloc.stop()
        duration = measure_milliseconds(matching_target, [case], 3, time.process_time)
        print(f"  {name:16}{duration:6.1f} ms, {peak_bytes / 1e6:.0f} MB")


def make_training_batch():
    """Return a batch of `bsds500/pidinet` as arrays, with three types of map to match."""
    config = load_recipe("bsds500/pidinet").data
    augment, model = Augmenter(config.crop, config.augment, True), edgekit.load(device="cpu")
    crops = []
    for seed, path in enumerate(select_map_paths(config.batch_size)):
        image = read_image(DATA / "bsds500" / "images" / "test" / f"{path.stem}.jpg")
        labels = read_edges([LABELS / f"{path.stem}.mat"])
        crops.append(augment(Sample(image, labels, None, read_map(path) / np.float32(255)), seed))
    annotators = np.array([len(crop.labels) for crop in crops])
    labels = np.zeros((len(crops), annotators.max(), config.crop, config.crop), bool)
    for padded_labels, crop in zip(labels, crops, strict=True):
        padded_labels[: len(crop.labels)] = crop.labels
    valid = np.array([~crop.ignore for crop in crops])
    logits = np.random.default_rng(0).normal(-4, 0.2, valid.shape)
    return {
        "labels": labels,
        "valid": valid,
        "annotators": annotators,
        "PiDiNet's maps": np.float32([crop.teacher_map for crop in crops]).clip(0, 1),
        "trained head": np.float32([model(crop.photo) for crop in crops]),
        "untrained head": np.float32(1 / (1 + np.exp(-logits))),
    }


def compare_with_baseline(batch, baseline_python):
    print(
        "A batch of bsds500/pidinet, one core, in CPU milliseconds (and relative to the baseline)"
    )
    variants = [
        (baseline_python, "matching_target"),
        (sys.executable, "matching_target"),
        (sys.executable, "match_target_indices"),
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "batch.npz")
        np.savez(path, **batch)
        rounds = [
            [
                json.loads(run_and_measure(python, "-P", "-c", BATCH_SCRIPT, path, function).output)
                for python, function in variants
            ]
            for _ in range(ROUND_COUNT)
        ]
    for name in rounds[0][0]:
        if len({result[name][1] for results in rounds for result in results}) > 1:
            sys.exit(f"The targets for {name} differ from the baseline's.")
        baseline, public, matcher = np.min([[r[name][0] for r in row] for row in rounds], axis=0)
        print(
            f"  {name:16}baseline {baseline:5.1f}, "
            f"matching_target {public:5.1f} ({public / baseline:.2f}), "
            f"match_target_indices {matcher:5.1f} ({matcher / baseline:.2f}); identical targets"
        )


def measure_batch(batch, device):
    probabilities = torch.from_numpy(batch["trained head"][:, None]).to(device)
    labels, annotators = torch.from_numpy(batch["labels"]), torch.from_numpy(batch["annotators"])
    valid = torch.from_numpy(batch["valid"][:, None])

    def compute_target():
        target = matching_target(probabilities, labels, valid=valid, annotators=annotators)
        target[0, 0, 0, 0].item()  # Waits for the device.

    duration = measure_milliseconds(compute_target, [()], 20, time.perf_counter)
    print(
        f"{len(labels)} crops with {annotators.sum()} label maps on {device}, "
        f"{count_usable_cores()} cores: {duration:.1f} ms of wall time"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", help="the Python of an environment with another version")
    parser.add_argument("--device", default="cpu", help="the device of the batch's maps and target")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    edgekit.tune_allocator()
    compare_with_dense_tiles(list(load_real_crops(16)))
    measure_large_image()
    batch = make_training_batch()
    measure_batch(batch, options.device)
    if options.baseline:
        compare_with_baseline(batch, options.baseline)


if __name__ == "__main__":
    main()
