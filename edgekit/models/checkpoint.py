"""Model files: a config and weights, stored as plain data that runs no code when it is read.

torch is imported inside functions, because the ONNX backend predicts without it.
"""

import hashlib
import io
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from edgekit.config.model import ModelConfig
from edgekit.errors import EdgekitError, suggest_name
from edgekit.io.files import write_atomically
from edgekit.models.migrations import CHECKPOINT_FORMAT, migrate_checkpoint, migrate_split
from edgekit.models.privacy import find_absolute_paths, redact_config, redact_recipe
from edgekit.models.sources import ModelSource, resolve_model
from edgekit.models.torch_files import (
    CORRUPT_CHECKPOINT_MESSAGE,
    check_format,
    is_safetensors_file,
    read_training_state,
    serialize_torch_file,
)
from edgekit.registry import list_shipped_models

if TYPE_CHECKING:
    from edgekit.models.model import Model

_OTHER_STATE_KEY = "edgekit.other_state"
"""The tensor that holds a torch file of all values without a NumPy type, such as bfloat16."""
_FIELDS_WITH_PATHS = {"detector", "trained_on"}
"""The fields of `ModelConfig` whose strings may be paths."""
_SHIPPED_REGION_LEVELS = {
    0x453AA780: 0.23,  # default
    0xF59B5752: 0.29,  # large
}
"""The `region_level` of shipped models whose files lack it, by the CRC-32 of their weights."""


@dataclass(frozen=True)
class Checkpoint:
    """A trained model as data.

    Attributes:
        config: The architecture, the prediction settings and the training metadata.
        weights: The state dict of a `Model`, as tensors or arrays.
        recipe: The recipe that trained it. This is provenance, and is not validated as a whole.
    """

    config: ModelConfig
    weights: Mapping[str, Any]
    recipe: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, name_or_path: ModelSource) -> Self:
        """Read a checkpoint of any supported format.

        Args:
            name_or_path: A shipped model, a model file, a Lightning checkpoint, a run directory,
                or an `hf://` or `wandb://` reference.

        Raises:
            EdgekitError: If the file is missing, corrupt, not a checkpoint or of a newer format.
        """
        path = resolve_model(name_or_path)
        if not path.is_file():
            hint = "" if path.suffix else f" {suggest_name(path.name, list_shipped_models())}"
            raise EdgekitError(f"{path} is neither a checkpoint file nor a shipped model.{hint}")
        if is_safetensors_file(path):
            return cls._from_record(*_read_safetensors(path), str(path))
        if path.suffix.lower() == ".onnx":
            with path.open("rb") as file:
                if file.read(1) == b"\x08":
                    raise EdgekitError(
                        f"{path} is an ONNX export, which can only predict. Give the checkpoint "
                        "that it was exported from."
                    )
        return cls.from_training_state(read_training_state(path), str(path))

    @classmethod
    def open_with_split(cls, name_or_path: ModelSource) -> Self:
        """Like `open`, but a model of format 1 gets the split that its run directory records."""
        path = resolve_model(name_or_path)
        return cls.open(path).with_run_split(path.parent)

    @classmethod
    def from_training_state(cls, state: Mapping[str, Any], origin: str) -> Self:
        """Extract the model from a Lightning checkpoint of a `DetectorModule`.

        Args:
            state: The checkpoint, in the current format.
            origin: Its source, for error messages.
        """
        weights = {
            name.removeprefix("model."): value
            for name, value in state["state_dict"].items()
            if name.startswith("model.")
        }
        return cls._from_record(state, weights, origin)

    @classmethod
    def _from_record(cls, record: Mapping[str, Any], weights: dict[str, Any], origin: str) -> Self:
        if record.get("model") is None:
            raise EdgekitError(
                f"{origin} has no model config, so its detector cannot be rebuilt. Pass only "
                "numbers, strings and lists of them to the detector's constructor."
            )
        config = ModelConfig.from_dict(record["model"], origin)
        if config.region_level is None:
            region_level = _SHIPPED_REGION_LEVELS.get(record.get("crc32", 0))
            config = config.model_copy(update={"region_level": region_level})
        recipe = record.get("recipe")
        checkpoint = cls(config, weights, recipe if isinstance(recipe, dict) else {})
        return checkpoint if config.head else checkpoint.without_head()

    def with_config(self, **changes: Any) -> Self:
        """Return a copy with the given fields of `config` replaced, without validation."""
        return replace(self, config=self.config.model_copy(update=changes))

    def with_run_split(self, run_directory: Path) -> Self:
        """Return a copy with the split in `run_directory`, if the checkpoint is of format 1."""
        return replace(self, config=migrate_split(self.config, self.recipe, run_directory))

    def without_head(self) -> Self:
        """Return a copy without the MatchED head."""
        weights = {key: value for key, value in self.weights.items() if not key.startswith("head.")}
        return replace(self, config=self.config.without_head(), weights=weights)

    def find_absolute_paths(self) -> dict[str, str]:
        """Return the absolute paths in the config and the recipe, by their dotted keys."""
        config = self.config.model_dump(mode="json", include=_FIELDS_WITH_PATHS)
        return dict(find_absolute_paths({"model": config, "recipe": self.recipe}))

    def without_private_data(self) -> Self:
        """Return a copy for publishing, with the same weights.

        It has no paths, no names of files, and no settings of loggers or sweeps. The perceptual
        hashes of the images remain, so that the leak check still works.
        """
        config = ModelConfig.from_dict(redact_config(self.config.to_dict()), "The checkpoint")
        return replace(self, config=config, recipe=redact_recipe(self.recipe))

    def compute_checksum(self) -> int:
        """Return the CRC-32 of the weights."""
        return _compute_crc32(_to_arrays(self.weights))

    def compute_digest(self) -> str:
        """Return the hexadecimal SHA-256 of the weights' names, types, shapes and values.

        It does not depend on the file format, the device or the memory layout.
        """
        digest = hashlib.sha256()
        for name, array in sorted(_to_arrays(self.weights).items()):
            digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
            digest.update(_view_bytes(array))
        return digest.hexdigest()

    def build_model(self) -> "Model":
        """Build the network with these weights, on the CPU and in evaluation mode.

        Raises:
            EdgekitError: If the detector is not installed, or the weights do not match it.
        """
        import torch

        from edgekit.models.model import Model

        model = Model.from_config(self.config)
        tensors = {
            name: torch.tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in self.weights.items()
        }
        model.load_weights(tensors, self.config.detector)
        return model.eval()

    def to_bytes(self) -> bytes:
        """Serialize to safetensors, with the config and the recipe as JSON metadata."""
        arrays = _to_arrays(self.weights)
        record = {
            "edgekit_format": CHECKPOINT_FORMAT,
            "model": self.config.to_dict(),
            "recipe": self.recipe,
            "crc32": _compute_crc32(arrays),
        }
        return safetensors.numpy.save(arrays, {"edgekit": json.dumps(record)})

    def save(self, path: Path) -> None:
        """Write the model file atomically, replacing any file at `path`."""
        with write_atomically(path) as file:
            file.write(self.to_bytes())


