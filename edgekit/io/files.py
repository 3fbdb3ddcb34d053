"""Reading text files, and writing files atomically."""

import hashlib
import itertools
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A partial file is named ".PREFIX.edgekit-HOST-PID-COUNTER.partial". PREFIX is the start of the
# final name, truncated so that the whole fits into 255 bytes.
_PARTIAL_NAME = re.compile(
    r"\..*\.edgekit-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-\d+\.partial", re.DOTALL
)
_MAX_PREFIX_LENGTH = 32
_MAX_PARTIAL_AGE_SECONDS = 24 * 3600
_partial_counter = itertools.count()
_cleaned_directories: set[Path] = set()


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file, with any line endings and with or without a byte-order mark.

    Raises:
        EdgekitError: If the file is unreadable, larger than `max_bytes` or not UTF-8.
    """
    try:
        if path.stat().st_size > max_bytes:
            raise EdgekitError(f"{path} is over the limit of {max_bytes:,} bytes for such a file.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise EdgekitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None


def check_writable(directory: Path) -> None:
    """Check, before a long job, that files can be created in `directory`, which need not exist.

    Raises:
        EdgekitError: If its nearest existing ancestor is a file or is not writable.
    """
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise EdgekitError(f"{ancestor} is a file. Give --out a directory.")
    try:
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise EdgekitError(
            f"Cannot write into {directory}: {error.strerror}. Give --out another directory."
        ) from None


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a unique hidden path beside `path`, which is deleted on exit unless it was renamed.

    The parent directory is created. On its first use by this process, the partial files that
    killed processes left in it are deleted.

    Raises:
        OSError: If writing fails. The error names `path` instead of the partial file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if (directory := path.parent.absolute()) not in _cleaned_directories:
        _cleaned_directories.add(directory)
        remove_partial_files(directory)
    writer = f"edgekit-{_get_host_id()}-{os.getpid()}-{next(_partial_counter)}"
    partial_path = path.with_name(f".{path.name[:_MAX_PREFIX_LENGTH]}.{writer}.partial")
    try:
        yield partial_path
    except OSError as error:
        if error.errno and error.filename in (None, str(partial_path)):  # ENOSPC has no filename.
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` once it is complete and flushed to disk.

    This replaces any existing file. For a path that a user chose, see `edgekit.io.ownership`.
    """
    with stage_file(path) as partial_path:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)


def remove_partial_files(directory: Path, is_locked: bool = False) -> None:
    """Delete the partial files that killed edgekit processes left in `directory`.

    A file is deleted if its writer ran on this host and has exited, or if it is a day old.

    Args:
        directory: The directory to clean, without its subdirectories. It need not exist.
        is_locked: The caller has exclusive use of `directory`, so no writer can be active.
    """
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if match := _PARTIAL_NAME.fullmatch(entry.name):
                with suppress(OSError):  # Another process may delete or rename it first.
                    is_expired = time.time() - entry.stat().st_mtime > _MAX_PARTIAL_AGE_SECONDS
                    if is_locked or is_expired or _has_exited(match["host"], int(match["pid"])):
                        Path(entry.path).unlink()


def compute_cache_key(producer: str, source: "NDArray") -> str:
    """Return a file stem for the result that `producer`, an identifier, computes from `source`."""
    digest = hashlib.sha256(f"{producer} {source.shape}".encode())
    digest.update(source.tobytes())
    return digest.hexdigest()[:32]


@cache
def _get_host_id() -> str:
    """Identify the host and its PID namespace, within which process IDs are comparable."""
    namespace = Path("/proc/self/ns/pid")
    identity = f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else 0}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]


def _has_exited(host_id: str, pid: int) -> bool:
    if host_id != _get_host_id() or os.name != "posix":  # On Windows, os.kill terminates.
        return False
    try:
        os.kill(pid, 0)  # Signal 0 only tests whether the process exists.
    except ProcessLookupError:
        return True
    return False
