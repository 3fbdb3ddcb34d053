"""Commands import only what they need."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
from PIL import Image

from edgekit import inventory
from tests.test_plugins import install_plugin

COMMANDS_SCRIPT = """
import json, sys
from edgekit.cli import app

for command in sys.argv[1:]:
    app(command.split(), standalone_mode=False)
print(json.dumps(list(sys.modules)))
"""
KERNEL_SOURCE = """
import sys
import numba, numpy as np
from edgekit._utils.kernel_cache import enable_fast_loading

@enable_fast_loading
@numba.njit(cache=True)
def find_positive(values):
    return np.nonzero(np.diff(values) > 0)[0]

indices = find_positive(np.array([1, 3, 2, 5]))
print(*indices, len(find_positive.stats.cache_hits), "numba.np.arraymath" in sys.modules)
"""


def test_commands_without_neural_network_do_not_import_torch(tmp_path):
    label = np.zeros((24, 32), np.uint8)
    label[10] = 255
    for index, directory in np.ndindex(6, 2):
        path = tmp_path / "set" / ("images", "labels")[directory] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(index).integers(0, 256, label.shape, np.uint8)
        Image.fromarray(label if directory else noise).save(path)
    commands = [
        "info default",
        "data default/finetune data.root=set",
        "eval set/labels set/labels --out scores",
        "compare scores",
        "list",
    ]
    # Importing the installed plugins is the job of another process, which another test covers.
    stub = "import edgekit.inventory; edgekit.inventory._check_plugins = lambda modules: {}"
    output = subprocess.check_output(
        [sys.executable, "-c", stub + COMMANDS_SCRIPT, *commands], cwd=tmp_path, text=True
    )
    modules = set(json.loads(output.splitlines()[-1]))
    assert "edgekit.reports.comparison" in modules
    assert not modules & {"torch", "lightning", "timm", "onnxruntime"}


def test_metric_dependencies_import_no_kernel_or_file_reader():
    code = "import sys, edgekit.scoring.regions, edgekit.scoring.result; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "edgekit.scoring.settings" in modules
    assert not modules & {"numba", "scipy", "PIL", "edgekit.io.rasters", "edgekit.labels.files"}


def test_plugin_check_is_cached_until_source_changes(tmp_path, monkeypatch):
    install_plugin(tmp_path, "cached_plugin", "class X: ...", "cached = cached_plugin:X")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [os.curdir, str(tmp_path), *sys.path[1:]])
    spy = mock.Mock(wraps=inventory._import_in_subprocess)
    monkeypatch.setattr(inventory, "_import_in_subprocess", spy)

    def check_plugin():
        errors = inventory._check_plugins({"detectors:cached": "cached_plugin"})
        return errors.get("detectors:cached", ""), spy.call_count

    assert check_plugin() == check_plugin() == ("", 1)
    (tmp_path / "cached_plugin/__init__.py").write_text("raise ValueError('edited')")
    for expected_call_count in 2, 3:
        error, call_count = check_plugin()
        assert "edited" in error
        assert call_count == expected_call_count


def test_cached_kernel_loads_without_compiler_implementations(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)
    command = [sys.executable, "kernel.py"]
    compiled, loaded = (subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2))
    assert compiled.split() == ["0", "2", "0", "True"]
    assert loaded.split() == ["0", "2", "1", "False"]
