"""Generated RGB-D scenes, whose labeled edges are steps in depth that the colors do not show."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit.ops.thinning import thin


def _draw_region_ids(rng: np.random.Generator, side_length: int) -> NDArray[np.uint8]:
    ids = np.zeros((side_length, side_length), np.uint8)
    for region_id in range(1, 5):
        center = rng.integers(0, side_length, 2).tolist()
        axes = rng.integers(side_length // 8, side_length // 3, 2).tolist()
        cv2.ellipse(ids, center, axes, rng.uniform(0, 180), 0, 360, [region_id], -1)
    return ids


def make_scene(seed: int, side_length: int) -> tuple[NDArray, NDArray, NDArray]:
    """Return uint8 RGB with unrelated shapes, uint16 depth in millimeters, and bool edges."""
    rng, size = np.random.default_rng(seed), (side_length, side_length)
    colors = rng.uniform(30, 225, (5, 3))[_draw_region_ids(rng, side_length)]
    ids = _draw_region_ids(rng, side_length)
    depth = rng.permutation([1000, 1700, 2400, 3100, 3800])[ids] + rng.normal(0, 15, size)
    depth += rng.uniform(-300, 300) * np.linspace(0, 1, side_length)
    edges = (np.diff(ids, axis=0, append=ids[-1:]) | np.diff(ids, axis=1, append=ids[:, -1:])) > 0
    image = (colors + rng.normal(0, 5, colors.shape)).clip(0, 255).astype(np.uint8)
    return image, depth.astype(np.uint16), thin(edges)


def write_scenes(root: Path, side_length: int, **counts: int) -> None:
    """Write ROOT/{images,depth,labels}/SPLIT/NUMBER.png, with `counts` scenes in each split."""
    splits = [split for split, count in counts.items() for _ in range(count)]
    for number, split in enumerate(splits):
        arrays = make_scene(number, side_length)
        for directory, array in zip(("images", "depth", "labels"), arrays, strict=True):
            path = root / directory / split / f"{number:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path)
