"""The CPU time and the peak memory of `edgekit predict` on tiled GeoTIFFs of increasing size.

    python -m tests.benchmarks.scenes [--model default] [--sizes 4096] [-- --format geojson]

The model `tiny` is a 3 x 3 morphological gradient, which leaves mostly the cost of reading and
writing. A size is a side, or HEIGHTxWIDTH. 32768 gives a gigapixel, and needs 3.3 GB in the
temporary directory.
"""

import argparse
import multiprocessing
import sys
import tempfile
from itertools import product
from pathlib import Path

from tests.benchmarks.commands import run_and_measure

PATTERN_SIDE = 1024


def write_field_scene(path, height, width=None):
    """Write an RGB scene that repeats a pattern of 100 fields, each of its own noisy color."""
    import numpy as np
    import rasterio
    from scipy.spatial import KDTree

    width = width or height
    rng = np.random.default_rng(0)
    tree = KDTree(rng.uniform(0, PATTERN_SIDE, (100, 2)), boxsize=PATTERN_SIDE)
    fields = tree.query(np.indices((PATTERN_SIDE, PATTERN_SIDE)).T)[1]
    pattern = rng.integers(20, 230, (3, 100))[:, fields] + rng.integers(0, 8, (3, *fields.shape))
    pattern = pattern.astype(np.uint8)
    profile = {"height": height, "width": width, "count": 3, "dtype": "uint8", "tiled": True}
    profile |= {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 53e5)}
    with rasterio.Env(GDAL_CACHEMAX=2**26), rasterio.open(path, "w", **profile) as file:
        for top, left in product(range(0, height, PATTERN_SIDE), range(0, width, PATTERN_SIDE)):
            block = pattern[:, : height - top, : width - left]
            file.write(block, window=rasterio.windows.Window(left, top, *block.shape[:0:-1]))
    return path


def write_tiny_model(path):
    """Write an ONNX export that subtracts the gray image from its local maximum."""
    from onnx import helper, parser

    from edgekit.config.model import ModelConfig
    from edgekit.inference.backends.exported import build_metadata
    from edgekit.inference.backends.tiling import Tiling

    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        gradient (float[B, 3, H, W] images) => (float[B, 1, H, W] maps) {
            gray = ReduceMean <axes = [1]> (images)
            maximum = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (gray)
            maps = Sub (maximum, gray)
        }
    """)
    config = ModelConfig(detector={"name": "tiny"})
    helper.set_model_props(model, build_metadata(config, Tiling(4096, 1)))
    path.write_bytes(model.SerializeToString())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--sizes", nargs="+", default=["4096", "8192", "16384"])
    parser.add_argument("options", nargs="*", default=["--format", "tif"])
    arguments = parser.parse_args()
    print("| Megapixels | CPU seconds | Seconds per megapixel | Peak MB |\n|---|---|---|---|")
    for size in arguments.sizes:
        height, width = int(size.split("x")[0]), int(size.split("x")[-1])
        with tempfile.TemporaryDirectory() as directory:
            scene, model = Path(directory, "scene.tif"), arguments.model
            with multiprocessing.Pool(1) as pool:  # A command inherits this process's peak memory.
                pool.apply(write_field_scene, (scene, height, width))
                if model == "tiny":
                    pool.apply(write_tiny_model, (model := Path(directory, "tiny.onnx"),))
            options = "--out", Path(directory, "out"), "--model", model
            command = sys.executable, "-m", "edgekit", "predict", scene
            seconds, megabytes, _ = run_and_measure(*command, *options, *arguments.options)
        megapixels = height * width / 1e6
        row = (
            f"{megapixels:,.0f}",
            f"{seconds:.1f}",
            f"{seconds / megapixels:.3f}",
            round(megabytes),
        )
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
