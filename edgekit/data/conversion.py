"""Converting the output of any DataLoader to a validated `Batch`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from edgekit.batch import Batch, TensorFields, to_bool_mask
from edgekit.errors import EdgekitError

_RANGE_MARGIN = 0.2  # Resampling and noise can overshoot [0, 1] by this much.


def to_batch(
    batch: Any, in_channels: int, num_classes: int, *, allow_synchronization: bool = True
) -> Batch:
    """Convert a loader's batch to a `Batch` with float32 images in [0, 1].

    Args:
        batch: A `Batch`, a tuple (images, labels) or (images, labels, valid), or a dict with
            those keys. Images are (B, C, H, W), in [0, 1] or uint8. For one class, labels are
            (B, H, W) or (B, A, H, W). For K classes, they are (B, K, H, W) or (B, K, A, H, W).
        in_channels: The model's number of input channels. One channel is repeated to match.
        num_classes: The model's number of classes.
        allow_synchronization: Whether to check values on a GPU, which synchronizes it. Shapes,
            and values on the CPU, are always checked.

    Raises:
        EdgekitError: If a field is missing, or has an invalid shape or value.
    """
    fields = _to_field_dict(batch)
    check_values = allow_synchronization or _get_tensor(fields, "images").is_cpu
    images = extract_images(fields, in_channels, check_values)

    def get_mask(name: str, class_count: int) -> Tensor:
        mask = _reshape_mask(_get_tensor(fields, name), name, images, class_count)
        return to_bool_mask(mask, name) if check_values else mask.bool()

    labels = get_mask("labels", num_classes)
    if "valid" in fields:
        valid = get_mask("valid", 1)
    else:
        valid = torch.ones_like(images[:, :1], dtype=torch.bool)
    if valid.shape[1] != 1:
        raise EdgekitError(f"valid must be (B, H, W) or (B, 1, H, W), got {tuple(valid.shape)}.")
    annotators = fields.get("annotators")
    if annotators is None:
        annotators = torch.full((len(labels),), labels.shape[-3], device=labels.device)
    optional_fields = {name: fields.get(name) for name in ("teacher_maps", "is_rescaled")}
    converted = Batch(images, labels, annotators, valid, **optional_fields)
    if isinstance(batch, Batch) and (host_labels := batch.get_host_labels()):
        converted.set_host_labels(host_labels)
    return converted


def extract_images(batch: Any, in_channels: int, check_values: bool = True) -> Tensor:
    """Return the images of `batch` as float32 (B, `in_channels`, H, W) in [0, 1].

    Args:
        batch: A tensor of images, or any batch that `to_batch` accepts.
        in_channels: The model's number of input channels. One channel is repeated to match.
        check_values: Whether to check the range of float images, which synchronizes a GPU.

    Raises:
        EdgekitError: If the images are missing, or have an invalid shape, dtype or range.
    """
    images = _get_tensor(_to_field_dict(batch), "images")
    if images.ndim != 4 or images.shape[1] not in (1, in_channels):
        raise EdgekitError(
            f"A batch's images must have the shape (B, {in_channels}, H, W) for this detector, "
            f"got {tuple(images.shape)}."
        )
    if images.dtype == torch.uint8:
        return images.expand(-1, in_channels, -1, -1) / 255
    if not images.is_floating_point():
        raise EdgekitError(f"A batch's images must be uint8 or floats, got {images.dtype}.")
    minimum, maximum = images.aminmax() if check_values else (0, 1)
    if not (minimum > -_RANGE_MARGIN and maximum < 1 + _RANGE_MARGIN):
        raise EdgekitError(
            f"A batch's images must be in [0, 1] or uint8, got {minimum:g} to {maximum:g}. "
            "Do not normalize them: the model does."
        )
    return images.expand(-1, in_channels, -1, -1).float()


def _to_field_dict(batch: Any) -> Any:
    match batch:
        case Tensor():
            return {"images": batch}
        case list() | tuple():
            return dict(zip(("images", "labels", "valid"), batch, strict=False))
        case TensorFields():
            return batch.to_dict()
    return batch


def _get_tensor(fields: Any, name: str) -> Tensor:
    tensor = fields.get(name) if isinstance(fields, Mapping) else None
    if not isinstance(tensor, Tensor):
        raise EdgekitError(
            f"The batch has no tensor of {name}. A DataLoader must yield (images, labels), "
            "(images, labels, valid), or a dict with those keys."
        )
    return tensor


def _reshape_mask(mask: Tensor, name: str, images: Tensor, num_classes: int) -> Tensor:
    """Return `mask` as (B, A, H, W) for one class, or as (B, K, A, H, W) for several."""
    shape = tuple(mask.shape)
    if num_classes == 1 and mask.ndim == 5 and shape[1] == 1:
        mask = mask[:, 0]
    leading_shape = (len(images),) if num_classes == 1 else (len(images), num_classes)
    if mask.ndim == len(leading_shape) + 2:
        mask = mask.unsqueeze(-3)
    if mask.shape[:-3] != leading_shape or mask.shape[-2:] != images.shape[-2:]:
        axes = "B" if num_classes == 1 else f"B, {num_classes}"
        raise EdgekitError(
            f"A batch's {name} must have the shape ({axes}, H, W) or ({axes}, annotators, H, W) "
            f"to match its images {tuple(images.shape)}, got {shape}."
        )
    return mask
