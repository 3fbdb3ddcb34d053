"""Synthetic labels, and helpers that write and read small data sets of them."""

import json
from itertools import groupby

import numpy as np
from skimage.draw import disk

from edgekit.labels import Encoding, LabelReader, find_labels
from tests.miniatures import save_image

HEIGHT, WIDTH = SIZE = 60, 84
NAMES = "abc"


def make_label(task, seed):
    """Return two disks for saliency, or else axis-aligned lines, which all tools draw alike."""
    rng, mask = np.random.default_rng(seed), np.zeros(SIZE, bool)
    if task == "saliency":
        for _ in range(2):
            mask[disk(rng.integers((18, 18), (42, 66)), rng.integers(6, 14))] = True
        return mask
    rows, columns = rng.choice(20, 2, False) * 3, rng.choice(28, 2, False) * 3
    starts, ends = rng.integers(0, 20, 4), rng.integers(40, 60, 4)
    for row, start, end in zip(rows, starts, ends, strict=False):
        mask[row, start : end + 1] = True
    mask[3:56, columns] = True
    return mask


LINES, DISKS = make_label("edge", 0), make_label("saliency", 0)
BOTTOM_ROWS = np.broadcast_to(np.arange(HEIGHT)[:, None] > 55, SIZE)


def assign_values_by_row(mask, values):
    """Divide the foreground of `mask` into horizontal stripes, one for each of `values`."""
    rows = np.flatnonzero(mask.any(axis=1))
    stripe_indices = np.zeros(HEIGHT, int)
    stripe_indices[rows] = np.arange(len(rows)) * len(values) // len(rows)
    return mask * np.array(values)[stripe_indices][:, None]


def encode_run_lengths(mask, order="F"):
    flat = mask.ravel(order)
    return [0] * int(flat[0]) + [len(list(run)) for _, run in groupby(flat)]


def write_png_labels(directory, *labels):
    for name, pixels in zip(NAMES, labels, strict=False):
        save_image(directory / f"{name}.png", pixels.astype(np.uint8))


def append_coco_image(directory, name, annotations):
    path = directory / "annotations.json"
    document = json.loads(path.read_text()) if path.exists() else {"images": [], "annotations": []}
    image_id = len(document["images"])
    entry = {"id": image_id, "file_name": f"JPEG\\{name}.jpg", "height": HEIGHT, "width": WIDTH}
    document["images"].append(entry)
    document["annotations"] += [{"image_id": image_id, **fields} for fields in annotations]
    path.write_text(json.dumps(document))


def write_labelme(path, shapes, **fields):
    document = {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH, **fields}
    path.write_text(json.dumps(document), encoding="utf-8-sig")


def read_label_set(directory, task, encoding=None):
    """Read the `GroundTruth` of each of `NAMES` that has a label in `directory`."""
    image = directory / ".image.png"  # YOLO labels need its size. Hidden files are not labels.
    save_image(image, np.zeros(SIZE, np.uint8))
    files_by_name = find_labels(directory, dict.fromkeys(NAMES, image))
    all_files = [file for files in files_by_name.values() for file in files]
    reader = LabelReader(task, encoding or Encoding()).surveyed(all_files)
    return [reader.read(files_by_name[name]) for name in NAMES if name in files_by_name]
