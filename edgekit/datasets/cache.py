"""A per-user cache for results that depend only on the contents of a set of files."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError
from edgekit.io.files import write_atomically

log = logging.getLogger(__name__)

CACHE_DIRECTORY_VARIABLE = "EDGEKIT_CACHE_DIR"

# The timestamp resolution of file systems that store whole seconds, and of all others.
_COARSE_RESOLUTION_SECONDS = 2.0
_FINE_RESOLUTION_SECONDS = 0.02

# Entries that could not be written, so that one process still computes each only once.
_unsaved_entries: dict[Path, bytes] = {}


def get_cache_directory() -> Path:
    """Return `$EDGEKIT_CACHE_DIR`, or else edgekit's directory in the platform's user cache."""
    if override := os.environ.get(CACHE_DIRECTORY_VARIABLE):
        return expand_path(override)
    from platformdirs import user_cache_path  # The light install does not have it.

    return user_cache_path("edgekit", appauthor=False)


def load_or_compute(
    namespace: str, paths: Iterable[Path], settings: object, compute: Callable[[], Any]
) -> Any:
    """Return the cached result of `compute`, and call it only if one of its inputs has changed.

    A file is identified by its absolute path, size, inode, modification time and status change
    time. The last of these also changes if a tool restores the modification time after a write.
    A corrupt entry is computed again, and an unwritable cache directory is not an error.

    Args:
        namespace: The cache subdirectory.
        paths: All files that `compute` reads.
        settings: All other inputs of `compute`, including its algorithm's version, as JSON data.
        compute: Returns JSON data.

    Returns:
        The result as JSON decodes it, so tuples become lists.
    """
    key = _compute_key(paths, settings)
    entry_path = get_cache_directory() / namespace / key
    if (payload := _read_entry(entry_path)) is None:
        payload = json.dumps(compute()).encode()
        _write_entry(entry_path, payload)
    return json.loads(payload)


def _compute_key(paths: Iterable[Path], settings: object) -> str:
    digest, newest_change_ns = hashlib.sha256(json.dumps(settings).encode()), 0
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            signature: tuple[int, ...] = ()
        else:
            signature = status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            newest_change_ns = max(newest_change_ns, status.st_ctime_ns)
        digest.update(ascii((str(path.absolute()), signature)).encode())
    _wait_for_next_timestamp(newest_change_ns)
    return digest.hexdigest()


def _wait_for_next_timestamp(change_time_ns: int) -> None:
    """Wait until a further write to a file changed at `change_time_ns` would alter its key."""
    is_coarse = change_time_ns % 10**9 == 0
    resolution = _COARSE_RESOLUTION_SECONDS if is_coarse else _FINE_RESOLUTION_SECONDS
    time.sleep(min(max(change_time_ns / 1e9 + resolution - time.time(), 0), resolution))


def _read_entry(path: Path) -> bytes | None:
    """Return the entry's payload, or None if the entry is missing or fails its checksum."""
    try:
        checksum, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return _unsaved_entries.get(path)
    return payload if checksum == _compute_checksum(payload) else _unsaved_entries.get(path)


def _write_entry(path: Path, payload: bytes) -> None:
    try:
        with write_atomically(path) as file:
            file.write(_compute_checksum(payload) + b"\n" + payload)
    except (OSError, EdgekitError) as error:
        log.debug("Cannot write the cache entry %s: %s", path, error)
        _unsaved_entries[path] = payload


def _compute_checksum(payload: bytes) -> bytes:
    return hashlib.sha256(payload).hexdigest().encode()
