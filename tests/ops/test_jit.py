import shutil
import subprocess
import sys
from pathlib import Path

from edgekit import _utils
from edgekit.ops import jit

CALLEE_SOURCE = """
from typing import NamedTuple
from edgekit.ops.jit import kernel

class {type_name}(NamedTuple):
    value: int

argument = {type_name}(1)

@kernel
def add_constant(record):
    return record.value + {constant}
"""
CALLER_SOURCE = """
from edgekit.ops.callee import add_constant, argument
from edgekit.ops.jit import kernel

@kernel
def call_callee(record):
    return add_constant(record)

print(call_callee(argument), sum(call_callee.stats.cache_hits.values()))
"""


def test_cache_is_reused_until_imported_kernel_file_changes(tmp_path):
    package = tmp_path / "edgekit" / "ops"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    shutil.copy(jit.__file__, package)
    shutil.copytree(Path(_utils.__file__).parent, package.parent / "_utils")
    (tmp_path / "caller.py").write_text(CALLER_SOURCE)

    def run_caller(**callee_fields):
        """Return the kernel's result and its number of cache hits."""
        (package / "callee.py").write_text(CALLEE_SOURCE.format(**callee_fields))
        command = [sys.executable, "-B", "-c", "import caller"]
        return [*map(int, subprocess.check_output(command, cwd=tmp_path).split())]

    assert run_caller(type_name="Original", constant=10) == [11, 0]
    (package / "unrelated.py").write_text("value = 1")
    assert run_caller(type_name="Original", constant=10) == [11, 1]
    assert run_caller(type_name="Renamed", constant=20) == [21, 0]
