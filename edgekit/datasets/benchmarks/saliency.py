"""The saliency benchmarks. Their masks also yield labels for the skeleton task."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal, override

from edgekit._utils.paths import parse_user_path
from edgekit.config.tasks import TaskName
from edgekit.datasets.base import Source
from edgekit.datasets.benchmarks.base import PublishedDataset, SingleSplitDataset
from edgekit.datasets.benchmarks.edges import BSDS500
from edgekit.datasets.discovery import find_nested_path
from edgekit.datasets.lists import read_rows
from edgekit.datasets.pairing import pair_files
from edgekit.errors import EdgekitError
from edgekit.images import find_files
from edgekit.io.matlab import read_mat
from edgekit.labels import LabelFile, find_labels

MASK_TASKS: tuple[TaskName, ...] = ("saliency", "skeleton")
_JPEG_SUFFIXES = frozenset({".jpg", ".jpeg"})
_PNG_SUFFIXES = frozenset({".png"})


class ECSSD(SingleSplitDataset):
    """1,000 images of complex scenes with saliency masks."""

    download_location = "https://www.cse.cuhk.edu.hk/leojia/projects/hsaliency/dataset.html"
    tasks = MASK_TASKS
    image_directories = ("images",)
    label_directories = ("ground_truth_mask",)
    sod_names = frozenset(f"{number:04d}" for number in (*range(1, 36), *range(89, 128)))
    """74 BSDS images that SOD contains too. Training excludes them, so SOD remains a test set."""

    @override
    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        names = set(super().select_names(subset, image_names, label_names))
        return names - self.sod_names if self.use_for == "train" else names


class DUTOMRON(SingleSplitDataset):
    """5,168 images with saliency masks."""

    download_location = "http://saliencydetection.net/dut-omron/"
    tasks = MASK_TASKS
    image_directories = ("DUT-OMRON-image",)
    label_directories = ("pixelwiseGT-new-PNG",)


class SOD(SingleSplitDataset):
    """Saliency masks for the 300 train and val images of BSDS500.

    Args:
        task: The task to read labels for.
        root: The directory that contains the masks.
        photos: BSDS500's directory, if the images are not under `root`.
        use_for: "train" uses all images for training and validation instead of testing.
    """

    download_location = "http://elderlab.yorku.ca/SOD/"
    tasks = MASK_TASKS
    label_directories = ("masks", "mask", "gt", "GT", "ground_truth_mask")

    def __init__(
        self,
        task: TaskName,
        root: Path,
        photos: Path | None = None,
        use_for: Literal["test", "train"] = "test",
    ) -> None:
        super().__init__(task, root, use_for)
        self.image_root = photos

    @override
    def find_pairs(self, subset: str = "") -> Sequence[Source]:
        label_directory = self.get_label_directory(subset)
        image_directory = self.image_root or find_nested_path(self.root, ("images", "imgs", "Imgs"))
        image_paths = find_files(image_directory, _JPEG_SUFFIXES) if image_directory else []
        if not (image_directory and image_paths):
            raise EdgekitError(
                f"Cannot find SOD's images in {image_directory or self.root}. They are BSDS500's: "
                f"get that from {BSDS500.download_location}, and set `data.photos` to its path."
            )
        image_files = {path.stem: path for path in image_paths}
        masks = find_labels(label_directory, image_files)
        return pair_files(image_files, masks, (image_directory, label_directory), masks)


class DUTS(PublishedDataset):
    """10,553 training and 5,019 test images with saliency masks."""

    download_location = "http://saliencydetection.net/duts/"
    tasks = MASK_TASKS
    subsets = (("train", "TR"), ("test", "TE"))
    image_directories = ("DUTS-{}-Image",)
    label_directories = ("DUTS-{}-Mask",)
    label_suffixes = _PNG_SUFFIXES

    @override
    def find_labels(
        self, directory: Path, image_names: Collection[str], subset: str
    ) -> dict[str, tuple[LabelFile, ...]]:
        # In archives from before 2018, three training masks are wrong, and a JPEG corrects each.
        corrected = find_labels(directory, image_names, _JPEG_SUFFIXES) if subset == "TR" else {}
        return super().find_labels(directory, image_names, subset) | corrected

    @override
    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        return image_names  # Older archives have surplus files in the mask directories.


class MSRAB(PublishedDataset):
    """5,000 images with saliency masks, in the split of Jiang et al."""

    download_location = (
        "https://mmcheng.net/msra10k/ (its split lists from "
        "https://people.cs.umass.edu/~hzjiang/drfi/index.html)"
    )
    tasks = MASK_TASKS
    subsets = (("train", "train"), ("val", "valid"), ("test", "test"))
    # Images and masks may share a directory, where only the suffix distinguishes them.
    image_suffixes, label_suffixes = _JPEG_SUFFIXES, _PNG_SUFFIXES

    @override
    def has_subset(self, subset: str) -> bool:
        return bool(find_nested_path(self.root, [f"{subset}_cvpr2013.txt"]))

    @override
    def get_image_directory(self, subset: str) -> Path:
        return (
            find_nested_path(self.root, ("image", "Imgs"))
            or find_nested_path(self.root, ["MSRA-B"])
            or self.root
        )

    @override
    def get_label_directory(self, subset: str) -> Path:
        return find_nested_path(self.root, ["annotation"]) or self.get_image_directory(subset)

    @override
    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        return [row.paths[0].stem for row in read_rows(self.require_path(f"{subset}_cvpr2013.txt"))]


class HKUIS(PublishedDataset):
    """4,447 images with saliency masks, of which 1,447 are for testing."""

    download_location = "https://i.cs.hku.hk/~gbli/deep_saliency.html"
    tasks = MASK_TASKS
    subsets = (("train", "train"), ("val", "val"), ("test", "test"))
    image_directories = ("imgs",)
    label_directories = ("gt",)

    @override
    def has_subset(self, subset: str) -> bool:
        return bool(find_nested_path(self.root, [f"{subset}ImgSet.mat"]))

    @override
    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        path = self.require_path(f"{subset}ImgSet.mat")
        cells = read_mat(path).get(path.stem)
        if cells is None:
            raise EdgekitError(f"{path} has no variable `{path.stem}`. Download the file again.")
        return [parse_user_path(str(cell.item()).strip()).stem for cell in cells.flat]
