"""Georeferenced scenes, beside a script that reads the whole scene and calls scikit-image."""

from functools import partial

from tests.benchmarks.rows import Row, make_command_job, make_python_job
from tests.benchmarks.scenes import write_field_scene

PEER_SCRIPT = """
import json, sys
import rasterio
from skimage import color, feature, measure

with rasterio.open(sys.argv[1]) as scene:
    gray, profile = color.rgb2gray(scene.read(), channel_axis=0), scene.profile
edges = feature.canny(gray, 2)
if sys.argv[2].endswith(".tif"):
    options = {"count": 1, "compress": "deflate", "zlevel": 1}
    with rasterio.open(sys.argv[2], "w", **profile | options) as file:
        file.write(edges.astype("uint8") * 255, 1)
else:
    contours = measure.find_contours(edges, 0.5)
    lines = [list(zip(*rasterio.transform.xy(profile["transform"], *x.T))) for x in contours]
    with open(sys.argv[2], "w") as file:
        file.write(json.dumps({"type": "MultiLineString", "coordinates": lines}))
"""


def write_input(directory, megapixels):
    return write_field_scene(directory / "scene.tif", round(1000 * megapixels**0.5))


def prepare_command(output_format, directory, megapixels):
    options = "--out", directory / "out", "--model", "canny", "--format", output_format
    return make_command_job("predict", write_input(directory, megapixels), *options)


def prepare_peer(output_format, directory, megapixels):
    output = directory / f"out.{output_format}"
    return make_python_job("-c", PEER_SCRIPT, write_input(directory, megapixels), output)


ROWS = [
    Row(
        f"`edgekit predict --model canny --format {output_format}`",
        partial(prepare_command, output_format),
        4,
        "megapixels",
        "rasterio and scikit-image",
        partial(prepare_peer, output_format),
    )
    for output_format in ("tif", "geojson")
]
