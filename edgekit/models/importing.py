"""Conversion of a state dict from another project into a checkpoint of a registered detector."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from edgekit.config.base import ComponentConfig
from edgekit.config.model import ModelConfig
from edgekit.detectors import Detector
from edgekit.errors import EdgekitError, format_bullet_list, suggest_name
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.models.torch_files import (
    CORRUPT_CHECKPOINT_MESSAGE,
    is_safetensors_file,
    read_torch_file,
)
from edgekit.registry import DETECTORS

# The attribute names of DataParallel, of torch.compile, and of a typical LightningModule.
_WRAPPER_PREFIXES = "module.", "_orig_mod.", "model.", "net."
_DIGEST_LENGTH = 8
_MAX_REPORTED_KEYS = 5


def import_checkpoint(path: Path, config: ModelConfig, key: str | None = None) -> Checkpoint:
    """Convert a weights file, without running any code that it contains.

    Args:
        path: A torch or safetensors file with a state dict, at the top level or in one entry.
        config: The detector and its metadata. The detector's class supplies the options that it
            can infer, and the metadata of a published file, where `config` sets none.
        key: The entry that holds the state dict, if the file has several.

    Returns:
        A checkpoint without a head.

    Raises:
        EdgekitError: If the file is unreadable, or its weights do not fit the detector.
    """
    detector_class = _load_detector_class(config)
    model = build_imported_model(read_state_dict(path, key), config, str(path))
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
    metadata = {"trained_on": [f"unknown data (imported from {path.name})"]}
    metadata |= detector_class.published_metadata.get(digest, {})
    network_fields = model.get_config().model_fields_set
    metadata |= config.model_dump(exclude=network_fields, exclude_defaults=True)
    config = model.get_config(**metadata)
    return Checkpoint(config, model.state_dict(), {"imported_from": path.name})


def build_imported_model(weights: Mapping[str, Tensor], config: ModelConfig, origin: str) -> Model:
    """Build the model of `config` with `weights`, which are in their authors' layout.

    Raises:
        EdgekitError: If a weight is missing, unexpected, of another shape or not finite. The
            message starts with `origin`.
    """
    detector_class = _load_detector_class(config)
    weights = detector_class.translate_weights(_remove_wrapper_prefixes(weights))
    options = detector_class.infer_options(weights, config.detector.options)
    detector = ComponentConfig(name=config.detector.name, **options)
    model = Model.from_config(config.without_head().model_copy(update={"detector": detector}))

    state = model.detector.state_dict()
    expected = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    # Old versions of torch did not store this counter, which has no effect on predictions.
    counters = {key for key in expected if key.endswith(".num_batches_tracked")}
    weights = _align_prefix(weights, expected)
    problems = [
        f"{key} {problem}"
        for key in sorted((expected.keys() - counters) | weights.keys())
        if (problem := _describe_mismatch(weights.get(key), expected.get(key)))
    ]
    if problems:
        raise EdgekitError(
            f"{origin} does not contain the weights of {model.get_config().detector.describe()}. "
            "Pass the file that training saved, before any conversion, and set the options that "
            f"it was trained with, as detector.KEY=VALUE."
            f"{format_bullet_list(problems, _MAX_REPORTED_KEYS)}"
        )
    model.detector.load_state_dict(state | weights)
    return model.eval()


def read_state_dict(path: Path, key: str | None = None) -> dict[str, Tensor]:
    """Read the tensors of the state dict in a torch or safetensors file.

    Args:
        path: The file.
        key: The entry that holds the state dict. It is required if several entries hold tensors.

    Raises:
        EdgekitError: If the file is unreadable or edgekit's own, or has no unique state dict.
    """
    contents = _read_weights_file(path)
    contents = contents if isinstance(contents, Mapping) else {}
    if "edgekit_format" in contents:
        raise EdgekitError(f"{path} is already an edgekit checkpoint. Use it without importing.")
    state_dicts = {
        str(name): tensors for name, value in contents.items() if (tensors := _get_tensors(value))
    }
    if key is not None:
        if key not in state_dicts:
            hint = suggest_name(key, state_dicts) if state_dicts else "Omit --key."
            raise EdgekitError(f"{path} has no state dict in an entry named {key!r}. {hint}")
        return state_dicts[key]
    if len(state_dicts) > 1:
        raise EdgekitError(
            f"{path} has several state dicts. Choose one with --key:"
            f"{format_bullet_list(state_dicts)}"
        )
    if weights := next(iter(state_dicts.values()), None) or _get_tensors(contents):
        return weights
    raise EdgekitError(
        f"{path} does not contain the weights of a network. Save them with "
        "torch.save(network.state_dict(), path)."
    )


def _read_weights_file(path: Path) -> Any:
    if not is_safetensors_file(path):
        return read_torch_file(path)
    try:
        with safetensors.safe_open(path, "pt") as tensor_file:
            if "edgekit" in (tensor_file.metadata() or {}):
                return {"edgekit_format": None}
            return {name: tensor_file.get_tensor(name) for name in tensor_file.offset_keys()}
    except safetensors.SafetensorError:
        raise EdgekitError(CORRUPT_CHECKPOINT_MESSAGE.format(path=path)) from None


def _load_detector_class(config: ModelConfig) -> type[Detector]:
    detector_class = DETECTORS.load(config.detector.name)
    if not issubclass(detector_class, Detector):
        raise EdgekitError(f"{detector_class.__name__} must be a subclass of edgekit.Detector.")
    return detector_class


def _get_tensors(value: Any) -> dict[str, Tensor]:
    items = value.items() if isinstance(value, Mapping) else ()
    return {str(key): item for key, item in items if isinstance(item, Tensor)}


def _remove_wrapper_prefixes(weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    while (enclosing_module := _find_enclosing_module(weights)).startswith(_WRAPPER_PREFIXES):
        prefix_length = enclosing_module.index(".") + 1
        weights = {key[prefix_length:]: value for key, value in weights.items()}
    return weights


def _align_prefix(weights: Mapping[str, Tensor], expected: Collection[str]) -> dict[str, Tensor]:
    """Replace the modules that enclose all of `weights` with those that enclose all of `expected`.

    A detector that wraps a network in one attribute therefore needs no translation.
    """
    if any(key in expected for key in weights):
        return dict(weights)
    old_prefix, new_prefix = _find_enclosing_module(weights), _find_enclosing_module(expected)
    return {new_prefix + key.removeprefix(old_prefix): value for key, value in weights.items()}


def _find_enclosing_module(keys: Collection[str]) -> str:
    """Return the longest common prefix of `keys` that ends in a dot, or else ""."""
    prefix = ""
    for name in next(iter(keys), "").split(".")[:-1]:
        if not all(key.startswith(f"{prefix}{name}.") for key in keys):
            break
        prefix += f"{name}."
    return prefix


def _describe_mismatch(actual: Tensor | None, expected: Tensor | None) -> str | None:
    if actual is None or expected is None:
        return "is missing" if actual is None else "is not part of the detector"
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if actual.is_meta or actual.layout != torch.strided:
        return "is not a dense tensor with values"
    if expected.is_floating_point() and not actual.is_floating_point():
        return f"has type {actual.dtype}, not a floating-point type"
    return None if actual.to(expected.dtype).isfinite().all() else "is not finite"
