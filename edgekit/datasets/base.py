"""The interface between a data set and the rest of edgekit."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from edgekit.config.splits import SPLITS as SPLITS
from edgekit.config.splits import Split as Split
from edgekit.config.tasks import TaskName
from edgekit.images import SensorRange

if TYPE_CHECKING:
    from edgekit.config.bands import BandConfig
    from edgekit.labels import Encoding


@dataclass(frozen=True)
class Sample:
    """One image and its labels. All arrays have the same height and width.

    Attributes:
        photo: The image (H, W, C), uint8 or float32 in [0, 1], with any number of channels C.
        labels: bool (A, H, W) for A annotators, or (K, A, H, W) for K > 1 classes. An unlabeled
            image has A = 0.
        ignore: bool (H, W), True at the pixels that are excluded from every loss and score.
        teacher_map: float32 probabilities of a frozen detector or a teacher, (H, W) or (K, H, W).
            Training sets this field; a data set does not.
        is_rescaled: Whether the sample is a stored copy at another scale, whose lines may be
            wider than one pixel.
    """

    photo: NDArray
    labels: NDArray[np.bool_]
    ignore: NDArray[np.bool_] | None = None
    teacher_map: NDArray[np.float32] | None = None
    is_rescaled: bool = False


class Source(Protocol):
    """A picklable reference to a sample that has not been read yet.

    `read` is called for every crop, so it may augment. A source that always returns the same
    sample can set `is_repeatable = True`, and is then read once and cached.
    """

    @property
    def name(self) -> str:
        """An identifier that is unique within the source's split."""

    def read(self) -> Sample:
        """Load the sample."""

    def problem(self) -> str | None:
        """Return the error that `read` would raise, such as a size mismatch, or None."""


class Dataset(ABC):
    """Base class of data sets.

    A subclass's constructor takes `task`, followed by its recipe options as typed keyword
    arguments.

    Attributes:
        tasks: The tasks that the data set has labels for.
        tolerance: The benchmark's matching radius as a fraction of the image diagonal, if it
            differs from the task's default.
        whole_scenes: Whether a larger image of this kind shows the same field of view at a higher
            resolution, which holds for photographs but not for scans or tiles. Models trained on
            such data downscale much larger inputs to the training size.
        is_generated: Whether the images are distinct by construction, which skips the leak check.
        detect_overlaps: Whether the leak check also finds images that share only part of their
            content. If False, it finds copies of whole images only.
        class_names: The name of each class in the labels. It is empty for one unnamed class.
    """

    tasks: ClassVar[Collection[TaskName]] = ("edge",)
    tolerance: ClassVar[float | None] = None
    whole_scenes: ClassVar[bool] = False
    is_generated: ClassVar[bool] = False
    detect_overlaps: bool = True
    class_names: tuple[str, ...] = ()

    def __init__(self, task: TaskName) -> None:
        self.task = task

    @abstractmethod
    def sources(self, split: Split) -> Sequence[Source]:
        """Return the sources of `split` in a fixed order, or none if there is no such split."""

    def describe_empty_split(self, split: Split) -> str:
        """Return the error message for a command that requires `split` when it is empty."""
        return f"The data set has no {split} images."

    def get_label_encoding(self) -> "Encoding | None":
        """Return how the values of the label files are decoded, or None without label files."""
        return None

    def get_sensor_range(self) -> SensorRange | None:
        """Return the (minimum, maximum) that is scaled to 8 bits, or None for 8-bit images."""
        return None

    def get_band_config(self) -> "BandConfig | None":
        """Return the source and the range of each channel, or None for RGB images."""
        return None
