"""The edge detection benchmarks."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, override

from pydantic import Field

from edgekit.config.tasks import TaskName
from edgekit.datasets.bands import BandOptions
from edgekit.datasets.base import Source
from edgekit.datasets.benchmarks.base import (
    PublishedDataset,
    SeparateTestLabelsDataset,
    SingleSplitDataset,
)
from edgekit.datasets.discovery import list_subdirectories
from edgekit.datasets.file_dataset import SplitSources
from edgekit.datasets.pairing import IncompletePair, Pair, ReadOptions
from edgekit.datasets.splits.assignment import hold_out_groups
from edgekit.images.extra_files import parse_extra_bands
from edgekit.labels import Encoding, LabelReader


class BSDS500(PublishedDataset):
    """Berkeley's 500 images, with object boundaries by several annotators each."""

    download_location = (
        "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/resources.html"
    )
    subsets = (("train", "train"), ("val", "val"), ("test", "test"))
    image_directories = ("images/{}",)
    label_directories = ("groundTruth/{}",)


class BRIND(PublishedDataset):
    """BSDS500's images with reflectance, illumination, normal and depth edges."""

    download_location = "https://github.com/xavysp/BRIND"
    image_directories = ("{}_imgs/imgs_all", "{}_imgs")
    label_directories = ("{}_gt/gt_all", "{}_gt")


class BIPED(PublishedDataset):
    """250 street images of Barcelona with fine edges."""

    download_location = "https://xavysp.github.io/MBIPED/"
    subsets = (("train", "train/rgbr/real"), ("test", "test/rgbr"))
    image_directories = ("imgs/{}",)
    label_directories = ("edge_maps/{}",)
    duplicate_names = frozenset(f"RGB_{number:03}" for number in (93, 101, 102, 171, 172, 221, 222))


class UDED(SingleSplitDataset):
    """30 images from many data sets, to test how well fine edge detectors generalize."""

    download_location = "https://github.com/xavysp/UDED"
    image_directories = ("imgs",)
    label_directories = ("gt", "gt_mat")


class NYUDv2(SeparateTestLabelsDataset):
    """Indoor scenes, as RGB images, as HHA-encoded depth, or as both.

    Args:
        task: The task to read labels for.
        root: The data set's directory.
        modality: Which kind of image to read. "rgb+hha" gives six channels.
        test_labels: The directory of the test labels, if they are not under `root`.
        extra_bands: The pattern of files with further bands, such as `<split>/depth/<name>.png`.
    """

    download_location = "the NYUD archive linked from https://github.com/hellozhuo/pidinet"
    test_labels_location = "the .mat files of Gupta, Arbelaez and Malik's NYUDv2 benchmark"
    tolerance = 0.011
    label_directories = ("train/GT/GT",)

    def __init__(
        self,
        task: TaskName,
        root: Path,
        modality: Literal["rgb", "hha", "rgb+hha"] = "rgb",
        test_labels: Path | None = None,
        extra_bands: str | tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(task, root, test_labels)
        # The archive's rotated and flipped copies are not read: `data.augment` replaces them.
        self.image_directories = ("{}/Images/images", "{}/Images")
        if modality == "hha":
            self.image_directories = ("{}/HHA/HHA", "{}/HHA")
        hha_patterns = ("**/HHA/<name>.png",) if modality == "rgb+hha" else ()
        self.band_options = BandOptions(
            root, extra_patterns=(*hha_patterns, *parse_extra_bands(extra_bands))
        )


class Multicue(PublishedDataset):
    """100 frames with low-level edges and object boundaries, in a seeded random 80/20 split.

    Args:
        task: The task to read labels for.
        root: The data set's directory.
        kind: Which of the two kinds of label to read.
        draw: Which of the three random splits to use.
    """

    download_location = "https://serre-lab.clps.brown.edu/resource/multicue/"

    def __init__(
        self,
        task: TaskName,
        root: Path,
        kind: Literal["edges", "boundaries"] = "edges",
        draw: Annotated[int, Field(ge=1, le=3)] = 1,
    ) -> None:
        super().__init__(task, root)
        self.label_kind, self.split_number = kind, draw

    @override
    def find_splits(self) -> SplitSources:
        label_directory = self.require_path(f"ground-truth/images/{self.label_kind}")
        frames = self.find_pairs_in(label_directory.parents[2] / "images", label_directory)
        train, test = hold_out_groups(frames, f"test {self.split_number}", fraction=0.2)
        return {"train": train, "test": test}

    @override
    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        return label_names  # Only one frame in twenty is labeled.


class AugmentedDataset(PublishedDataset):
    """A benchmark that stores augmented copies of each image. Val uses only the originals.

    Attributes:
        original_prefix: The name prefix of the copies without augmentation.
    """

    original_prefix: str

    @override
    def hold_out_val(self, train: Sequence[Source]) -> tuple[Sequence[Source], Sequence[Source]]:
        remaining, val = super().hold_out_val(train)
        originals = [source for source in val if source.name.startswith(self.original_prefix)]
        return remaining, originals or val


class HEDBSDS(AugmentedDataset, SeparateTestLabelsDataset):
    """BSDS500's train and val images in HED's 96 augmented copies, with vote maps."""

    download_location = "https://github.com/s9xie/hed"
    test_labels_location = f"BSDS500's from {BSDS500.download_location}"
    image_directories = ("{}",)
    original_prefix = "aug_data/0.0_1_0/"

    @override
    def infer_read_options(self, pairs: Sequence[Pair]) -> ReadOptions:
        # Resampling blurred the vote levels, so inference would take them for anti-aliased lines.
        return ReadOptions(LabelReader(self.task, Encoding("votes", invert=False)))

    @override
    def get_image_directory(self, subset: str) -> Path:
        return self.require_path("train/aug_data").parents[1] / subset

    @override
    def find_pairs(self, subset: str = "") -> Sequence[Source]:
        if subset == "test":
            return super().find_pairs(subset)
        return [
            self._add_scale(pair, directory.name)
            for directory in list_subdirectories(self.get_image_directory(subset))
            if directory.name.startswith("aug_data")
            for pair in self.find_pairs_in(
                directory, directory.with_name(directory.name.replace("data", "gt"))
            )
        ]

    @staticmethod
    def _add_scale(pair: Pair | IncompletePair, directory_name: str) -> Source:
        pair = replace(pair, name=f"{directory_name}/{pair.name}")
        if isinstance(pair, Pair) and directory_name != "aug_data":
            return replace(pair, is_rescaled=True)
        return pair


class PASCAL(AugmentedDataset):
    """PASCAL Context's 10,103 images and their mirror images, as extra training data."""

    download_location = "the PASCAL archive linked from https://github.com/hellozhuo/pidinet"
    subsets = (("train", ""),)
    image_directories = ("PASCAL/aug_data", "aug_data")
    label_directories = ("PASCAL/aug_gt", "aug_gt")
    original_prefix = "0.0_0/"