def _to_arrays(weights: Mapping[str, Any]) -> dict[str, NDArray]:
    arrays, other_state = {}, {}
    for name, value in weights.items():
        try:
            array = value if isinstance(value, np.ndarray) else value.numpy(force=True)
            arrays[name] = np.asarray(array, order="C")
        except (AttributeError, TypeError):
            other_state[name] = value
    if other_state:
        arrays[_OTHER_STATE_KEY] = np.frombuffer(serialize_torch_file(other_state), np.uint8)
    return arrays


def _read_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the migrated metadata and the weights of a model file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            record = json.loads((file.metadata() or {}).get("edgekit", "null"))
            check_format(record, path)
            weights = {name: file.get_tensor(name) for name in file.offset_keys()}
        if record.get("crc32") != _compute_crc32(weights):
            raise EdgekitError(CORRUPT_CHECKPOINT_MESSAGE.format(path=path))
        if _OTHER_STATE_KEY in weights:
            import torch

            buffer = io.BytesIO(weights.pop(_OTHER_STATE_KEY))
            weights |= torch.load(buffer, "cpu", weights_only=True)
        return migrate_checkpoint(record), weights
    except EdgekitError:
        raise
    except Exception:  # The exception's type depends on the offset of the corruption.
        raise EdgekitError(CORRUPT_CHECKPOINT_MESSAGE.format(path=path)) from None


def _compute_crc32(arrays: Mapping[str, NDArray]) -> int:
    """Compute a checksum. safetensors has none, so corrupt weights would load."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(_view_bytes(arrays[name]), checksum)
    return checksum


def _view_bytes(array: NDArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
