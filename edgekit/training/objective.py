"""The losses of a training step: the detector's, distillation, and the head's."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from edgekit._utils.precision import use_full_precision
from edgekit.batch import Batch, PackedLabels
from edgekit.config.matched import DEFAULT_MATCHED
from edgekit.config.recipe import Recipe
from edgekit.detectors import Detector
from edgekit.distributed.host_copy import average_across_ranks
from edgekit.errors import EdgekitError
from edgekit.losses import Loss
from edgekit.matched.loss import compute_target_loss, weigh_feedback
from edgekit.matched.pending_target import PendingTarget
from edgekit.models.model import Model, pad_symmetric

MAX_HEAD_CLASSES = 4
"""The head is shared by all classes, so a step trains it on only this many maps of each crop."""


class StepLosses(NamedTuple):
    """The result of a training step.

    Attributes:
        total: The scalar to minimize.
        names: The name of each term: "detector", "distill" or "head".
        values: The detached value of each term, averaged over ranks.
        matching_seconds: How long the step waited for the MatchED target.
    """

    total: Tensor
    names: list[str]
    values: Tensor
    matching_seconds: float


class _Functions(NamedTuple):
    """The parts of a step that `trainer.compile` compiles."""

    training_step: Callable[..., Any]
    side_outputs: Callable[..., Any]
    compute_loss: Callable[..., Any]
    head: Any


class Objective:
    """Computes the losses of a model on a batch.

    The head's target is matched on the host. To keep the device busy meanwhile, the step runs
    both networks first, starts the matching, and only then queues the other losses.

    Args:
        model: The detector and its head.
        loss: The detector's loss.
        recipe: The source of `matched`, `distill`, `freeze_detector` and `trainer.compile`.
    """

    def __init__(self, model: Model, loss: Loss, recipe: Recipe) -> None:
        self._model, self._loss, self._recipe = model, loss, recipe
        self._matched = recipe.matched or DEFAULT_MATCHED

    def compute_losses(self, batch: Batch, step: int = 0) -> StepLosses:
        """Run the forward pass of `step` on `batch`, whose images are float32 in [0, 1]."""
        raw, loss_functions = self._run_detector(batch)
        if not self._model.is_crisp:
            return _combine_losses({name: compute() for name, compute in loss_functions.items()})

        raw = self._predict_raw(batch.images) if raw is None else raw
        raw, labels = _select_head_classes(raw, batch.pack_labels(), step)
        head_input = raw.view_as(raw)  # A separate node, so only the head's gradient is scaled.
        logits = self._run_head(head_input)
        # NaN cannot be matched. The head's loss still carries it to the divergence check.
        finite_logits = logits.nan_to_num()
        matched = self._matched
        pending_target = PendingTarget(
            torch.sigmoid(finite_logits.detach()),
            labels,
            matched.alpha,
            matched.max_distance,
            matched.min_confidence,
            matched.distance,
        )
        losses = {name: compute() for name, compute in loss_functions.items()}
        nan_carrier = 0 * logits.mean()
        target = pending_target.wait()
        losses["head"] = nan_carrier + self._compute_head_loss(finite_logits, target, batch)

        result = _combine_losses(losses, pending_target.wait_seconds)
        if matched.beta is None:
            weigh_feedback(head_input, matched.weight, result.values[:-1].sum(), result.values[-1])
        return result

    @cached_property
    def _functions(self) -> _Functions:
        """Compiled on first use, so that a deep copy of the module does not share them."""
        detector, head = self._model.detector, self._model.head
        functions = detector.training_step, detector.side_outputs, detector.compute_loss
        wrap: Any = torch.compile if self._recipe.trainer.compile else lambda function: function
        return _Functions._make([*map(wrap, functions), head and wrap(head.forward)])

    def _run_detector(self, batch: Batch) -> tuple[Tensor | None, dict[str, Callable[[], Tensor]]]:
        """Return the detector's probabilities, and a function that computes each of its losses."""
        if self._recipe.freeze_detector:
            return batch.teacher_maps, {}
        padded_batch = self._normalize_and_pad(batch)
        loss_functions: dict[str, Callable[[], Tensor]]
        if type(self._model.detector).training_step is Detector.training_step:
            outputs = [
                logits.float() for logits in self._functions.side_outputs(padded_batch.images)
            ]
            raw = torch.sigmoid(outputs[-1])
            compute_loss = partial(self._functions.compute_loss, outputs, padded_batch, self._loss)
            loss_functions = {"detector": compute_loss}
        else:  # A custom step computes its loss and its probabilities together.
            loss, raw = self._functions.training_step(padded_batch, self._loss)
            loss_functions = {"detector": lambda: loss}

        if raw is not None:
            height, width = batch.images.shape[-2:]
            raw = raw[..., :height, :width].float()
        if batch.teacher_maps is not None and (distill := self._recipe.distill):
            if raw is None:
                raise EdgekitError(
                    "`distill` needs a detector whose `training_step` returns probabilities."
                )
            loss_functions["distill"] = partial(
                _compute_distillation_loss, raw, batch.teacher_maps, distill.weight
            )
        return raw, loss_functions

    def _normalize_and_pad(self, batch: Batch) -> Batch:
        """Mirror the labels into the padding, together with the images.

        With a fixed crop size, ignored padding would leave the network's last rows and columns
        unsupervised, and it would learn to respond there in images that need no padding.
        """
        images = self._model.preprocess(batch.images)
        size = images.shape[-2:]
        labels, valid = pad_symmetric(batch.labels, size), pad_symmetric(batch.valid, size)
        return Batch(images, labels, batch.annotators, valid)

    @torch.no_grad()
    def _predict_raw(self, images: Tensor) -> Tensor:
        detector = self._model.detector
        was_training = detector.training
        detector.eval()
        raw = self._model.predict_raw(images).float()
        detector.train(was_training)
        return raw

    def _run_head(self, raw: Tensor) -> Tensor:
        """Return logits (B, K, H, W). The head takes each class as an item of its batch."""
        with use_full_precision(raw.device):  # A compiled head cannot set these flags itself.
            return self._functions.head(raw.flatten(0, 1)[:, None]).float().reshape(raw.shape)

    def _compute_head_loss(self, logits: Tensor, target: Tensor, batch: Batch) -> Tensor:
        valid, beta = batch.valid, self._matched.beta
        if self._matched.skip_rescaled and batch.is_rescaled is not None:
            valid = valid & ~batch.is_rescaled.view(-1, 1, 1, 1)
        if beta is None:
            return compute_target_loss(logits, target, valid)
        return beta * compute_target_loss(logits, target, valid, batch.annotators)


