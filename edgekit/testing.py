"""Interface checks for the tests of detector plugins."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgekit.batch import Batch
from edgekit.config.base import construct
from edgekit.config.tasks import TASKS, TaskName
from edgekit.detectors import Detector, Step
from edgekit.errors import EdgekitError
from edgekit.inference.backends.folding import fold_model, optimize_for_device
from edgekit.inference.backends.torch import TorchBackend
from edgekit.inference.export import to_onnx
from edgekit.matched.head import MatchEDHead
from edgekit.matched.loss import matching_loss
from edgekit.models.model import Model
from edgekit.registry import DETECTORS

_IMAGE_SIZES = (64, 64), (33, 47), (70, 19), (1, 1)
_TOLERANCE = 1e-4


def check_detector(
    detector: type[Detector] | Detector | str, /, *, task: TaskName = "edge", **options: Any
) -> None:
    """Check that a detector supports training, prediction, checkpoints, folding and export.

    The checks run on the CPU, on small random images with the detector's `in_channels` and labels
    with its `num_classes`. `load_pretrained` is not called.

    Args:
        detector: A class, a registered name, or an instance, which is not modified.
        task: The task to build and train the detector for.
        **options: Constructor arguments for a class or a name, validated as in a recipe.

    Raises:
        AssertionError: For the first failed check. The message says how to fix it.
        EdgekitError: If the name is not registered, or `options` are invalid.
        TypeError: If `options` are passed with an instance.
    """
    build_detector = _make_factory(detector, task, options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        instance = build_detector()
        _require(
            isinstance(instance, Detector),
            f"{type(instance).__name__} must be a subclass of edgekit.Detector.",
        )
        try:
            instance.validate_normalization()
        except EdgekitError as error:
            raise AssertionError(str(error)) from None
        model = Model(instance, task=task)
        _check_image_sizes(model.eval())
        _check_training(model.train())
        if TASKS[task].is_thin:
            _check_head(model)
        _check_batch_independence(model.eval())
        _check_folding(_check_round_trip(model, build_detector()))
        if instance.exportable:
            with _fail_with("Export failed. Fix the cause, or set `exportable = False`."):
                to_onnx(model)


def _make_factory(detector: Any, task: TaskName, options: dict[str, Any]) -> Callable[[], Any]:
    if isinstance(detector, torch.nn.Module):
        if options:
            raise TypeError(
                f"The options {sorted(options)} require a class or a name, but the detector is "
                "already built."
            )
        return lambda: deepcopy(detector).cpu()
    detector_class = DETECTORS.load(detector) if isinstance(detector, str) else detector
    return partial(construct, detector_class, options, detector_class.__name__, {"task": task})


def _check_image_sizes(model: Model) -> None:
    window = model.detector.window
    hint = (
        "If the height and width must be multiples of a stride or have a minimum, set "
        "`size_multiple` or `min_size`, and edgekit pads the images."
    )
    for size in [(window.size, window.size)] if window else _IMAGE_SIZES:
        images = model.preprocess(_make_images(model, 1, size))
        message = (
            f"The detector fails on images of shape {tuple(images.shape)}. If it expects another "
            f"number of channels, set `in_channels`. {hint}"
        )
        with _fail_with(message), torch.no_grad():
            maps = model.detector.predict(images)
        _require_probabilities(
            maps, model, images, "The prediction", f"Resize the logits to the input size. {hint}"
        )


def _check_batch_independence(model: Model) -> None:
    images = _make_images(model, 3)
    with _fail_with("The detector fails on a channels-last batch of 3. Use `reshape`, not `view`."):
        batched, repeated = _predict_raw(model, images), _predict_raw(model, images)
        individual = torch.cat([_predict_raw(model, image[None]) for image in images])
    _require_close(
        batched,
        repeated,
        "Two predictions of the same images differ",
        "In evaluation mode, disable dropout and sample noise from a newly seeded Generator.",
    )
    _require_close(
        batched,
        individual,
        "The prediction for an image depends on the rest of its batch",
        "Compute statistics per image, and use the same noise for every image.",
    )


def _check_training(model: Model) -> None:
    parameters = {name: p for name, p in model.detector.named_parameters() if p.requires_grad}
    for has_labels, description in (False, "crops without labels"), (True, "labeled crops"):
        model.zero_grad()
        loss = _run_training_step(model, _make_batch(model, has_labels)).loss
        _require(
            isinstance(loss, Tensor) and loss.ndim == 0 and bool(loss.isfinite()),
            f"The loss on {description} must be a finite scalar tensor, got {loss!r:.80}.",
        )
        _require(
            loss.requires_grad,
            f"The loss on {description} has no gradient. Check for `detach`, `no_grad` or `item`.",
        )
        with _fail_with("The backward pass fails. Check for an in-place operation."):
            loss.backward()
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        non_finite = [name for name, gradient in gradients.items() if not gradient.isfinite().all()]
        _require(
            not non_finite, f"On {description}, the gradients of {non_finite[:3]} are not finite."
        )
    _require(
        any(gradient.any() for gradient in gradients.values()),
        "Every gradient is zero, so training would not change the weights.",
    )
    if unused_names := [name for name in parameters if name not in gradients]:
        warnings.warn(
            f"{len(unused_names)} parameters, such as {unused_names[:3]}, receive no gradient. "
            "Remove them, or freeze them with `requires_grad_(False)`.",
            stacklevel=3,
        )
    # Update the weights once: a zero-initialized last layer would hide errors from later checks.
    with torch.no_grad():
        for name, gradient in gradients.items():
            parameters[name].sub_(1e-3 * gradient.sgn())


def _check_head(model: Model) -> None:
    batch = _make_batch(model, has_labels=True)
    maps = _run_training_step(model, batch).probabilities
    if maps is None:  # The head then trains on `predict`, which is already checked.
        return
    _require_probabilities(
        maps, model, batch.images, "`Step.probabilities`", "Return the final map at the input size."
    )
    _require(
        maps.requires_grad,
        "`Step.probabilities` is detached, so the head's gradient cannot reach the detector. Keep "
        "it attached, or return None if the training pass differs from prediction.",
    )
    with _fail_with("The head's loss cannot be backpropagated through `Step.probabilities`."):
        logits, batch = MatchEDHead()(maps.flatten(0, 1)[:, None]), batch.fold_classes()
        matching_loss(logits, batch.labels, annotators=batch.annotators).backward()


def _check_round_trip(model: Model, new_detector: Detector) -> Model:
    """Serialize the weights of `model`, load them into `new_detector`, and return its `Model`."""
    buffer = io.BytesIO()
    with _fail_with("The `state_dict` must contain only tensors and plain data, and must load."):
        torch.save(model.detector.state_dict(), buffer)
        buffer.seek(0)
        new_detector.load_state_dict(torch.load(buffer, weights_only=True))
    images = _make_images(model, 1)
    restored = Model(new_detector, task=model.task).eval()
    _require_close(
        _predict_raw(restored, images),
        _predict_raw(model, images),
        "The prediction changes after saving and loading a checkpoint",
        "Store all learned or randomly initialized state in parameters or buffers, and submodules "
        "in an nn.ModuleList instead of a list.",
    )
    return restored


def _check_folding(model: Model) -> None:
    images = _make_images(model, 1)
    expected = _predict_raw(model, images)
    with _fail_with("The detector fails after `fold`, in channels-last layout and inference mode."):
        model = optimize_for_device(fold_model(model), "cpu")
        with torch.inference_mode():
            actual = _predict_raw(model, images)
    _require_close(
        actual, expected, "`fold` changes the prediction", "It must keep the output equal."
    )


def _make_images(model: Model, batch_size: int, size: tuple[int, int] = (41, 56)) -> Tensor:
    return torch.rand(batch_size, model.detector.in_channels, *size)


def _make_batch(model: Model, has_labels: bool) -> Batch:
    """Create a batch of two crops, the first with two annotators and the second with one."""
    images = model.preprocess(_make_images(model, 2, (64, 64)))
    labels = torch.zeros(2, 2, *images.shape[-2:], dtype=torch.bool)
    labels[:, 0, 20, 8:56] = labels[0, 1, 21, 8:56] = labels[0, 1, 8:56, 40] = has_labels
    valid = torch.ones_like(labels[:, :1])
    if (num_classes := model.detector.num_classes) > 1:
        labels = torch.stack([labels.roll(index, -2) for index in range(num_classes)], 1)
    return Batch(images, labels, torch.tensor([2, 1]), valid)


def _run_training_step(model: Model, batch: Batch) -> Step:
    with _fail_with("`training_step` must accept a Batch and `default_loss`, and return a Step."):
        return Step(*model.detector.training_step(batch, model.detector.default_loss(model.task)))


@torch.no_grad()
def _predict_raw(model: Model, images: Tensor) -> Tensor:
    return TorchBackend(model).compute_maps(images)[0]


def _require_probabilities(
    maps: Tensor, model: Model, images: Tensor, description: str, hint: str
) -> None:
    expected_shape = (len(images), model.detector.num_classes, *images.shape[-2:])
    if maps.ndim == len(expected_shape) and maps.shape[1] != expected_shape[1]:
        hint = "Return one map per class, and set `num_classes` to their number."
    _require(
        maps.shape == expected_shape,
        f"{description} has shape {tuple(maps.shape)} for images {tuple(images.shape)}, but must "
        f"have {expected_shape}. {hint}",
    )
    _require(
        bool(((maps >= 0) & (maps <= 1)).all()),
        f"{description} has values in [{maps.min():.3g}, {maps.max():.3g}], but they must be "
        "probabilities in [0, 1].",
    )


def _require_close(actual: Tensor, expected: Tensor, problem: str, hint: str) -> None:
    max_error = float((actual - expected).abs().max())
    _require(max_error <= _TOLERANCE, f"{problem}, by up to {max_error:.2g}. {hint}")


def _require(condition: bool, message: str) -> None:
    if not condition:  # `python -O` would remove an `assert` statement.
        raise AssertionError(message)


@contextmanager
def _fail_with(message: str) -> Iterator[None]:
    """Convert any exception into an `AssertionError` that starts with `message`."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{message}\n{type(error).__name__}: {error}") from error
