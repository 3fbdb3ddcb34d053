"""The Semantic Boundaries Dataset (Hariharan et al., 2011)."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from edgekit.datasets.benchmarks.semantic import ClassMasks, MaskFiles, SemanticBenchmark
from edgekit.errors import EdgekitError
from edgekit.images import is_hidden
from edgekit.io.files import read_text
from edgekit.io.matlab import convert_to_dense_maps, read_mat_arrays
from edgekit.labels.reading import check_equal_sizes

_BORDER_WIDTH = 5
_MAX_LIST_BYTES = 10_000_000
_CLASS_NAMES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("dining table", "dog", "horse", "motorbike", "person", "potted plant", "sheep", "sofa"),
    *("train", "tv/monitor"),
)


class SBD(SemanticBenchmark):
    """11,355 images of PASCAL VOC 2011, with the boundaries of objects of 20 classes."""

    download_location = "https://www.bharathh.info/pubs/codes/SBD/download.html"
    tolerance = 0.02
    names_by_value = dict(enumerate(_CLASS_NAMES, 1))  # noqa: RUF012
    keeps_ignore_mask = True
    image_directories = ("img",)
    label_directories = ("cls",)

    @override
    def find_mask_files(self) -> dict[str, dict[str, MaskFiles]]:
        is_class_directory = self.root.resolve().name == "cls"
        directory = self.root.resolve() if is_class_directory else self.require_path("cls")
        lists = {subset: directory.with_name(f"{subset}.txt") for subset in ("val", "train")}
        names_by_subset = {
            subset: read_text(path, _MAX_LIST_BYTES).split()
            for subset, path in lists.items()
            if path.exists()
        } or {"val": [path.stem for path in directory.glob("*.mat") if not is_hidden(path.name)]}
        return {
            subset: {
                name: (directory / f"{name}.mat", directory.with_name("inst") / f"{name}.mat")
                for name in names
            }
            for subset, names in names_by_subset.items()
        }

    @override
    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        self.require_path(f"{subset}.txt")  # One directory holds the images of both subsets.
        return label_names

    @classmethod
    @override
    def read_masks(cls, files: MaskFiles) -> ClassMasks:
        class_ids = _read_maps(files[0], "GTcls.Segmentation", 1)[0]
        instance_ids = _read_maps(files[1], "GTinst.Segmentation", 1)[0]
        check_equal_sizes(list(zip(files, (class_ids, instance_ids), strict=True)))
        border = np.ones(class_ids.shape, bool)
        border[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH] = False
        return ClassMasks(class_ids, instance_ids, border)

    @classmethod
    @override
    def read_pre_seal_edges(cls, files: MaskFiles, masks: ClassMasks) -> NDArray[np.bool_]:
        # The original benchmark uses the stored boundaries, including those at the image border.
        maps = _read_maps(files[0], "GTcls.Boundaries", len(_CLASS_NAMES))
        check_equal_sizes([(files[0], array) for array in (masks.class_ids, *maps)])
        return np.array(maps, bool)


def _read_maps(path: Path, name: str, expected_count: int) -> list[NDArray]:
    arrays = read_mat_arrays(path).get(name, [])
    if len(arrays) != expected_count:
        raise EdgekitError(
            f"{path} has {len(arrays)} maps in `{name}`, but SBD's files have {expected_count}. "
            "Copy it again from the data set."
        )
    return convert_to_dense_maps(arrays, path, name)
