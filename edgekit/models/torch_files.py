"""Files in torch's format: Lightning checkpoints, and all checkpoints of format 1."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekit.errors import EdgekitError
from edgekit.io.files import write_atomically
from edgekit.models.migrations import CHECKPOINT_FORMAT, migrate_checkpoint

CORRUPT_CHECKPOINT_MESSAGE = (
    "{path} is truncated or corrupt, is not a checkpoint, or contains Python objects, which "
    "edgekit never loads. Copy or download it again."
)
_UNKNOWN_FORMAT_MESSAGE = (
    "{path} is not an edgekit checkpoint. Convert another project's weights first, as in "
    "`edgekit import pidinet FILE --out model.ckpt`."
)


def is_safetensors_file(path: Path) -> bool:
    """Return whether `path` starts with an 8-byte length and a JSON object, as no torch file does.

    Raises:
        EdgekitError: If the file is unreadable.
    """
    try:
        with path.open("rb") as file:
            return file.read(9)[8:] == b"{"
    except OSError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None


def read_torch_file(path: Path) -> Any:
    """Load a torch file that contains only tensors and plain data, onto the CPU.

    Raises:
        EdgekitError: If the file is unreadable or corrupt, or contains other Python objects.
    """
    import torch

    try:
        # torch writes CRCs but does not verify them, so corrupt weights would load.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if corrupt_member := archive.testzip():
                    raise zipfile.BadZipFile(corrupt_member)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception:  # The exception's type depends on the offset of the corruption.
        raise EdgekitError(CORRUPT_CHECKPOINT_MESSAGE.format(path=path)) from None


def serialize_torch_file(contents: Mapping[str, Any]) -> bytes:
    """Return the bytes that `torch.save` writes for `contents`."""
    import torch

    torch.save(contents, buffer := io.BytesIO())
    return buffer.getvalue()


def write_torch_file(contents: Mapping[str, Any], path: Path) -> None:
    """Write `contents` to `path` atomically, in torch's format."""
    # Serialize in memory, because torch's writer reports a full disk as an unrelated error.
    with write_atomically(path) as file:
        file.write(serialize_torch_file(contents))


def read_training_state(path: Path) -> dict[str, Any]:
    """Read a Lightning checkpoint of a `DetectorModule`, migrated to the current format.

    Raises:
        EdgekitError: If the file is corrupt, is not edgekit's, or has a newer format.
    """
    state = read_torch_file(path)
    check_format(state, path)
    try:
        state = migrate_checkpoint(state)
        if all(isinstance(name, str) for name in state["state_dict"].keys()):  # noqa: SIM118
            return state
    except (AttributeError, LookupError, TypeError):
        pass
    raise EdgekitError(_UNKNOWN_FORMAT_MESSAGE.format(path=path))


def check_format(record: Any, path: Path) -> None:
    """Raise EdgekitError unless `record`, read from `path`, has a supported `edgekit_format`."""
    version = record.get("edgekit_format") if isinstance(record, dict) else None
    if not isinstance(version, int) or version < 1:
        raise EdgekitError(_UNKNOWN_FORMAT_MESSAGE.format(path=path))
    if version > CHECKPOINT_FORMAT:
        raise EdgekitError(
            f"{path} has checkpoint format {version}, newer than this edgekit's "
            f"{CHECKPOINT_FORMAT}. Upgrade edgekit."
        )
