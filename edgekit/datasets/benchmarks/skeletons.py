"""The skeleton detection benchmarks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import override

from edgekit.datasets.benchmarks.base import PublishedDataset
from edgekit.datasets.benchmarks.saliency import MASK_TASKS
from edgekit.datasets.file_dataset import SplitSources
from edgekit.datasets.pairing import Pair, ReadOptions


class SKLarge(PublishedDataset):
    """1,491 objects cropped from MS COCO, with their skeletons."""

    download_location = "https://kaizhao.net/sk-large"
    tasks = ("skeleton",)
    image_directories = ("images/{}", "{}/im")
    label_directories = ("groundTruth/{}", "{}/gt")


class WHSymmax(SKLarge):
    """328 cropped Weizmann horses, with their skeletons."""

    download_location = (
        "its authors, Shen et al. (SkeView's re-annotated labels are not the benchmark's)"
    )


class SymPASCAL(SKLarge):
    """1,435 whole scenes from PASCAL VOC, with the skeletons of all their objects."""

    download_location = "https://github.com/KevinKecc/SRN"


class Horses(PublishedDataset):
    """The 328 Weizmann horses with their masks. The last 100 are for testing."""

    download_location = "the Weizmann Horse Database of Borenstein and Ullman (weizmann_horse_db)"
    tasks = MASK_TASKS
    image_directories = ("rgb", "images")
    label_directories = ("figure_ground", "masks")
    duplicate_names = frozenset(
        f"horse{number:03}" for number in (4, 146, 6, 18, 71, 219, 118, 171, 175, 205, 180, 203)
    )

    @override
    def infer_read_options(self, pairs: Sequence[Pair]) -> ReadOptions:
        return replace(super().infer_read_options(pairs), resize_labels=True)

    @override
    def find_splits(self) -> SplitSources:
        sources, first_test_name = self.find_pairs(), "horse229"
        return {
            "train": [source for source in sources if source.name < first_test_name],
            "test": [source for source in sources if source.name >= first_test_name],
        }
