"""The library leaves its host process unchanged, and the command exits cleanly."""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.commands import run_edgekit
from tests.training.runs import TINY

# Prints the process's state before and after it uses the library, and after it opts in.
HOST_SCRIPT = """
import ctypes, gc, json, sys
from PIL import Image

allocator_calls = set()

def record_symbol_lookup(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] in ("mallopt", "malloc_trim"):
        allocator_calls.add(arguments[1])

def print_state():
    gc_state = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
    print(json.dumps([sorted(allocator_calls), gc_state, Image.MAX_IMAGE_PIXELS]))

sys.addaudithook(record_symbol_lookup)
print_state()

import numpy as np
import edgekit
from edgekit.training import train

edgekit.load(device="cpu")(np.zeros((64, 64, 3), np.uint8))
train("quickstart", sys.argv[1:], "run")
print_state()
edgekit.tune_allocator()
print_state()
"""

COMMAND_SCRIPT = """
import atexit
from edgekit._utils.allocator import is_allocator_tuned
from edgekit.cli import main

atexit.register(lambda: print(is_allocator_tuned()))
main()
"""

requires_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def run_script(script, *arguments, variables=None, **options):
    environment = {key: value for key, value in os.environ.items() if "MALLOC_" not in key}
    command = [sys.executable, "-c", script, *arguments]
    environment |= variables or {}
    return subprocess.check_output(command, env=environment, text=True, **options).splitlines()


@requires_glibc
def test_library_changes_no_process_setting_unless_asked(tmp_path):
    lines = run_script(HOST_SCRIPT, *TINY, "trainer.max_steps=2", cwd=tmp_path)
    initial_state, final_state, tuned_state = map(json.loads, lines)
    assert final_state == initial_state
    assert (initial_state[0], tuned_state[0]) == ([], ["mallopt"])


@requires_glibc
@pytest.mark.parametrize(
    ("variables", "expected"), [({}, "True"), ({"MALLOC_TRIM_THRESHOLD_": "131072"}, "False")]
)
def test_command_tunes_allocator_unless_environment_does(variables, expected):
    assert run_script(COMMAND_SCRIPT, "--help", variables=variables)[-1] == expected


def test_error_message_is_last_output_after_importing_torch(tmp_path):
    process = run_edgekit("train", "quickstart", "seed=x", status=2, cwd=tmp_path)
    assert "nanobind" not in process.stderr
    assert process.stderr.splitlines()[-1].startswith("Error: Recipe quickstart: seed is 'x'")
