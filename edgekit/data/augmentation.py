"""Random training crops."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from edgekit.config.recipe import AugmentConfig
from edgekit.data.color import jitter_color
from edgekit.datasets import Sample
from edgekit.ops.resampling import warp_image
from edgekit.ops.warping import warp_lines

type Size = tuple[int, int]
"""Width and height, in OpenCV's order."""


class Augmenter:
    """A function from a sample and a seed to an augmented square crop.

    Pixels from outside the image are marked as ignored.

    Args:
        crop: The side length of a crop, or None for the whole image.
        settings: The recipe's `data.augment` section.
        thin: Whether the labels are lines, which then stay one pixel wide.
        color_count: How many leading channels are colors, which color changes are limited to. By
            default, it is 3 for three channels or more, 1 for one channel, and 0 for two.
    """

    def __init__(
        self, crop: int | None, settings: AugmentConfig, thin: bool, color_count: int | None = None
    ) -> None:
        self._crop, self._settings, self.color_count = crop, settings, color_count
        self._redraws_lines = thin and (settings.rotate > 0 or settings.scale != (1, 1))
        self._log_scale_range = np.log(sorted(settings.scale)).tolist()
        self._steps: list[Callable[[Sample, int], Sample]] = [self._warp]
        if settings.colour:
            self._steps.append(self._jitter_color)
        if settings.blank:
            self._steps.append(self._replace_with_blank)
        if settings.transforms and crop:
            from edgekit.data.transforms import RecipeTransforms  # albumentations loads slowly.

            self._transforms = RecipeTransforms(settings.transforms, crop, thin)
            self._steps.append(self._apply_transforms)
        if settings.rim:
            self._steps.append(self._add_border_stripes)

    def __call__(self, sample: Sample, seed: int) -> Sample:
        crop = sample
        for step in self._steps:
            crop = step(crop, seed)
        return replace(crop, is_rescaled=sample.is_rescaled)

    def _count_colors(self, crop: Sample) -> int:
        default_count = {1: 1, 2: 0}.get(crop.photo.shape[2], 3)
        return default_count if self.color_count is None else self.color_count

    def _jitter_color(self, crop: Sample, seed: int) -> Sample:
        color_count = self._count_colors(crop)
        return jitter_color(crop, seed, self._settings.colour, color_count) if color_count else crop

    def _apply_transforms(self, crop: Sample, seed: int) -> Sample:
        return self._transforms(crop, seed, self._count_colors(crop))

    def _warp(self, sample: Sample, seed: int) -> Sample:
        """Flip, rotate, scale and crop in one affine transform, which computes only the crop."""
        image_shape = sample.photo.shape[:2]
        size, matrix = self._sample_transform(image_shape, np.random.default_rng(seed))

        label_matrix = matrix.copy()
        label_matrix[:, 2] = matrix @ (*self._settings.label_offset, 1)
        label_maps = sample.labels.reshape(-1, *image_shape)
        if self._redraws_lines:
            labels = warp_lines(label_maps, label_matrix, size)
        else:
            labels = np.array([_warp_mask(mask, label_matrix, size) for mask in label_maps], bool)

        valid = np.ones(image_shape, bool) if sample.ignore is None else ~sample.ignore
        if border_width := self._settings.ignore_border:
            _ignore_line_ends(valid, label_maps, border_width)
        if (teacher_map := sample.teacher_map) is not None:
            planes = [
                warp_image(plane, matrix, size) for plane in teacher_map.reshape(-1, *image_shape)
            ]
            teacher_map = np.reshape(planes, (*teacher_map.shape[:-2], *size[::-1]))
        return Sample(
            warp_image(sample.photo, matrix, size),
            labels.reshape(*sample.labels.shape[:-2], *size[::-1]),
            ~_warp_mask(valid, matrix, size),
            teacher_map,
        )

    def _sample_transform(
        self, image_shape: tuple[int, ...], rng: np.random.Generator
    ) -> tuple[Size, NDArray]:
        """Return the output size, and the (2, 3) matrix from image to output coordinates."""
        settings = self._settings
        scale = math.exp(rng.uniform(*self._log_scale_range))
        angle = rng.uniform(-settings.rotate, settings.rotate)
        angle += 90 * int(rng.integers(4)) if settings.quarter_turns else 0
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        mirror = (-1, 1)[rng.integers(2)] if settings.flip else 1
        # Scalar arithmetic takes a fraction of the time of NumPy calls on 2 x 2 arrays.
        rows = (scale * (mirror * cos), scale * -sin), (scale * (mirror * sin), scale * cos)

        height, width = image_shape
        center_x, center_y = (width - 1) / 2, (height - 1) / 2
        if (crop := self._crop) is None:
            size = [max(round(abs(a) * width + abs(b) * height), 1) for a, b in rows]
            matrix = [
                (a, b, (length - 1) / 2 - (a * center_x + b * center_y))
                for (a, b), length in zip(rows, size, strict=True)
            ]
            return (size[0], size[1]), np.round(matrix, 9)
        # The crop is placed anywhere in the image, or a smaller image anywhere in the crop.
        center_x += rng.uniform(-0.5, 0.5) * (abs(width - crop / scale) + 1)
        center_y += rng.uniform(-0.5, 0.5) * (abs(height - crop / scale) + 1)
        # An integer shift makes flips and quarter turns exact.
        matrix = [(a, b, round((crop - 1) / 2 - (a * center_x + b * center_y))) for a, b in rows]
        return (crop, crop), np.array(matrix).round(12)

    def _replace_with_blank(self, crop: Sample, seed: int) -> Sample:
        """Return a constant, unlabeled crop, which teaches a network not to outline the image."""
        if random.Random(seed).random() >= self._settings.blank:
            return crop
        rng = np.random.default_rng(seed)
        # The range exceeds [0, 255], so that the color is often black or white.
        color = rng.uniform(-80, 335) + rng.normal(0, 50, crop.photo.shape[2])
        return replace(
            crop,
            photo=np.full_like(crop.photo, np.clip(color, 0, 255) * _get_gray_level(crop.photo)),
            labels=np.zeros_like(crop.labels),
            teacher_map=None if crop.teacher_map is None else np.zeros_like(crop.teacher_map),
        )

    def _add_border_stripes(self, crop: Sample, seed: int) -> Sample:
        """Add unlabeled stripes of 1 to 3 pixels along random sides, as scanning leaves them."""
        rng = np.random.default_rng([seed, 3])
        if rng.random() >= self._settings.rim:
            return crop
        image = crop.photo.copy()
        for quarter_turns in np.flatnonzero(rng.random(4) < 0.5):
            rows = np.rot90(image, quarter_turns)[: rng.integers(1, 4)]
            opacity = np.sort(rng.uniform(0.1, 1.2, len(rows)))[::-1, None, None].clip(max=1)
            color = rng.choice((0, 0, 0, 255)) * _get_gray_level(image)
            rows[:] = rows * (1 - opacity) + opacity * color
        return replace(crop, photo=image)


def _get_gray_level(image: NDArray) -> float:
    """Return the value of one 8-bit gray level in the dtype of `image`."""
    return 1 if image.dtype == np.uint8 else 1 / 255


def _ignore_line_ends(valid: NDArray[np.bool_], labels: NDArray[np.bool_], width: int) -> None:
    """Clear `valid` within `width` of the border near lines. Other border pixels stay negative."""
    for quarter_turns in range(4):
        has_line = np.rot90(labels, quarter_turns, (1, 2))[:, : width + 1].any((0, 1))
        np.rot90(valid, quarter_turns)[:width, maximum_filter1d(has_line, 4 * width + 1)] = False


def _warp_mask(mask: NDArray[np.bool_], matrix: NDArray, size: Size) -> NDArray[np.bool_]:
    warped = cv2.warpAffine(mask.view(np.uint8), matrix, size, flags=cv2.INTER_NEAREST)
    return warped.view(np.bool_)
