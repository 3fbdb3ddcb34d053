"""A generated data set: a saturated starfish in front of desaturated, textured shapes.

Each shape is a signed distance field that is negative inside. The image's outlines are
anti-aliased around the zero level and the edge labels lie on it, so they stay exact under flips.
"""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, override

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from edgekit.config.tasks import TASKS, TaskName
from edgekit.datasets.base import SPLITS, Dataset, Sample, Source, Split
from edgekit.images import quantize
from edgekit.labels import Labels
from edgekit.ops.thinning import thin

type Coordinates = NDArray[np.complex64]
"""Positions as x + iy, so that a rotation is a multiplication."""
type ScalarField = NDArray[np.floating]

# Every region gets a different brightness, so that every outline has contrast.
_BRIGHTNESS_LEVELS = (0.2, 0.34, 0.48, 0.62, 0.76, 0.9)


class Shapes(Dataset):
    """Generated shapes with edges, skeletons and saliency masks. Needs no download.

    Args:
        task: The task to generate labels for.
        size: The height and width of each image, in pixels.
        train: The number of training images.
        val: The number of validation images.
        test: The number of test images.
        annotators: The number of simulated annotators for the edge task.
        seed: With the split and the index, it determines each image.
    """

    tasks = TASKS
    tolerance = 0.02  # 2.7 pixels at the default size.
    is_generated = True

    def __init__(
        self,
        task: TaskName,
        size: Annotated[int, Field(ge=16, le=4096)] = 96,
        train: NonNegativeInt = 512,
        val: NonNegativeInt = 32,
        test: NonNegativeInt = 64,
        annotators: Annotated[int, Field(ge=1, le=16)] = 3,
        seed: NonNegativeInt = 0,
    ) -> None:
        super().__init__(task)
        self.size, self.annotator_count, self.seed = size, annotators, seed
        self.image_counts = {"train": train, "val": val, "test": test}

    @override
    def sources(self, split: Split) -> Sequence[Source]:
        return [ShapesSource(self, split, index) for index in range(self.image_counts[split])]


@dataclass(frozen=True)
class ShapesSource:
    """A sample of `Shapes`, which is rendered when it is read."""

    dataset: Shapes
    split: Split
    index: int

    is_repeatable = True

    @property
    def name(self) -> str:
        return f"{self.split}-{self.index:05d}"

    def problem(self) -> None:
        return None

    def read(self) -> Sample:
        dataset = self.dataset
        rng = np.random.default_rng([dataset.seed, SPLITS.index(self.split), self.index])
        axis = np.arange(dataset.size, dtype=np.float32)
        grid = axis + 1j * axis[:, None]
        starfish, skeleton = _generate_starfish(rng, grid)
        background = [_generate_background_shape(rng, grid) for _ in range(rng.integers(3, 6))]
        layers = [*background, starfish]
        image = _render_image(rng, grid, layers)
        if dataset.task == "edge":
            return Sample(image, _simulate_annotators(rng, layers, dataset.annotator_count))
        return Sample(image, (thin(skeleton) if dataset.task == "skeleton" else starfish < 0)[None])


def _make_rotation(revolutions: float) -> complex:
    return complex(np.exp(2j * np.pi * revolutions))


def _generate_background_shape(rng: Generator, grid: Coordinates) -> ScalarField:
    """Return the signed distance to a random disc, rounded rectangle or regular polygon."""
    size = len(grid)
    local = (grid - complex(*rng.uniform(0.05, 0.95, 2)) * size) * _make_rotation(rng.random())
    radius = rng.uniform(0.14, 0.28) * size
    match rng.integers(3):
        case 0:
            return np.hypot(local.real, local.imag) - np.float32(radius)
        case 1:
            x_distance = np.maximum(np.abs(local.real) - radius, 0)
            y_distance = np.maximum(np.abs(local.imag) - radius * rng.uniform(0.3, 0.7), 0)
            return np.hypot(x_distance, y_distance) - 0.04 * size
        case _:
            edge_count = int(rng.integers(3, 7))
            projections = [
                (local * _make_rotation(index / edge_count)).real for index in range(edge_count)
            ]
            return np.max(projections, axis=0) - 0.75 * radius


