"""The transforms that a recipe names. Only this module imports albumentations."""

import inspect
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise the import makes a network request.

import albumentations as A
import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.base import ComponentConfig
from edgekit.datasets import Sample
from edgekit.errors import EdgekitError, suggest_name
from edgekit.ops.warping import remap_lines
from edgekit.registry import TRANSFORMS

# These read or change the values of a mask, but our mask holds source coordinates.
_MASK_TRANSFORMS = {"ConstrainedCoarseDropout", "Lambda", "MaskDropout", "Morphological"}
_MASK_OPTIONS = {"fill_mask", "mask_drop_value", "mask_interpolation"}


class RecipeTransforms:
    """Transforms from albumentations and from plugins, applied to a square crop.

    The mask that they receive holds each pixel's coordinates. The transformed mask then gives
    each output pixel's source under any geometry, and the labels, the ignore mask and the teacher
    map are remapped with it. So are the channels other than colors, which no transform receives.

    Args:
        configs: The name and the arguments of each transform.
        crop: The side length of a crop.
        thin: Whether the labels are lines, which then stay one pixel wide.

    Raises:
        EdgekitError: If a transform is unknown, or fails on a test image.
    """

    def __init__(self, configs: Sequence[ComponentConfig], crop: int, thin: bool) -> None:
        self._crop, self._thin = crop, thin
        coordinates = np.dstack([*np.indices((crop, crop)), np.ones((crop, crop))])
        self._coordinates = coordinates.astype(np.float32)
        transforms = [self._build_transform(config) for config in configs]
        # OpenCV's nearest-neighbor interpolation would shift a resized mask by half a pixel.
        self._pipeline = A.Compose(transforms, mask_interpolation=cv2.INTER_LINEAR)

    def __call__(self, sample: Sample, seed: int, color_count: int = RGB_CHANNELS) -> Sample:
        # `set_random_seed` would seed all transforms alike, which correlates them.
        rng = np.random.default_rng([seed, 2])
        self._pipeline.set_random_state(rng, random.Random(rng.bytes(8)))
        rgb = sample.photo[..., : color_count or 1]
        rgb = np.ascontiguousarray(np.broadcast_to(rgb, (*rgb.shape[:2], RGB_CHANNELS)))
        output = self._pipeline(image=rgb, mask=self._coordinates)
        colors = self._crop_or_pad(output["image"][..., :color_count])
        other_bands = sample.photo[..., color_count:]
        if np.array_equal(output["mask"], self._coordinates):
            return replace(sample, photo=_join_channels(colors, other_bands))
        rows, columns, coverage = self._crop_or_pad(output["mask"]).transpose(2, 0, 1)
        if other_bands.size:
            other_bands = _sample_bands(other_bands, rows, columns, coverage)
        image = _join_channels(colors, other_bands)
        is_outside = coverage < 0.999
        coordinates = np.rint([rows, columns]).astype(np.int64)
        indices = np.ravel_multi_index(tuple(coordinates), is_outside.shape, mode="clip")

        def remap(planes: NDArray) -> NDArray:
            flat_planes = planes.reshape(*planes.shape[:-2], indices.size)
            return np.where(is_outside, planes.dtype.type(0), flat_planes[..., indices])

        if self._thin:
            labels, sources = np.empty_like(sample.labels), np.where(is_outside, -1, indices)
            for index in np.ndindex(labels.shape[:-2]):
                labels[index] = remap_lines(sample.labels[index], sources)
        else:
            labels = remap(sample.labels)
        ignore = is_outside if sample.ignore is None else is_outside | remap(sample.ignore)
        teacher_map = None if sample.teacher_map is None else remap(sample.teacher_map)
        return Sample(image, labels, ignore, teacher_map)

    def _crop_or_pad(self, pixels: NDArray) -> NDArray:
        """Center-crop or zero-pad `pixels` to the crop size."""
        excess = np.subtract(pixels.shape[:2], self._crop)
        top, left = np.maximum(excess, 0) // 2
        padding = [(total // 2, total - total // 2) for total in np.maximum(-excess, 0)]
        cropped = pixels[top : top + self._crop, left : left + self._crop]
        return np.pad(cropped, padding + [(0, 0)] * (pixels.ndim - 2))

    def _build_transform(self, config: ComponentConfig) -> A.BasicTransform:
        """Build a transform and run it once, so that an error is raised before training starts."""
        transform_class, prefix = _find_transform(config.name), f"The transform {config.name!r}"
        parameters = inspect.signature(transform_class.__init__).parameters.keys()
        allowed_keys = parameters - {"self", *_MASK_OPTIONS}
        for key in config.options.keys() - allowed_keys:  # albumentations would only warn.
            hint = suggest_name(key, allowed_keys)
            if key in _MASK_OPTIONS:
                hint = "edgekit transforms the labels itself."
            raise EdgekitError(f"{prefix} does not take {key!r}. {hint}")
        shape = self._crop, self._crop, RGB_CHANNELS
        noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        try:
            transform = transform_class(**config.options)
            image = transform(image=noise, mask=self._coordinates, force_apply=True)["image"]
        except Exception as error:  # Transforms raise many exception types.
            cause = " ".join(str(error).split())[:400]
            raise EdgekitError(f"{prefix} fails on a crop of {self._crop} px: {cause}") from None
        if not isinstance(image, np.ndarray) or (image.dtype, image.shape[2:]) != ("u1", shape[2:]):
            raise EdgekitError(f"{prefix} must return 8-bit RGB. The model normalizes its input.")
        return transform


def _sample_bands(bands: NDArray, rows: NDArray, columns: NDArray, coverage: NDArray) -> NDArray:
    """Interpolate `bands` (H, W, C) at coordinates that are weighted by their `coverage`."""
    weights = np.maximum(coverage, 1e-6)
    sampled = cv2.remap(
        bands, columns / weights, rows / weights, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return sampled.reshape(*rows.shape, -1) * (coverage > 0)[..., None]


def _join_channels(colors: NDArray, other_bands: NDArray) -> NDArray:
    image = np.concatenate([colors, other_bands], axis=2) if other_bands.size else colors
    return image if image.dtype == np.uint8 else image.clip(0, 1)


def _find_transform(name: str) -> type[A.BasicTransform]:
    library_classes = {
        key: value
        for key, value in vars(A).items()
        if inspect.isclass(value) and issubclass(value, A.BasicTransform)
    }
    plugin_names = {entry_point.name for entry_point in TRANSFORMS.list_entries()}
    if name in _MASK_TRANSFORMS:
        raise EdgekitError(f"The transform {name!r} cannot be used: it reads or alters the labels.")
    if name not in (all_names := plugin_names | library_classes.keys()):
        by_lowercase = {candidate.lower(): candidate for candidate in all_names}
        matches = get_close_matches(name.lower().replace("_", ""), by_lowercase, n=1)
        hint = "Use a class name from albumentations."
        if matches:
            hint = f"Did you mean {by_lowercase[matches[0]]!r}?"
        raise EdgekitError(f"No transform is named {name!r}. {hint}")
    transform_class = TRANSFORMS.load(name) if name in plugin_names else library_classes[name]
    if not issubclass(transform_class, A.BasicTransform):
        raise EdgekitError(f"The transform {name!r} must subclass albumentations.BasicTransform.")
    return transform_class
