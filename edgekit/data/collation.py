"""Collating samples into a batch, in a compact form for the transfer to the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from edgekit.batch import Batch, PackedLabels, TensorFields, pack_mask
from edgekit.datasets import Sample


@dataclass
class PackedBatch(TensorFields):
    """A `Batch` with its masks packed to one bit per pixel, as a loader worker sends it.

    Lightning calls `to`, so modules and callbacks receive a `Batch`. P is the number of bytes in
    a row from `pack_mask`.

    Attributes:
        images: (B, H, W, C), as uint8 or as float32 in [0, 1].
        labels: uint8 (B, K, A, H, P).
        annotators, teacher_maps, is_rescaled: As in `Batch`.
        valid: uint8 (B, H, P).
    """

    images: Tensor
    labels: Tensor
    annotators: Tensor
    valid: Tensor
    teacher_maps: Tensor | None
    is_rescaled: Tensor | None

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Self:
        """Collate samples of one size. All pixels of an unlabeled sample are invalid."""
        class_labels = [x.labels if x.labels.ndim == 4 else x.labels[None] for x in samples]
        annotators = [labels.shape[1] for labels in class_labels]
        all_valid = pack_mask(np.ones(samples[0].photo.shape[:2], bool))
        num_classes = max(map(len, class_labels))
        if not any(annotators) and np.ndim(samples[0].teacher_map) == 3:  # type: ignore[arg-type]
            num_classes = np.shape(samples[0].teacher_map)[0]  # type: ignore[arg-type]
        shape = len(samples), num_classes, max(*annotators, 1), *all_valid.shape
        labels, valid = np.zeros(shape, np.uint8), np.zeros((shape[0], *shape[3:]), np.uint8)
        for index, (sample, count) in enumerate(zip(samples, annotators, strict=True)):
            if count:
                labels[index, :, :count] = pack_mask(class_labels[index])
                valid[index] = all_valid
                if sample.ignore is not None:
                    valid[index] &= ~pack_mask(sample.ignore)
        teacher_maps = [
            sample.teacher_map.reshape(-1, *sample.photo.shape[:2])
            for sample in samples
            if sample.teacher_map is not None
        ]
        is_rescaled = [sample.is_rescaled for sample in samples]
        with torch.inference_mode(False):  # On the CPU, `to` does not copy this tensor.
            annotator_counts = torch.tensor(annotators)
        return cls(
            _stack_arrays([sample.photo for sample in samples]),
            torch.from_numpy(labels),
            annotator_counts,
            torch.from_numpy(valid),
            _stack_arrays(teacher_maps) if teacher_maps else None,
            torch.tensor(is_rescaled) if any(is_rescaled) else None,
        )

    def pin_memory(self) -> Self:
        """Return a copy in pinned memory. A DataLoader calls this if `pin_memory` is set."""
        return self._map_tensors(Tensor.pin_memory)

    @torch.inference_mode(False)  # An inference tensor has no version for `set_host_labels`.
    def to(self, device: torch.device | str) -> Batch:
        """Copy the batch to `device` without blocking, and unpack its masks there."""
        is_cuda, width = torch.device(device).type == "cuda", self.images.shape[2]
        copy = self._map_tensors(lambda tensor: tensor.to(device, non_blocking=is_cuda))
        batch = Batch(
            copy.images.permute(0, 3, 1, 2),
            _unpack_mask(copy.labels.squeeze(1), width),
            copy.annotators,
            _unpack_mask(copy.valid[:, None], width),
            copy.teacher_maps,
            copy.is_rescaled,
        )
        host_masks = self.labels.numpy(), self.valid.numpy()
        batch.set_host_labels(PackedLabels(*host_masks, self.annotators.tolist(), width))
        return batch

    def to_dict(self) -> dict[str, Tensor]:
        """Unpack the batch on the CPU, once, for a loop that has no Trainer."""
        return self._unpacked.to_dict()

    @cached_property
    def _unpacked(self) -> Batch:
        return self.to("cpu")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop("_unpacked", None)
        super().__setattr__(name, value)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {name: value for name, value in values.items() if value is not None}
        return replace(self, **{name: function(tensor) for name, tensor in tensors.items()})


def collate(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Collate samples of one size, as the `collate_fn` of your own DataLoader.

    Args:
        samples: Samples whose numbers of annotators may differ.

    Returns:
        The tensor fields of a `Batch` by name. Images are (B, C, H, W), in the samples' dtype.
    """
    return PackedBatch.from_samples(samples).to_dict()


def _stack_arrays(arrays: Sequence[np.ndarray]) -> Tensor:
    """Stack `arrays`. In a worker, `default_collate` writes directly to shared memory."""
    return default_collate([np.require(array, requirements=["C", "W"]) for array in arrays])


def _unpack_mask(packed: Tensor, width: int) -> Tensor:
    """Invert `pack_mask` on the device of `packed`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return ((packed[..., None] >> shifts) & 1).flatten(-2)[..., :width].bool()
