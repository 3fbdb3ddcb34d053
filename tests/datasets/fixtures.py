"""Writers and accessors that the data set tests share."""

import cv2
import numpy as np

from edgekit.config.recipe import DataConfig
from edgekit.datasets.factory import list_split_names
from edgekit.datasets.recipe_data import RecipeData
from tests.miniatures import make_texture, save_image


def write_pair(root, name, pixels, suffix="jpg"):
    save_image(root / f"images/{name}.{suffix}", pixels)
    save_image(root / f"labels/{name}.png", np.eye(*pixels.shape[:2], dtype=bool))


def write_flat_dataset(root, count=20):
    """Write unrelated images without split directories, and return their names."""
    names = [f"p{number:02}" for number in range(count)]
    for seed, name in enumerate(names):
        write_pair(root, name, make_texture(seed))
    return names


def make_scan(seed, size=288):
    """Return a gray image with detail at several scales."""
    rng = np.random.default_rng(seed)
    octaves = (rng.normal(0, 22, (size // cell, size // cell)) for cell in (4, 8, 24))
    layers = [cv2.resize(octave, (size, size), interpolation=cv2.INTER_CUBIC) for octave in octaves]
    return (128 + sum(layers)).clip(0, 255).astype(np.uint8)


def make_tiles(scan, size, stride):
    """Return the tiles of `scan` by their (top, left) offsets."""
    offsets = range(0, len(scan) - size + 1, stride)
    return {(y, x): scan[y : y + size, x : x + size] for y in offsets for x in offsets}


def get_split_by_name(dataset):
    return {name: split for split, names in list_split_names(dataset).items() for name in names}


def open_recipe_data(root, fingerprint=None, name="folder", **options):
    return RecipeData(DataConfig(name=name, root=root, **options), "edge", fingerprint)


def list_training_names(root, **options):
    """Return the names that the main data set trains on, after the leak check."""
    return [source.name for source in open_recipe_data(root, **options).training_sets[0]]