def _select_head_classes(
    raw: Tensor, labels: PackedLabels, step: int
) -> tuple[Tensor, PackedLabels]:
    """Draw up to `MAX_HEAD_CLASSES` of each crop's maps (B, K, H, W), labeled classes first.

    This bounds the head's activations, which for 19 classes would exceed the detector's by far.
    The draw depends only on `step` and the crop's labels, so it is the same after resuming, in any
    Trainer and for any division of the batch.
    """
    if raw.shape[1] <= MAX_HEAD_CLASSES:
        return raw, labels
    priorities = [
        (counts > 0) + np.random.default_rng([step, *counts]).random(len(counts))
        for counts in np.count_nonzero(labels.labels, axis=(2, 3, 4))
    ]
    indices = torch.from_numpy(np.array(priorities)).topk(MAX_HEAD_CLASSES).indices
    selected_labels = labels.labels[np.arange(len(raw))[:, None], indices.numpy()]
    device_indices = indices.to(raw.device, non_blocking=True)[..., None, None]
    return raw.take_along_dim(device_indices, 1), labels._replace(labels=selected_labels)


def _compute_distillation_loss(raw: Tensor, teacher_maps: Tensor, weight: float) -> Tensor:
    """Return the weighted cross-entropy with `teacher_maps`, which are NaN at ignored pixels."""
    is_valid = (~teacher_maps.isnan()).float()
    logits, targets = torch.logit(raw, 1e-6), teacher_maps.nan_to_num()
    return weight * F.binary_cross_entropy_with_logits(logits, targets, is_valid)


def _combine_losses(losses: dict[str, Tensor], matching_seconds: float = 0.0) -> StepLosses:
    terms = torch.stack(list(losses.values()))
    values = average_across_ranks(terms.detach().float())
    return StepLosses(terms.sum(), list(losses), values, matching_seconds)
