"""Inputs of any size for the benchmarks, made from the public data sets."""

import itertools
import json
import math

import numpy as np
from PIL import Image

from tests.benchmarks.commands import DATA, LABELS, MAPS, copy_files_cyclically
from tests.benchmarks.scoring_peers import read_gray

IMAGES = DATA / "bsds500" / "images" / "test"
BSDS_SOURCES = MAPS, LABELS
SOD_SOURCES = DATA / "sod" / "predictions" / "DSS", DATA / "sod" / "masks"
PAGE_SIZE = 64


def select_paths(directory, count):
    """Return `count` files of `directory`, in the order of `copy_files_cyclically`."""
    paths = sorted(path for path in directory.iterdir() if path.suffix != ".db")
    return list(itertools.islice(itertools.cycle(paths), count))


def load_cyclically(read, directory, count):
    """Return `count` decoded files. Each is decoded once, and repeats share its array."""
    paths = select_paths(directory, count)
    arrays = {path: read(path) for path in set(paths)}
    return [arrays[path] for path in paths]


def copy_pairs(directory, count, sources=BSDS_SOURCES):
    """Copy `count` maps and their labels, and return the two new directories."""
    return [
        copy_files_cyclically(source, directory / name, count)
        for name, source in zip(("maps", "labels"), sources, strict=True)
    ]


def write_annotated_mosaic(directory, kilopixels):
    """Write a mosaic of PiDiNet's maps with three annotators' labels. Return both directories."""
    from scipy.io import savemat

    from edgekit.labels import read_edges

    height = round(math.sqrt(1000 * kilopixels / 1.5))
    width = round(1.5 * height)
    side_count = math.ceil(max(height / 321, width / 481))
    maps = ((path, read_gray(path)) for path in sorted(MAPS.glob("*.png")))
    tiles = (
        np.array([edges, *read_edges([LABELS / f"{path.stem}.mat"])[:3]])
        for path, edges in maps
        if edges.shape == (321, 481)
    )
    rows = [list(itertools.islice(tiles, side_count)) for _ in range(side_count)]
    edges, *labels = np.block(rows)[:, :height, :width]
    for name in "maps", "labels":
        (directory / name).mkdir()
    Image.fromarray(edges).save(directory / "maps" / "mosaic.png")
    cells = np.array([[{"Boundaries": label} for label in labels]])
    savemat(directory / "labels" / "mosaic.mat", {"groundTruth": cells}, do_compression=True)
    return directory / "maps", directory / "labels"


def make_small_pairs(count):
    """Return `count` reduced saliency maps and their masks, as uint8 (count, 64, 64) arrays."""

    def read_small(path):
        return np.array(Image.open(path).convert("L").resize((PAGE_SIZE, PAGE_SIZE)))

    maps, masks = (np.array(load_cyclically(read_small, source, count)) for source in SOD_SOURCES)
    return maps, (masks > 127) * np.uint8(255)


def write_stacks(directory, page_count):
    """Write a TIFF stack of saliency maps and one of masks, and return their directories."""
    import tifffile

    for name, pages in zip(("maps", "labels"), make_small_pairs(page_count), strict=True):
        (directory / name).mkdir()
        tifffile.imwrite(directory / name / "stack.tif", pages, photometric="minisblack")
    return directory / "maps", directory / "labels"


def write_coco_pairs(directory, count):
    """Write small saliency maps and one COCO file with a polygon for each. Return both paths."""
    (directory / "maps").mkdir()
    for index, pixels in enumerate(make_small_pairs(count)[0]):
        Image.fromarray(pixels).save(directory / "maps" / f"{index}.png")
    size = {"height": PAGE_SIZE, "width": PAGE_SIZE}
    polygon = {"category_id": 1, "segmentation": [[12.5, 14, 50, 10.5, 55, 48, 20, 54]]}
    document = {
        "images": [{"id": index, "file_name": f"{index}.png", **size} for index in range(count)],
        "annotations": [{"id": index, "image_id": index, **polygon} for index in range(count)],
    }
    (directory / "labels.json").write_text(json.dumps(document))
    return directory / "maps", directory / "labels.json"
