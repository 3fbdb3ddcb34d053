"""File ownership: edgekit replaces or deletes only files that it wrote and that are unmodified.

Each output directory has a hidden manifest with the SHA-256 of the files that edgekit wrote there.
A file is *owned* while its content matches the manifest. Use these functions for every path that a
user chooses:

    check_replaceable([path], overwrite)             # Before a long job, to fail early.
    write_owned_files({path: content}, overwrite)    # Check, write atomically and record.
    remove_owned_files([stale_path])                 # Files that are not owned remain.

Call `record_files` after another writer has created or appended to a file, or to adopt the files
of a run that predates the manifest. A format that embeds its own checksum, as predictions do, needs
no manifest: pass its verifier to `check_replaceable` as `has_valid_signature`.
"""

import hashlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.io.files import read_text, remove_partial_files, stage_file, write_atomically

MANIFEST_NAME = ".edgekit-results.json"
_MAX_MANIFEST_BYTES = 64 * 2**20
_DEFAULT_ADVICE = "Choose another --out, or pass --overwrite"

type _Manifest = dict[str, list[str]]
"""For each file name, the digests of the contents that count as owned."""


def is_owned(path: Path) -> bool:
    """Return whether `path` is a file that edgekit wrote and that is unmodified."""
    return _get_owned_digest(path, _read_manifest(path.parent)) is not None


def check_replaceable(
    paths: Iterable[Path],
    overwrite: bool = False,
    *,
    has_valid_signature: Callable[[Path], bool] | None = None,
    advice: str = _DEFAULT_ADVICE,
) -> None:
    """Check that writing `paths` would lose none of the user's files.

    Partial files that killed processes left in the same directories are deleted.

    Args:
        paths: The files to be written. They need not exist.
        overwrite: Accept files that are not owned.
        has_valid_signature: Returns whether a file's embedded checksum shows it to be an
            unchanged output. Such a file counts as owned.
        advice: The fix that the error message proposes, without a final period.

    Raises:
        EdgekitError: If a path is a directory, or is a file that is not owned.
    """
    conflicts = []
    for directory, files in _group_by_directory(paths).items():
        remove_partial_files(directory)
        manifest = _read_manifest(directory)
        for path in filter(os.path.lexists, files):
            if path.is_dir():
                raise EdgekitError(f"Cannot write {path}: it is a directory. Choose another --out.")
            is_replaceable = (
                overwrite
                or (has_valid_signature and not path.is_symlink() and has_valid_signature(path))
                or _get_owned_digest(path, manifest)
            )
            if not is_replaceable:
                conflicts.append(path)
    if conflicts:
        raise EdgekitError(
            "The output would replace files that edgekit did not write, or that were changed "
            f"since. {advice}:{format_bullet_list(conflicts)}"
        )


def write_owned_files(
    contents: Mapping[Path, bytes], overwrite: bool = False, *, advice: str = _DEFAULT_ADVICE
) -> None:
    """Write files atomically and record them as owned.

    No file is replaced until all are on disk. They are then renamed in the order of `contents`.

    Args:
        contents: The bytes of each file. Parent directories are created.
        overwrite: Also replace files that are not owned.
        advice: As for `check_replaceable`.

    Raises:
        EdgekitError: If `check_replaceable` does. Nothing is written then.
    """
    with ExitStack() as stack:
        check_replaceable(contents, overwrite, advice=advice)
        partial_paths = {path: stack.enter_context(stage_file(path)) for path in contents}
        for path, partial_path in partial_paths.items():
            _write_and_sync(partial_path, contents[path], path)
        for directory, files in _group_by_directory(contents).items():
            with _edit_manifest(directory) as manifest:
                for path in files:
                    # The previous digest stays valid, in case the process is killed before the
                    # rename.
                    previous_digest = _get_owned_digest(path, manifest)
                    digest = hashlib.sha256(contents[path]).hexdigest()
                    manifest[path.name] = [digest, *filter(None, [previous_digest])]
        for path, partial_path in partial_paths.items():
            partial_path.replace(path)


def record_files(paths: Iterable[Path]) -> None:
    """Record the current contents of `paths` as owned. Missing files are skipped."""
    for directory, files in _group_by_directory(filter(Path.is_file, paths)).items():
        with _edit_manifest(directory) as manifest:
            manifest |= {path.name: [_compute_file_digest(path)] for path in files}


def remove_owned_files(paths: Iterable[Path]) -> None:
    """Delete those of `paths` that are owned, and leave all others."""
    for directory, files in _group_by_directory(filter(is_owned, paths)).items():
        with _edit_manifest(directory) as manifest:
            for path in files:
                path.unlink(missing_ok=True)
                manifest.pop(path.name, None)


def _group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[path.parent].append(path)
    return groups


def _write_and_sync(partial_path: Path, content: bytes, final_path: Path) -> None:
    try:
        with partial_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # Several files are staged, so name the one that failed.
        raise OSError(error.errno, error.strerror, str(final_path)) from None


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_owned_digest(path: Path, manifest: _Manifest) -> str | None:
    """Return the digest of `path` if it is owned. edgekit never writes symbolic links."""
    if path.name not in manifest or path.is_symlink() or not path.is_file():
        return None
    digest = _compute_file_digest(path)
    return digest if digest in manifest[path.name] else None


def _read_manifest(directory: Path) -> _Manifest:
    """Read the manifest. If it is missing or malformed, no file is owned."""
    try:
        entries = json.loads(read_text(directory / MANIFEST_NAME, _MAX_MANIFEST_BYTES))
        return {name: list(digests) for name, digests in entries.items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}


@contextmanager
def _edit_manifest(directory: Path) -> Iterator[_Manifest]:
    with _lock_directory(directory):
        manifest = _read_manifest(directory)
        yield manifest
        with write_atomically(directory / MANIFEST_NAME) as file:
            file.write(json.dumps(manifest).encode())


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialize updates of a manifest, without leaving a lock file among the outputs.

    Where directories cannot be locked, a concurrent update may be lost. Its file then counts as
    the user's, which is safe.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # A process that is forked meanwhile shares the lock, so closing is not enough.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
