"""Resolving the name of a model to a local file, for every command and recipe key."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from edgekit._utils.paths import parse_user_path
from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.models.file_names import BEST_FILE, LAST_FILE, MODEL_FILE
from edgekit.models.remote.reference import Reference, is_reference
from edgekit.registry import list_shipped_models

type ModelSource = str | os.PathLike[str]
"""A shipped model's name, a file, a run or published directory, or `hf://` or `wandb://`."""


def resolve_model(source: ModelSource) -> Path:
    """Return the local file of a model. Only a remote reference uses the network.

    Args:
        source: The model. A path to a missing file is returned, for its reader to report.

    Raises:
        EdgekitError: If a directory holds no model, or a reference is invalid or unavailable.
    """
    if is_reference(source):
        return _download_model(Reference.parse(source))[0]
    path = _find_local_path(source)
    if not path.is_dir():
        return path
    if (path / LAST_FILE).is_file():
        raise EdgekitError(
            f"The run in {path} has no {BEST_FILE} yet. Wait for its first validation, or give "
            f"{path / LAST_FILE} for its latest weights."
        )
    raise EdgekitError(
        f"{path} is a directory without {BEST_FILE} or {MODEL_FILE}. Give the directory of one "
        "run, or a checkpoint file."
    )


def is_local_model(source: ModelSource) -> bool:
    """Return whether `source` is a shipped model, an existing file, or a directory with a model."""
    return not is_reference(source) and _find_local_path(source).is_file()


def is_available(source: ModelSource) -> bool:
    """Return whether `source` is local or remote, and not a file that has yet to be written."""
    return is_reference(source) or is_local_model(source)


def pin_model(source: str, pinned_sources: Iterable[str] = ()) -> str:
    """Return `source` with an immutable revision, if it is a reference to a moving one.

    Args:
        source: The model.
        pinned_sources: Earlier results. One that was resolved from `source` is returned again,
            without using the network.

    Raises:
        EdgekitError: If a reference is invalid or unavailable.
    """
    if not is_reference(source) or (reference := Reference.parse(source)).is_pinned:
        return source
    for pinned in map(Reference.parse, filter(is_reference, pinned_sources)):
        if pinned.is_pinned and pinned.unpin() == reference:
            return str(pinned)
    return str(reference.pin(_download_model(reference)[1]))


def get_model_name(source: ModelSource) -> str:
    """Return a short name for tables: that of the file, the directory or the repository.

    >>> get_model_name("hf://lab/cracks@v1.2"), get_model_name("runs/cracks.ckpt")
    ('cracks', 'cracks')
    """
    if is_reference(source):
        return PurePosixPath(Reference.parse(source).repository).name
    path = parse_user_path(source)
    return path.resolve().name if path.is_dir() else path.stem


def _find_local_path(source: ModelSource) -> Path:
    path = list_shipped_models().get(os.fspath(source)) or parse_user_path(source)
    return next(filter(Path.is_file, (path / BEST_FILE, path / MODEL_FILE)), path)


def _download_model(reference: Reference) -> tuple[Path, str]:
    with explain_missing_packages():
        if reference.scheme == "hf":
            from edgekit.models.remote.huggingface import download_model
        else:
            from edgekit.models.remote.wandb import download_model
    return download_model(reference)
