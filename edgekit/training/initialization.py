"""The model with which a run starts: the weights of `init`, adapted to the data's shape."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.recipe import Recipe
from edgekit.data.module import DataModule
from edgekit.datasets.file_dataset import FileDataset
from edgekit.detectors import Detector
from edgekit.detectors.layers import Fusion
from edgekit.detectors.stems import adapt_rgb_weights
from edgekit.errors import EdgekitError
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.registry import DATASETS

log = logging.getLogger(__name__)


def resolve_class_names(
    recipe: Recipe, start: Checkpoint | None, data: DataModule | None
) -> tuple[str, ...]:
    """Return the classes of the recipe's data set, or else those of `start`. No file is read."""
    if data and isinstance(data.dataset, FileDataset):
        return data.dataset.class_names
    class_names = data.dataset.class_names if data else ()
    if not data and recipe.data:
        with suppress(EdgekitError):  # The section need not be valid if the user has a DataLoader.
            class_names = recipe.data.build(DATASETS, task=recipe.task).class_names
    return tuple(class_names) or (start.config.class_names if start else ())


def build_initial_model(
    recipe: Recipe,
    start: Checkpoint | None,
    in_channels: int | None,
    pretrained: bool,
    class_names: Sequence[str] = (),
) -> Model:
    """Build the recipe's model, with the weights that training starts from.

    Args:
        recipe: Names the detector and the head.
        start: The checkpoint of the recipe's `init`, if it has one.
        in_channels: The data's number of channels. By default, that of `start`, or else three.
        pretrained: Whether the run is new. Its options are then checked, and without `start` the
            detector's pretrained weights are loaded.
        class_names: The classes. By default there is one, unless the detector's options say more.

    Raises:
        EdgekitError: If the detector or `start` cannot take the data's channels or classes, or
            the recipe sets a detector option that has no effect.
    """
    default_channels = start.config.in_channels if start else RGB_CHANNELS
    config = recipe.to_model_config()
    shape = {"in_channels": in_channels or default_channels, "class_names": tuple(class_names)}
    model = Model.from_config(config.model_copy(update=shape))
    if in_channels and model.in_channels != in_channels:
        raise EdgekitError(
            f"The data has {in_channels} channels, but the detector {recipe.detector.name!r} takes "
            f"{model.in_channels}. Select {model.in_channels} bands with `data.bands`."
        )
    if pretrained:
        _reject_ignored_options(model, recipe, start)
    if start is None:
        if pretrained:
            model.detector.load_pretrained()
        return model

    initial = start.build_model()
    weights = initial.detector.state_dict()
    if initial.num_classes != model.num_classes:
        if recipe.freeze_detector:
            raise EdgekitError(
                f"`init` has {initial.num_classes} class(es), but the data has "
                f"{model.num_classes}, and a frozen detector cannot learn them. Set "
                "`data.class_names` to the classes of `init`, or freeze_detector=false."
            )
        log.info("The last layers of `init` are adapted to %d class(es).", model.num_classes)
        weights = adapt_class_weights(initial.detector, model.detector)
    if initial.in_channels != model.in_channels:
        if initial.in_channels != RGB_CHANNELS or recipe.freeze_detector:
            raise EdgekitError(
                f"`init` takes {initial.in_channels} channels, but the data has "
                f"{model.in_channels}. Only an RGB model that is not frozen can be adapted. Set "
                "`data.bands` and `data.extra_bands` to the bands that `init` was trained on."
            )
        log.info("The first layers of `init` are adapted to %d channel(s).", model.in_channels)
        weights = adapt_rgb_weights(weights, model.detector)
    model.detector.load_state_dict(weights)
    if model.head and initial.head and model.head.shape.layers == initial.head.shape.layers:
        model.head.load_state_dict(initial.head.state_dict())
    return model


def adapt_class_weights(source: Detector, detector: Detector) -> dict[str, Any]:
    """Convert the state dict of `source` for `detector`, which has another number of classes.

    Every class starts with the outputs of a single-class `source`. Those of several classes do not
    correspond to the new ones, so the output layers then keep their initial values.
    """
    weights, class_count = source.state_dict(), detector.num_classes
    for name, target in detector.state_dict().items():
        tensor = weights.get(name)
        if not isinstance(tensor, Tensor) or tensor.shape[:1] == target.shape[:1]:
            continue
        if source.num_classes > 1 or len(tensor) * class_count != len(target):
            weights[name] = target
        elif isinstance(detector.get_submodule(name.rpartition(".")[0]), Fusion):
            weights[name] = tensor.repeat_interleave(class_count, dim=0)
        else:
            weights[name] = torch.cat([tensor] * class_count)
    return weights


def _reject_ignored_options(model: Model, recipe: Recipe, start: Checkpoint | None) -> None:
    """Raise for an ignored option that the recipe sets, unless it inherits that from `start`."""
    options = recipe.detector.options
    inherited_options = start.config.detector.options if start else {}
    for name, reason in sorted(model.detector.find_ignored_options().items()):
        if name in options and (name, options[name]) not in inherited_options.items():
            raise EdgekitError(
                f"detector.{name}={options[name]} has no effect, because {reason}. Remove it from "
                "the recipe, or change the other setting."
            )
