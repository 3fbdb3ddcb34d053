"""The peak memory of training on a scene that decodes to more than the machine's memory.

    python -m tests.benchmarks.scene_training [--side 40960] [--windows 100]

The scene is a sparse GeoTIFF of eight 16-bit bands, in which only some windows have data.
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.commands import run_and_measure

BAND_COUNT = 8
WINDOW_SIDE = 1024


def write_sparse_scene(root, side, window_count):
    """Write windows of distinct textures with a bright road in each, and the roads as GeoJSON."""
    import cv2
    import numpy as np
    import rasterio
    import shapely

    from tests.geospatial.scenes import TRANSFORM, UTM, convert_to_map, write_geojson

    rng, roads, column_count = np.random.default_rng(0), [], side // WINDOW_SIDE
    profile = {"height": side, "width": side, "count": BAND_COUNT, "dtype": "uint16", "nodata": 0}
    profile |= {"tiled": True, "sparse_ok": True, "compress": "zstd", "zstd_level": 1}
    (root / "images").mkdir()
    path = root / "images/scene.tif"
    with rasterio.open(path, "w", crs=UTM, transform=TRANSFORM, bigtiff=True, **profile) as file:
        for index in rng.choice(column_count**2, window_count, replace=False):
            origin = WINDOW_SIDE * np.array(divmod(index, column_count))
            texture = rng.integers(500, 2000, (16, 16), np.uint16)
            band = texture.repeat(WINDOW_SIDE // 16, 0).repeat(WINDOW_SIDE // 16, 1)
            ends = rng.integers(0, WINDOW_SIDE, (2, 2))
            cv2.line(band, *ends.tolist(), 3000, 8)
            roads.append(convert_to_map(shapely.LineString(ends + origin + 0.5)))
            window = rasterio.windows.Window(*origin, WINDOW_SIDE, WINDOW_SIDE)
            file.write(np.stack([band] * BAND_COUNT), window=window)
    write_geojson(root / "labels/scene.geojson", roads, crs=UTM)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=40960)
    parser.add_argument("--windows", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        with multiprocessing.Pool(1) as pool:  # A command inherits this process's peak memory.
            pool.apply(write_sparse_scene, (Path(directory), arguments.side, arguments.windows))
        overrides = "task=mask", f"data.root={directory}", "data.encoding.line_width=16"
        overrides += "data.workers=0", "trainer.max_steps=5"
        command = sys.executable, "-m", "edgekit", "train", "default/finetune", *overrides
        seconds, megabytes, _ = run_and_measure(*command, "--out", Path(directory, "run"))
    decoded_gigabytes = arguments.side**2 * BAND_COUNT * 2 / 1e9
    print(
        f"{decoded_gigabytes:.1f} GB decoded, {seconds:.0f} CPU seconds, peak {megabytes:,.0f} MB"
    )


if __name__ == "__main__":
    main()
