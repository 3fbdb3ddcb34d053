"""The base class of the semantic edge benchmarks, whose labels are class and instance masks."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, override

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit import images
from edgekit.config.tasks import TaskName
from edgekit.config.tolerance import Tolerance, compute_radius
from edgekit.datasets.base import Sample, Source
from edgekit.datasets.benchmarks.base import PublishedDataset
from edgekit.datasets.pairing import IncompletePair, Pair, ReadOptions, pair_files
from edgekit.errors import EdgekitError
from edgekit.labels import Encoding, GroundTruth, LabelReader, extract_class_edges
from edgekit.labels.layer import Mask

type MaskFiles = tuple[Path, Path]
"""The files with an image's classes and with its instances."""


class ClassMasks(NamedTuple):
    """The annotation of one image. All arrays are (H, W).

    Attributes:
        class_ids: The label value of each pixel.
        instance_ids: The object of each pixel, or 0.
        ignore: The pixels whose borders are not edges.
    """

    class_ids: NDArray[np.integer]
    instance_ids: NDArray[np.integer]
    ignore: Mask


class SemanticBenchmark(PublishedDataset):
    """A benchmark with an edge map for each class. Its public val subset serves as the test split.

    Attributes:
        names_by_value: The class of each label value, in the order of the model's outputs.
        image_postfix: What an image's file stem has after the sample's name.
        keeps_ignore_mask: Whether `ClassMasks.ignore` also excludes pixels from losses and scores.
        halved_size: Images and labels of this (height, width) are read at half size.
    """

    subsets = (("train", "train"), ("test", "val"))
    names_by_value: ClassVar[Mapping[int, str]]
    image_postfix: ClassVar[str] = ""
    keeps_ignore_mask: ClassVar[bool] = False
    halved_size: ClassVar[tuple[int, int] | None] = None

    def __init__(self, task: TaskName, root: Path) -> None:
        super().__init__(task, root)
        class_names = tuple(self.names_by_value.items())
        self.encoding = Encoding("instances", regions="outline", class_names=class_names)
        self.class_names = tuple(self.names_by_value.values())

    @abstractmethod
    def find_mask_files(self) -> dict[str, dict[str, MaskFiles]]:
        """Return the label files under `root` by subset and name, with the subset val first."""

    @classmethod
    @abstractmethod
    def read_masks(cls, files: MaskFiles) -> ClassMasks:
        """Read one image's annotation at its stored size, or raise an `EdgekitError`."""

    @classmethod
    def read_ground_truth(
        cls, files: MaskFiles, protocol: str, tolerance: Tolerance
    ) -> GroundTruth:
        """Read the labels that `protocol` is scored against.

        Returns:
            Labels (K, 1, H, W). Under "pre-seal" the ignore mask is (K, H, W), and holds each
            class's pixels that are farther than `tolerance` from its edges.

        Raises:
            EdgekitError: A file cannot be read.
        """
        masks = cls.read_masks(files)
        if protocol != "pre-seal":
            return cls.derive_edges(masks, thin=protocol != "raw")
        import cv2

        masks = cls._halve_masks(masks)
        edges = cls.read_pre_seal_edges(files, masks)
        radius = compute_radius(tolerance, math.hypot(*masks.ignore.shape))
        interiors = np.zeros_like(edges)
        for interior, lines, value in zip(interiors, edges, cls.names_by_value, strict=True):
            if lines.any():
                background = (~lines).view(np.uint8)
                distances = cv2.distanceTransform(background, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
                interior[:] = (masks.class_ids == value) & (distances > radius)
        return GroundTruth(edges[:, None], interiors)

    @classmethod
    def derive_edges(cls, masks: ClassMasks, thin: bool = True) -> GroundTruth:
        """Return the instance-sensitive labels (K, 1, H, W), as `extract_class_edges` defines."""
        class_ids, instance_ids, ignore = cls._halve_masks(masks) if thin else masks
        values = list(cls.names_by_value)
        edges = extract_class_edges(class_ids, values, instance_ids, ignore, thin=thin)[:, None]
        if ignore.shape == cls.halved_size:  # The raw protocol halves the edges, not the masks.
            edges, ignore = np.ascontiguousarray(edges[..., ::2, ::2]), ignore[::2, ::2]
        return GroundTruth(edges & ~ignore, ignore) if cls.keeps_ignore_mask else GroundTruth(edges)

    @classmethod
    def read_pre_seal_edges(cls, files: MaskFiles, masks: ClassMasks) -> NDArray[np.bool_]:
        """Return the bool (K, H, W) edges without the borders between instances."""
        return extract_class_edges(masks.class_ids, list(cls.names_by_value), ignore=masks.ignore)

    @override
    def infer_read_options(self, pairs: Sequence[Pair]) -> ReadOptions:
        return ReadOptions(LabelReader(self.task, self.encoding))

    @override
    def has_subset(self, subset: str) -> bool:
        return super().has_subset(subset) and bool(self.find_mask_files().get(subset))

    @override
    def find_pairs(self, subset: str = "") -> Sequence[Source]:
        directories = self.get_image_directory(subset), self.get_label_directory(subset)
        image_files = {
            self.get_sample_name(path): path for path in images.find_images(directories[0])
        }
        mask_files = self.find_mask_files().get(subset, {})
        names = self.select_names(subset, image_files, mask_files)
        return [
            pair
            if isinstance(pair, IncompletePair)
            else SemanticPair(pair.name, pair.image, pair.labels, benchmark=type(self))
            for pair in pair_files(image_files, mask_files, directories, names)
        ]

    @classmethod
    def get_sample_name(cls, path: Path) -> str:
        """Return the name of the sample that an image or a prediction belongs to."""
        return path.stem.removesuffix(cls.image_postfix)

    @classmethod
    def _halve_masks(cls, masks: ClassMasks) -> ClassMasks:
        if masks.ignore.shape != cls.halved_size:
            return masks
        return ClassMasks._make(np.ascontiguousarray(array[1::2, 1::2]) for array in masks)


@dataclass(frozen=True)
class SemanticPair(Pair):
    """A source whose `labels` are the `MaskFiles` of `benchmark`."""

    benchmark: type[SemanticBenchmark] = field(kw_only=True)

    @override
    def read(self) -> Sample:
        image = Pair.read(replace(self, labels=())).photo
        labels, ignore = self.benchmark.derive_edges(self._read_masks(image.shape[:2]))
        if image.shape[:2] == self.benchmark.halved_size:
            size = labels.shape[-1], labels.shape[-2]
            image = np.array(Image.fromarray(image).resize(size, Image.Resampling.LANCZOS))
        return Sample(image, labels, ignore)

    @override
    def problem(self) -> str | None:
        if problem := Pair.problem(replace(self, labels=())):
            return problem
        try:
            self._read_masks(images.read_image_size(self.image))
        except EdgekitError as error:
            return str(error)
        return None

    def _read_masks(self, image_size: tuple[int, int]) -> ClassMasks:
        assert self.options
        masks = self.benchmark.read_masks(self.labels)  # type: ignore[arg-type]
        self.options.check_size(self.labels[0], masks.class_ids.shape, image_size)
        return masks
