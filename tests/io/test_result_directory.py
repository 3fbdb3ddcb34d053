"""`ResultDirectory` loses neither the previous result nor a user's files."""

import errno
from pathlib import Path

import pytest

from edgekit import EdgekitError
from edgekit.io.result_directory import ResultDirectory


def read_visible_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


@pytest.fixture
def results(tmp_path):
    results = ResultDirectory(tmp_path, ("a", "b", "c"))
    results.write({"a": "old", "c": "old"})
    return results


def test_write_replaces_whole_previous_result(results):
    (results.path / "notes").write_text("user")
    results.write({"a": "new", "b": "new"})
    assert read_visible_files(results.path) == {"a": "new", "b": "new", "notes": "user"}


@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_user_file_is_replaced_only_with_overwrite(results, name):
    (results.path / name).write_text("user")
    expected = read_visible_files(results.path)
    with pytest.raises(EdgekitError, match="--overwrite"):
        results.write({"a": "new", "b": "new"})
    assert read_visible_files(results.path) == expected
    ResultDirectory(results.path, results.names, overwrite=True).write({name: "new"})
    assert read_visible_files(results.path) == {name: "new"}


@pytest.mark.parametrize(("method_name", "expected_a"), [("open", "old"), ("replace", "new")])
def test_failed_write_can_be_retried(results, monkeypatch, method_name, expected_a):
    original_method = getattr(Path, method_name)

    def fail_for_b(path, *args, **kwargs):
        if path.name.startswith(".b."):
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_method(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method_name, fail_for_b)
        with pytest.raises(OSError, match=f"No space.*{results.path / 'b'}"):
            results.write({"a": "new", "b": "new"})
    assert read_visible_files(results.path) == {"a": expected_a, "c": "old"}
    assert not list(results.path.glob("*.partial"))
    results.write({"a": "newer", "b": "newer"})
    assert read_visible_files(results.path) == {"a": "newer", "b": "newer"}


def test_check_detects_read_only_directory(tmp_path, monkeypatch):
    def raise_permission_error(dir):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", raise_permission_error)
    with pytest.raises(EdgekitError, match=r"Cannot write into .*new: Permission denied"):
        ResultDirectory(tmp_path / "new", ["a"]).check()
