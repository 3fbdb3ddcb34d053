"""Downloading W&B artifacts into edgekit's cache. W&B's own cache needs the server to be read.

Each artifact has a directory, in which `files/` holds the model of each version, and `revisions/`
maps each alias and version to one of those.
"""

import hashlib
import json
import logging
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from edgekit.datasets.cache import get_cache_directory
from edgekit.errors import EdgekitError, explain_missing_packages, format_bullet_list
from edgekit.io.files import write_atomically
from edgekit.models.file_names import BEST_FILE, MODEL_FILE
from edgekit.models.remote.reference import Reference

log = logging.getLogger(__name__)

_REFRESH_TIMEOUT_SECONDS = 5  # For an alias that is cached. The client retries until then.
_MODEL_SUFFIXES = ".ckpt", ".onnx"


def download_model(reference: Reference) -> tuple[Path, str]:
    """Return the cached file of `reference` and its version, after downloading it if needed.

    An alias is looked up on the server, or in the cache if the server is unreachable.

    Raises:
        EdgekitError: If the file is neither available nor cached.
    """
    key = _hash_values(os.environ.get("WANDB_BASE_URL"), reference.repository, reference.file)
    directory = get_cache_directory() / "wandb" / key
    cached = _read_revision(directory, reference.revision)
    if cached and (reference.is_pinned or os.environ.get("WANDB_MODE") == "offline"):
        return cached
    with explain_missing_packages():
        import wandb

    try:
        api = wandb.Api(timeout=_REFRESH_TIMEOUT_SECONDS if cached else None)
    except Exception as error:  # The client raises its own errors, and those of its service.
        if not cached:
            raise EdgekitError(
                f"{reference} is not cached, and connecting to W&B failed: {error}\nCheck the "
                "network, and run `wandb login` or set WANDB_API_KEY."
            ) from None
        log.warning("Connecting to W&B failed, so %s is the cached %s.", reference, cached[1])
        return cached
    try:
        artifact = api.artifact(f"{reference.repository}:{reference.revision}")
        path = _download_file(artifact, reference, directory)
    except EdgekitError:
        raise
    except Exception as error:
        raise EdgekitError(f"Cannot download {reference}: {error}") from None
    record = json.dumps([path.relative_to(directory).as_posix(), artifact.version]).encode()
    for revision in {reference.revision, artifact.version}:
        with write_atomically(directory / "revisions" / _hash_values(revision)) as file:
            file.write(record)
    return path, artifact.version


def _read_revision(directory: Path, revision: str) -> tuple[Path, str] | None:
    try:
        name, version = json.loads((directory / "revisions" / _hash_values(revision)).read_bytes())
    except (OSError, ValueError):
        return None
    return (directory / name, version) if (directory / name).is_file() else None


def _download_file(artifact: Any, reference: Reference, directory: Path) -> Path:
    name = _select_file(artifact.manifest.entries.keys(), reference)
    path = directory / "files" / _hash_values(artifact.digest) / PurePosixPath(name).name
    if not path.is_file():
        log.info("Downloading %s from %s.", name, reference)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as root:  # Several ranks may download at once.
            Path(artifact.get_entry(name).download(root, skip_cache=True)).replace(path)
    return path


def _select_file(names: Collection[str], reference: Reference) -> str:
    candidates = [reference.file] if reference.file else [BEST_FILE, MODEL_FILE]
    models = [name for name in names if name.lower().endswith(_MODEL_SUFFIXES)]
    if not reference.file and len(models) == 1:
        return models[0]
    if name := next((name for name in candidates if name in names), None):
        return name
    raise EdgekitError(
        f"The artifact of {reference} has no {' or '.join(candidates)}. Append /FILE to the alias, "
        f"with one of its files:{format_bullet_list(sorted(names))}"
    )


def _hash_values(*values: str | None) -> str:
    """Return a file name for `values`, which may hold any character."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