def _generate_starfish(rng: Generator, grid: Coordinates) -> tuple[ScalarField, NDArray[np.bool_]]:
    """Return the signed distance to tapered arms around a center, and the arms' axes."""
    size = len(grid)
    center = complex(*rng.uniform(0.38, 0.62, 2)) * size
    arm_count, phase = int(rng.integers(2, 6)), rng.random()
    arm_radius = rng.uniform(0.06, 0.09) * size
    distances, axes = [], np.zeros(grid.shape, np.uint8)
    for index in range(arm_count):
        length = rng.uniform(0.2, 0.33) * size
        arm = length * _make_rotation(phase + (index + rng.uniform(-0.15, 0.15)) / arm_count)
        projection = ((grid - center) / arm).real.clip(0, 1)
        axis_distance = np.abs(grid - center - projection * arm)
        distances.append(axis_distance - arm_radius * (1 - 0.45 * projection))
        start, end = ((round(point.real), round(point.imag)) for point in (center, center + arm))
        cv2.line(axes, start, end, (1,))
    return np.min(distances, axis=0), axes > 0


def _generate_smooth_noise(rng: Generator, size: int, cell_count: int) -> ScalarField:
    coarse = rng.uniform(-1, 1, (cell_count, cell_count)).astype(np.float32)
    return np.asarray(cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC), np.float32)


def _generate_texture(rng: Generator, grid: Coordinates) -> ScalarField:
    """Return stripes, dots or noise under uneven light: gradients that are not labeled as edges."""
    size = len(grid)
    local = grid * (_make_rotation(rng.random()) * rng.uniform(0.7, 1.3))
    match rng.integers(3):
        case 0:
            pattern = np.sin(local.real)
        case 1:
            pattern = 1.4 * np.sin(local.real) * np.sin(local.imag)
        case _:
            pattern = 1.4 * _generate_smooth_noise(rng, size, size // 4)
    return rng.uniform(0.015, 0.04) * pattern + 0.03 * _generate_smooth_noise(rng, size, 3)


def _render_image(
    rng: Generator, grid: Coordinates, layers: list[ScalarField]
) -> NDArray[np.uint8]:
    """Composite `layers` from back to front, as RGB (H, W, 3)."""

    def generate_fill(saturation: float, brightness: float) -> ScalarField:
        color = np.array(colorsys.hsv_to_rgb(rng.random(), saturation, brightness), np.float32)
        return color[:, None, None] + _generate_texture(rng, grid)

    levels = rng.permutation(_BRIGHTNESS_LEVELS)[: len(layers)]
    image, *fills = (generate_fill(rng.uniform(0.1, 0.35), brightness) for brightness in levels)
    fills.append(generate_fill(rng.uniform(0.8, 0.95), rng.uniform(0.85, 0.98)))
    for distance, fill in zip(layers, fills, strict=True):
        image += (0.5 - distance).clip(0, 1) * (fill - image)
    image += 0.03 * (rng.random(grid.shape, np.float32) - 0.5)
    return np.ascontiguousarray(quantize(image.clip(0, 1)).transpose(1, 2, 0))


def _simulate_annotators(rng: Generator, layers: list[ScalarField], annotator_count: int) -> Labels:
    """The first annotator is exact. The others deviate by up to a pixel, and may omit a shape."""
    labels = [_extract_outlines(layers)]
    for _ in range(annotator_count - 1):
        jitter = 0.8 * _generate_smooth_noise(rng, len(layers[0]), 6)
        first_layer = int(rng.random() < 0.2)
        labels.append(_extract_outlines([layer + jitter for layer in layers[first_layer:]]))
    return np.array(labels)


def _extract_outlines(layers: list[ScalarField]) -> NDArray[np.bool_]:
    """Return each shape's visible boundary: its pixels that are adjacent to a deeper layer."""
    z_order = np.zeros(layers[0].shape, np.uint8)
    for index, distance in enumerate(layers, 1):
        z_order[distance < 0.5] = index
    return thin(z_order > cv2.erode(z_order, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))))
