"""The CPU time of `segment_regions` relative to a plain prediction, on one thread.

python -m tests.benchmarks.regions
"""

import os
import statistics
import time

import numpy as np
from PIL import Image

import edgekit
from tests.benchmarks.commands import DATA


def measure_time(function, image):
    start = time.process_time()
    function(image)
    return time.process_time() - start


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    model = edgekit.load(device="cpu")
    paths = sorted((DATA / "bsds500/images/val").glob("*.jpg"))[70:]
    for scale, image_count in (1, 30), (4, 5), (9, 3):
        images = [Image.open(path) for path in paths[:image_count]]
        arrays = [np.array(x.resize((x.width * scale, x.height * scale))) for x in images]
        functions = model, model.segment_regions
        for function in functions:  # Load the kernels.
            function(arrays[0])
        times = [[measure_time(function, array) for function in functions] for array in arrays]
        map_time, region_time = map(statistics.mean, zip(*times, strict=True))
        print(
            f"{arrays[0][..., 0].size / 1e6:.2f} megapixels: map {map_time * 1000:.0f} ms, "
            f"regions {region_time * 1000:.0f} ms, ratio {region_time / map_time:.2f}"
        )


if __name__ == "__main__":
    main()
