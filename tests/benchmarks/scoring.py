"""Time `edgekit eval` on PiDiNet's 200 BSDS500 maps against pyEdgeEval, in CPU time.

    python -m venv /tmp/peer
    /tmp/peer/bin/pip install pyEdgeEval opencv-python-headless scikit-image
    python -m tests.benchmarks.scoring --peer /tmp/peer/bin/python [--sample 1]

Both run the standard protocol, with reading and NMS. edgekit's time is that of the whole command,
start-up and AC included. pyEdgeEval would take hours, so it is timed on a sample, without start-up.
"""

import argparse
import json
import sys

from edgekit.labels import read_edges
from tests.benchmarks.commands import LABELS, MAPS, run_and_measure, run_eval

PEER_SCRIPT = """
import sys, time
from pyEdgeEval.datasets.bsds import bsds_eval_single

start = time.process_time()
bsds_eval_single(dict(pred_path=sys.argv[1], gt_path=sys.argv[2], scale=1, max_dist=0.0075,
                      thresholds=99, apply_thinning=True, apply_nms=True))
print(time.process_time() - start)
"""


def select_representative_names(count):
    """Return the images at even quantiles of the label pixel count; the median for one image."""
    paths = sorted(sorted(LABELS.glob("*.mat")), key=lambda path: read_edges([path]).sum())
    return [paths[int((index + 0.5) * len(paths) / count)].stem for index in range(count)]


def measure_peer_seconds(python, name):
    output = run_and_measure(
        python, "-c", PEER_SCRIPT, MAPS / f"{name}.png", LABELS / f"{name}.mat"
    ).output
    return float(output.split()[-1])  # The peer prints warnings first.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", default=sys.executable, help="a Python that has pyEdgeEval")
    parser.add_argument(
        "--sample", type=int, default=1, help="the number of images for the peer; 0 skips it"
    )
    options = parser.parse_args()

    # The first run may have to compile the kernels.
    cost = min(run_eval(MAPS, LABELS, "standard") for _ in range(2))
    result = json.loads(cost.output)
    edgekit_seconds = cost.cpu_seconds / result["images"]
    print(
        f"edgekit     {edgekit_seconds:8.4f} s an image: "
        f"{cost.cpu_seconds:.2f} s for {result['images']}, ODS {result['standard']['ods']:.4f}"
    )
    if names := select_representative_names(options.sample):
        peer_seconds = sum(measure_peer_seconds(options.peer, name) for name in names) / len(names)
        print(f"pyEdgeEval  {peer_seconds:8.4f} s an image, on {', '.join(names)}")
        print(f"edgekit is {peer_seconds / edgekit_seconds:,.0f} times as fast per core")


if __name__ == "__main__":
    main()
