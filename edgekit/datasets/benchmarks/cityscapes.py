"""Cityscapes (Cordts et al., 2016), as a benchmark of semantic edges."""

import logging
from functools import cached_property
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from edgekit.datasets.benchmarks.semantic import ClassMasks, MaskFiles, SemanticBenchmark
from edgekit.datasets.file_dataset import sample_evenly
from edgekit.errors import EdgekitError
from edgekit.images import find_images, read_image_size, read_raster
from edgekit.labels.reading import check_equal_sizes

log = logging.getLogger(__name__)

_CLASS_POSTFIX = "_gtFine_labelIds.png"
_INSTANCE_POSTFIX = "_gtFine_instanceIds.png"
_POLYGON_POSTFIX = "_gtFine_polygons.json"
_INSTANCE_DIVISOR = 1000
_FIRST_INSTANCE_CLASS = 24
_INSPECTED_MASK_COUNT = 8
_IGNORED_IDS = {"rectification border": 2, "out of roi": 3}
_CLASS_IDS = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}


class InterpolatedMaskError(EdgekitError):
    """An image's class and instance masks disagree, as they do after resizing by interpolation."""


class Cityscapes(SemanticBenchmark):
    """3,475 street scenes with the boundaries of 19 classes, read at 1024 x 512 pixels."""

    download_location = "https://www.cityscapes-dataset.com (leftImg8bit and gtFine)"
    tolerance = 0.0035
    names_by_value = {value: name for name, value in _CLASS_IDS.items()}  # noqa: RUF012
    image_postfix = "_leftImg8bit"
    halved_size = (1024, 2048)
    image_directories = ("leftImg8bit/{}",)
    label_directories = ("gtFine/{}",)

    @override
    def find_mask_files(self) -> dict[str, dict[str, MaskFiles]]:
        return self._mask_files

    @cached_property
    def _mask_files(self) -> dict[str, dict[str, MaskFiles]]:
        paths = [path for path in find_images(self.root) if path.name.endswith(_CLASS_POSTFIX)]
        # The masks of the test subset are blank.
        paths = [path for path in paths if _get_subset(path) != "test"]
        if not paths:
            raise EdgekitError(self.describe_missing_path(f"files named *{_CLASS_POSTFIX}"))
        postfix = self._choose_instance_postfix(paths)
        files: dict[str, dict[str, MaskFiles]] = {"val": {}}
        for path in paths:
            name = path.name.removesuffix(_CLASS_POSTFIX)
            files.setdefault(_get_subset(path), {})[name] = _get_mask_files(path, postfix)
        return files

    def _choose_instance_postfix(self, class_paths: list[Path]) -> str:
        """Use the polygons of a copy whose masks were interpolated, which invents classes."""
        for path in sample_evenly(class_paths, _INSPECTED_MASK_COUNT):
            try:
                self.read_masks(_get_mask_files(path, _INSTANCE_POSTFIX))
            except InterpolatedMaskError:
                if not _get_mask_files(path, _POLYGON_POSTFIX)[1].exists():
                    raise
                log.info("The masks were resized by interpolation, so the polygons are drawn.")
                return _POLYGON_POSTFIX
            except EdgekitError:  # It is reported with the other files' problems.
                continue
        return _INSTANCE_POSTFIX

    @classmethod
    @override
    def read_masks(cls, files: MaskFiles) -> ClassMasks:
        class_ids: NDArray
        instance_ids: NDArray
        if files[1].name.endswith(_POLYGON_POSTFIX):
            from edgekit.io.cityscapes import rasterize_polygons  # pydantic is slow to import.

            class_ids, instance_ids = rasterize_polygons(
                files[1],
                _CLASS_IDS | _IGNORED_IDS,
                _FIRST_INSTANCE_CLASS,
                read_image_size(files[0]),
            )
        else:
            class_ids, instance_ids = map(_read_ids, files)
            check_equal_sizes(list(zip(files, (class_ids, instance_ids), strict=True)))
            is_consistent = instance_ids == class_ids
            is_consistent |= instance_ids // _INSTANCE_DIVISOR == class_ids
            if not is_consistent.all():
                raise InterpolatedMaskError(
                    f"{files[0]} and {files[1]} give different classes to "
                    f"{np.count_nonzero(~is_consistent):,} pixels, as after resizing by "
                    "interpolation. Use the original masks, or resize them to the nearest pixel."
                )
        return ClassMasks(class_ids, instance_ids, np.isin(class_ids, list(_IGNORED_IDS.values())))


def _get_subset(path: Path) -> str:
    """Return the subset in a path that ends in SUBSET/CITY/FILE or SUBSET/FILE, or else "val"."""
    names = reversed(path.absolute().parts[-3:-1])
    return next((name for name in names if name in ("train", "val", "test")), "val")


def _get_mask_files(class_path: Path, postfix: str) -> MaskFiles:
    return class_path, class_path.with_name(class_path.name.removesuffix(_CLASS_POSTFIX) + postfix)


def _read_ids(path: Path) -> NDArray[np.integer]:
    pixels = read_raster(path).pixels
    if pixels.ndim != 2 or pixels.dtype.kind not in "ui":
        raise EdgekitError(
            f"{path} holds {pixels.dtype} of shape {pixels.shape}, but a mask has one integer for "
            "each pixel. Copy it again from the data set."
        )
    return pixels
