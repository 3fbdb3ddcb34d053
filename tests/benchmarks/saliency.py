"""Saliency scoring against pysodmetrics: in CPU time without reading files, then as commands.

The peer needs older libraries, so it runs in an environment of its own:

    python -m venv /tmp/sod-peer && /tmp/sod-peer/bin/pip install pysodmetrics==1.6.2
    python -m tests.benchmarks.saliency --peer /tmp/sod-peer/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from edgekit.scoring.evaluation import Case, evaluate
from edgekit.scoring.folders import pair_folders
from tests.benchmarks.commands import DATA, copy_files_cyclically, run_and_measure

SOD = DATA / "sod"

PEER_SCRIPT = """
import json, sys, time
from pathlib import Path
import cv2, numpy as np, py_sod_metrics as sod

if len(sys.argv) == 2:
    pairs = list(np.load(sys.argv[1]).values())
else:  # Two directories, read as in the pysodmetrics example.
    names = sorted(path.name for path in Path(sys.argv[1]).iterdir())
    pairs = ([cv2.imread(f"{path}/{name}", 0) for path in sys.argv[1:]] for name in names)
metrics = [sod.MAE(), sod.Fmeasure(), sod.Smeasure(), sod.Emeasure(), sod.WeightedFmeasure()]
start = time.process_time()
for prediction, mask in pairs:
    for metric in metrics:
        metric.step(pred=prediction, gt=mask)
scores = {key: value for metric in metrics for key, value in metric.get_results().items()}
seconds = time.process_time() - start
f, e = scores["fm"], scores["em"]
print(json.dumps({
    "seconds": seconds, "mae": scores["mae"], "s_measure": scores["sm"],
    "weighted_f": scores["wfm"],
    "max_f_image_first": f["curve"].max(), "mean_f_image_first": f["curve"].mean(),
    "adaptive_f": f["adp"], "max_e": e["curve"].max(), "mean_e": e["curve"].mean(),
    "adaptive_e": e["adp"],
}))
"""


def run_peer(python, pairs):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "pairs.npz")
        np.savez(
            path,
            *(np.stack([prediction, mask[0] * np.uint8(255)]) for prediction, mask, _ in pairs),
        )
        command = [python, "-W", "ignore", "-c", PEER_SCRIPT, path]
        scores = json.loads(
            subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        )
    return scores.pop("seconds"), scores


def compare_commands(python, maps, masks, count=1000):
    """Compare the wall time of whole commands on all cores, on `count` copied predictions."""

    def measure_seconds(*command):
        start = time.perf_counter()
        run_and_measure(*command, one_thread=False)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as work_directory:
        directories = [
            copy_files_cyclically(Path(source), Path(work_directory, name), count)
            for name, source in (("maps", maps), ("masks", masks))
        ]
        command = sys.executable, "-m", "edgekit", "eval", "--task", "saliency", *directories
        edgekit_seconds = min(measure_seconds(*command) for _ in range(3))
        peer_seconds = measure_seconds(python, "-W", "ignore", "-c", PEER_SCRIPT, *directories)
    print(
        f"{count} maps by command: {edgekit_seconds:.2f} s against {peer_seconds:.1f} s: "
        f"{peer_seconds / edgekit_seconds:.1f} x"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peer", help="a Python that has pysodmetrics")
    parser.add_argument("--maps", default=SOD / "predictions" / "DSS")
    parser.add_argument("--masks", default=SOD / "masks")
    arguments = parser.parse_args()

    pairs = [case.read() for case in pair_folders(arguments.maps, arguments.masks, "saliency")]
    cases = [Case("", lambda pair=pair: pair) for pair in pairs]
    evaluate(cases[:1], "saliency")  # Load the kernels before timing.
    start = time.process_time()
    edgekit_result = evaluate(cases, "saliency", workers=1).scores("standard")
    seconds = time.process_time() - start
    print(f"edgekit       {1000 * seconds / len(pairs):6.2f} ms an image, {len(pairs)} images")
    if arguments.peer:
        peer_seconds, peer_result = run_peer(arguments.peer, pairs)
        max_difference = max(
            abs(edgekit_result[name] - score) for name, score in peer_result.items()
        )
        print(f"pysodmetrics  {1000 * peer_seconds / len(pairs):6.2f} ms an image")
        print(
            f"{peer_seconds / seconds:.1f} times faster; "
            f"scores differ by at most {max_difference:.1e}"
        )
        compare_commands(arguments.peer, arguments.maps, arguments.masks)


if __name__ == "__main__":
    main()
