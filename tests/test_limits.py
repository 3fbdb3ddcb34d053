"""Input that exceeds a stated limit is rejected within small memory and CPU limits."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from edgekit.datasets.lists import MAX_LIST_BYTES
from edgekit.io.matlab import MAX_MAT_BYTES
from tests.miniatures import make_cell_array, save_boundaries, save_mat, write_png_header

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")

RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys
from pathlib import Path

import defusedxml.ElementTree
import scipy.io
from edgekit import EdgekitError
from edgekit.datasets.lists import read_rows
from edgekit.datasets.splits.files import read_split
from edgekit.images import read_image
from edgekit.io import coco, labelme  # Import these before the memory limit applies.
from edgekit.labels import read_edges
from edgekit.recipe import load_recipe
from edgekit.scoring.predictions import read_prediction

READERS = {
    "image": read_image,
    "label": lambda path: read_edges([path]),
    "map": read_prediction,
    "recipe": load_recipe,
    "list": read_rows,
    "split": read_split,
}
memory = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
resource.setrlimit(resource.RLIMIT_DATA, (memory + 100 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (seconds + 20,) * 2)
results = {}
for name in sys.argv[1:]:
    try:
        READERS[name.partition("-")[0]](Path(name))
        results[name] = "accepted"
    except (EdgekitError, MemoryError) as error:
        results[name] = repr(error)
print(json.dumps(results))
"""


def write_sparse_file(path, size):
    """Write `size` zero bytes without allocating disk space."""
    with path.open("ab") as file:
        file.truncate(size)


def write_repeated_variables(path):
    save_boundaries(path, np.zeros((4, 2000, 2000), bool))
    content = path.read_bytes()
    path.write_bytes(content + content[128:] * (MAX_MAT_BYTES // 16_000_000))


def write_oversized_npy(path):
    np.lib.format.open_memmap(path, "w+", np.uint8, (20_000, 20_000))


def write_extends_chain(path):
    for number in range(200):
        path.with_name(f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    path.write_text("extends: 0.yaml")


def write_exponential_aliases(path):
    definitions = (f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
    path.write_text("".join(["a0: &a0 [x]\n", *definitions]))


def make_sparse_map(side_length):
    return sparse.csc_array((side_length, side_length))


CASES = {
    "image-just-over.png": lambda path: write_png_header(path, 16_000, 16_000),
    "image-far-over.png": lambda path: write_png_header(path, 100_000, 100_000),
    "label-pixels.png": lambda path: write_png_header(path, 16_000, 16_000),
    "label-compressed.mat": write_repeated_variables,
    "label-plain.mat": lambda path: write_sparse_file(path, MAX_MAT_BYTES + 1),
    "label-sparse.mat": lambda path: save_mat(path, edge=make_sparse_map(100_000)),
    "label-sparse-cells.mat": lambda path: save_mat(
        path, edge=make_cell_array([make_sparse_map(15_000)] * 20)
    ),
    "label-size.json": lambda path: write_sparse_file(path, 2 * 10**9),
    "label-pixels.json": lambda path: path.write_text(
        '{"shapes": [], "imageHeight": 100000, "imageWidth": 100000}'
    ),
    "label-size.xml": lambda path: write_sparse_file(path, 2 * 10**9),
    "label-pixels.npy": write_oversized_npy,
    "map-pixels.png": lambda path: write_png_header(path, 16_000, 16_000),
    "map-pixels.npy": write_oversized_npy,
    "map-compressed.mat": write_repeated_variables,
    "recipe-size.yaml": lambda path: write_sparse_file(path, 10**9),
    "recipe-brackets.yaml": lambda path: path.write_text("seed: " + "[" * 200_000),
    "recipe-blocks.yaml": lambda path: path.write_text("- " * 100_000),
    "recipe-aliases.yaml": write_exponential_aliases,
    "recipe-extends.yaml": write_extends_chain,
    "list-size.lst": lambda path: write_sparse_file(path, MAX_LIST_BYTES + 1),
    "split-size.json": lambda path: write_sparse_file(path, 10**9),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for name, write in CASES.items():
        write(directory / name)
    command = [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *CASES]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, cwd=directory, env=environment, timeout=300))


@pytest.mark.parametrize("name", CASES)
def test_error_names_file_and_limit(results, name):
    assert name in results[name]
    assert "the limit of" in results[name] or "at most" in results[name]
