"""The batch that detectors, losses and the head train on."""

from abc import ABC, abstractmethod
from collections.abc import ItemsView, Iterator, KeysView
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgekit.errors import EdgekitError


def to_bool_mask(mask: Tensor, name: str) -> Tensor:
    """Convert a tensor of zeros and ones to bool.

    Args:
        mask: A tensor of any shape and dtype.
        name: The parameter that the error message names.

    Raises:
        EdgekitError: If `mask` holds any other value.
    """
    if mask.dtype == torch.bool:
        return mask
    bool_mask = mask.bool()
    if not torch.equal(bool_mask.to(mask.dtype), mask):
        raise EdgekitError(
            f"{name} must hold only 0 and 1. Threshold soft or 8-bit maps first, and give each "
            "annotator a channel instead of averaging them."
        )
    return bool_mask


def pack_mask(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Pack a mask to one bit per pixel, in the layout that the matching kernel reads.

    Args:
        mask: bool (..., W).

    Returns:
        uint8 (..., 8 * ceil(W / 64)), least significant bit first. Rows are zero-padded to whole
        64-bit words.

    >>> pack_mask(np.array([True, False, True])).tolist()
    [5, 0, 0, 0, 0, 0, 0, 0]
    """
    packed = np.packbits(mask, axis=-1, bitorder="little")
    if padding := -packed.shape[-1] % 8:
        return np.pad(packed, [(0, 0)] * (packed.ndim - 1) + [(0, padding)])
    return np.ascontiguousarray(packed)


class PackedLabels(NamedTuple):
    """A batch's labels in host memory, packed by `pack_mask` to rows of P bytes.

    Attributes:
        labels: uint8 (B, K, A, H, P).
        valid: uint8 (B, H, P).
        annotators: The number of each image's annotators.
        width: W, the number of pixels in a row.
    """

    labels: NDArray[np.uint8]
    valid: NDArray[np.uint8]
    annotators: list[int]
    width: int

    def unpack_image(self, index: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the bool labels (K, A, H, W) and validity mask (H, W) of image `index`."""
        labels, valid = (
            np.unpackbits(packed, axis=-1, count=self.width, bitorder="little").view(bool)
            for packed in (self.labels[index, :, : self.annotators[index]], self.valid[index])
        )
        return labels, valid


class TensorFields(ABC):
    """The read methods of a dict of tensors. Not being a `Mapping`, it is moved as one object."""

    @abstractmethod
    def to_dict(self) -> dict[str, Tensor]:
        """Return the fields of the `Batch` that are not None."""

    def __getitem__(self, key: str) -> Tensor:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def keys(self) -> KeysView[str]:
        return self.to_dict().keys()

    def items(self) -> ItemsView[str, Tensor]:
        return self.to_dict().items()

    def get(self, key: str, default: Any = None) -> Any:
        return self.to_dict().get(key, default)


class _HostCopy(NamedTuple):
    """Packed labels, with the tensors that they equal and the versions of those at that time."""

    labels: PackedLabels
    tensors: tuple[Tensor, ...]
    versions: list[int]


@dataclass
class Batch(TensorFields):
    """Images of one size with their labels.

    B is the batch size, C the number of channels, K the number of classes and A the largest
    number of annotators. A field can also be accessed by key, as in `batch["images"]`.

    Attributes:
        images: (B, C, H, W). `Detector.training_step` receives normalized, padded floats.
        labels: bool (B, A, H, W) for one class, or (B, K, A, H, W) for several. Edges and
            skeletons are one pixel wide.
        annotators: int64 (B,), the number of each image's annotators. Further maps are empty.
        valid: bool (B, 1, H, W). False on ignored pixels, outside images and on unlabeled ones.
        teacher_maps: float32 (B, K, H, W), the output of a teacher or a frozen detector.
        is_rescaled: bool (B,). True for a stored copy at another scale, whose lines may be wider
            than one pixel.
    """

    images: Tensor
    labels: Tensor
    annotators: Tensor
    valid: Tensor
    teacher_maps: Tensor | None = None
    is_rescaled: Tensor | None = None

    def __post_init__(self) -> None:
        self._host_copy: _HostCopy | None = None

    def to_dict(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def __setitem__(self, key: str, value: Tensor) -> None:
        if key not in {field.name for field in fields(self)}:
            raise KeyError(f"A Batch has no field {key!r}. Convert it with `to_dict` first.")
        setattr(self, key, value)

    @property
    def class_labels(self) -> Tensor:
        """`labels` as bool (B, K, A, H, W), also for one class."""
        return self.labels if self.labels.ndim == 5 else self.labels[:, None]

    @property
    def num_classes(self) -> int:
        """K, the number of label classes."""
        return self.class_labels.shape[1]

    @property
    def votes(self) -> Tensor:
        """float32 (B, K, H, W): the fraction of annotators who label each pixel."""
        return self.class_labels.sum(2) / self.annotators.clamp_min(1).view(-1, 1, 1, 1)

    def classes(self, agreement: float) -> tuple[Tensor, Tensor]:
        """Split the valid pixels into positives and negatives.

        Args:
            agreement: The fraction of annotators, in (0, 1], who must label a positive pixel.

        Returns:
            Two bool (B, K, H, W) masks: the positives, and the pixels that no annotator labels.
        """
        votes = self.votes
        return (votes >= agreement) & self.valid, (votes == 0) & self.valid

    def select_class(self, index: int) -> Self:
        """Return the single-class batch of class `index`, whose tensors are views of these."""
        teacher_maps = None if self.teacher_maps is None else self.teacher_maps[:, index, None]
        return replace(self, labels=self.class_labels[:, index], teacher_maps=teacher_maps)

    def fold_classes(self) -> Self:
        """Return a single-class batch of B * K items, as the head takes them.

        Item `b * K + k` is class k of image b, so logits (B, K, H, W) correspond to it after
        `logits.flatten(0, 1)[:, None]`. A single-class batch is returned unchanged.
        """
        if self.labels.ndim == 4:
            return self

        def repeat_per_class(tensor: Tensor) -> Tensor:
            return tensor[:, None].expand(-1, self.num_classes, *tensor.shape[1:]).flatten(0, 1)

        teacher_maps, is_rescaled = self.teacher_maps, self.is_rescaled
        return replace(
            self,
            images=repeat_per_class(self.images),
            labels=self.labels.flatten(0, 1),
            annotators=repeat_per_class(self.annotators),
            valid=repeat_per_class(self.valid),
            teacher_maps=None if teacher_maps is None else teacher_maps.flatten(0, 1)[:, None],
            is_rescaled=None if is_rescaled is None else repeat_per_class(is_rescaled),
        )

    def set_host_labels(self, labels: PackedLabels) -> None:
        """Record a host copy of `labels`, `valid` and `annotators`, for `pack_labels`."""
        tensors = self.labels, self.valid, self.annotators
        self._host_copy = _HostCopy(labels, tensors, [tensor._version for tensor in tensors])

    def get_host_labels(self) -> PackedLabels | None:
        """Return the host copy, unless a hook has since replaced or modified one of its tensors."""
        if not (copy := self._host_copy):
            return None
        tensors = self.labels, self.valid, self.annotators
        entries = zip(tensors, copy.tensors, copy.versions, strict=True)
        is_current = all(new is old and new._version == version for new, old, version in entries)
        return copy.labels if is_current else None

    def pack_labels(self) -> PackedLabels:
        """Return the host copy, or else copy the labels from the device, which synchronizes it."""
        return self.get_host_labels() or PackedLabels(
            pack_mask(self.class_labels.numpy(force=True)),
            pack_mask(self.valid[:, 0].numpy(force=True)),
            self.annotators.tolist(),
            self.valid.shape[-1],
        )
