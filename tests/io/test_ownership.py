"""File ownership, atomic writes and the cleanup of partial files."""

import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgekit import EdgekitError
from edgekit.io.files import remove_partial_files, write_atomically
from edgekit.io.ownership import (
    MANIFEST_NAME,
    check_replaceable,
    is_owned,
    record_files,
    remove_owned_files,
    write_owned_files,
)

KILLED_WRITER = """
import os, pathlib, signal, sys
from edgekit.io.files import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    "name",
    ["a" * 249, "a" * 255, "\N{GRINNING FACE}" * 63, os.fsdecode(b"caf\xe9.png"), "a\nb"],
    ids=["249", "255", "multibyte", "latin-1", "newline"],
)
def test_any_legal_file_name_is_written_and_owned(tmp_path, name):
    for content in b"old", b"new":
        write_owned_files({tmp_path / name: content})
    assert (tmp_path / name).read_bytes() == b"new"
    assert {path.name for path in tmp_path.iterdir()} == {name, MANIFEST_NAME}


def test_restored_user_file_is_not_owned_after_overwrite(tmp_path):
    (path := tmp_path / "a").write_bytes(b"user")
    write_owned_files({path: b"new"}, overwrite=True)
    assert is_owned(path)
    path.write_bytes(b"user")
    assert not is_owned(path)


def test_one_conflict_prevents_all_writes(tmp_path):
    (tmp_path / "b").write_bytes(b"user")
    with pytest.raises(EdgekitError, match=f"Move it:\n  {tmp_path / 'b'}$"):
        write_owned_files({tmp_path / "a": b"new", tmp_path / "b": b"new"}, advice="Move it")
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def test_dangling_link_and_directory_are_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("missing")
    with pytest.raises(EdgekitError, match="link"):
        check_replaceable([tmp_path / "link"])
    with pytest.raises(EdgekitError, match="is a directory"):
        check_replaceable([tmp_path], overwrite=True)


def test_valid_signature_needs_no_manifest(tmp_path):
    for name in "signed", "unsigned":
        (tmp_path / name).touch()
    with pytest.raises(EdgekitError, match=f":\n  {tmp_path / 'unsigned'}$"):
        check_replaceable(
            tmp_path.iterdir(), has_valid_signature=lambda path: path.name == "signed"
        )


def test_only_recorded_and_unchanged_files_are_removed(tmp_path):
    recorded, edited, foreign = paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text("content")
    record_files([recorded, edited, tmp_path / "missing"])
    edited.write_text("edited")
    remove_owned_files(paths)
    assert sorted(tmp_path.glob("[!.]*")) == [edited, foreign]


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (json.dumps({"a": [hashlib.sha256(b"old").hexdigest()]}), True),
        ('{"a": 3}', False),
        ("[1]", False),
        ('{"a": [', False),
    ],
)
def test_stored_manifest_grants_ownership_only_if_well_formed(tmp_path, manifest, expected):
    (tmp_path / "a").write_bytes(b"old")
    (tmp_path / ".edgekit-results.json").write_text(manifest)
    assert is_owned(tmp_path / "a") is expected


def test_concurrent_writers_are_all_recorded(tmp_path):
    paths = [tmp_path / str(index) for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: write_owned_files({path: b"content"}), paths))
    assert all(map(is_owned, paths))


def test_next_write_removes_partial_file_of_killed_process(tmp_path):
    status = subprocess.call([sys.executable, "-c", KILLED_WRITER, tmp_path / "a"])
    assert status == -signal.SIGKILL
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    with write_atomically(tmp_path / "b"):
        pass
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def test_cleanup_keeps_active_recent_and_user_partial_files(tmp_path):
    remote, expired = (tmp_path / f".{name}.edgekit-00000000-1-0.partial" for name in "ab")
    user_file = tmp_path / ".download.partial"
    with write_atomically(tmp_path / "active"):
        for path in remote, expired, user_file:
            path.touch()
        for path in expired, user_file:
            os.utime(path, (0, 0))
        remove_partial_files(tmp_path)
    assert set(tmp_path.iterdir()) == {tmp_path / "active", remote, user_file}
    remove_partial_files(tmp_path, is_locked=True)
    assert set(tmp_path.iterdir()) == {tmp_path / "active", user_file}


def test_full_disk_error_names_final_path(tmp_path):
    with pytest.raises(OSError, match=r"map\.png'"), write_atomically(tmp_path / "map.png"):
        raise OSError(errno.ENOSPC, "No space left on device")
