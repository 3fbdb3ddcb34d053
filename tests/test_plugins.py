"""Third-party plugins, with the metadata that pip would install."""

import json
import os

import pytest

from edgekit import inventory
from tests.commands import run_edgekit
from tests.training.runs import TINY

DETECTOR_SOURCE = """
import edgekit
from torch import nn

class Tiny(edgekit.Detector):
    def __init__(self, width: int = 8):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 1, 1))

    def forward(self, images):
        return self.net(images)
"""  # noqa: E501


COMPONENTS_SOURCE = """
import albumentations, pathlib
from lightning.pytorch import Callback, loggers

class MaxValueRecorder(Callback):
    def __init__(self, path: pathlib.Path):
        self.path = path

    def on_train_batch_start(self, trainer, module, batch, index):
        self.path.write_text(str(batch["images"].max().item()))

class PluginLogger(loggers.CSVLogger):
    pass

class ClipValues(albumentations.ImageOnlyTransform):
    def __init__(self, max_value: int, p: float = 1):
        super().__init__(p=p)
        self.max_value = max_value

    def apply(self, image, **_):
        return image.clip(0, self.max_value)
"""


def install_plugin(site, name, source, entry_points):
    (site / name / "recipes").mkdir(parents=True)
    (site / name / "__init__.py").write_text(source)
    (info := site / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[edgekit.detectors]\n{entry_points}\n")


@pytest.fixture(scope="module")
def subprocess_options(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    recipes = "[edgekit.recipes]\ngood = good.recipes"
    install_plugin(
        site, "good", DETECTOR_SOURCE, f"tiny = good:Tiny\nduplicate = good:Tiny\n{recipes}"
    )
    (site / "good/recipes/mine.yaml").write_text("extends: quickstart\ndetector: {name: tiny}")
    recipes = "[edgekit.recipes]\nbad = bad.missing"
    source = "print('noise')\nimport not_installed"
    install_plugin(site, "bad", source, f"broken = bad:X\nduplicate = bad:X\n{recipes}")
    groups = {"callbacks": "mark = parts:MaxValueRecorder", "loggers": "table = parts:PluginLogger"}
    groups["transforms"] = "ClipValues = parts:ClipValues"
    install_plugin(
        site,
        "parts",
        COMPONENTS_SOURCE,
        "".join(f"[edgekit.{k}]\n{v}\n" for k, v in groups.items()),
    )
    return {"env": os.environ | {"PYTHONPATH": str(site)}}


def test_minimal_plugin_trains_with_head_despite_broken_plugin(subprocess_options, tmp_path):
    overrides = [
        f"trainer.callbacks=[{{name: mark, path: '{tmp_path / 'mark'}'}}]",
        "trainer.loggers=[table]",
        "data.augment.transforms=[{name: ClipValues, max_value: 70}]",
    ]
    run_edgekit(
        "train",
        "mine",
        *TINY,
        *overrides,
        "detector.width=4",
        "--out",
        tmp_path,
        **subprocess_options,
    )
    for csv_name in "metrics.csv", "lightning_logs/version_0/metrics.csv":
        assert "loss/head" in (tmp_path / csv_name).read_text()
    assert (tmp_path / "mark").read_text() == "70"

    process = run_edgekit("test", tmp_path / "best.ckpt", status=2)
    assert "Install good." in process.stderr


def test_list_shows_origins_and_failures(subprocess_options):
    listed = json.loads(run_edgekit("list", "--json", **subprocess_options).stdout)
    errors = {(item["name"], item["origin"]): item["error"] for item in listed["detectors"]}
    assert errors["tiny", "good"] is errors["pidinet", "edgekit-vision"] is None
    assert "No module named 'not_installed'" in errors["broken", "bad"]
    assert "good (good:Tiny)" in errors["duplicate", "bad"]
    assert "bad (bad:X)" in errors["duplicate", "good"]
    recipes = {item["name"]: item for item in listed["recipes"]}
    assert recipes["mine"]["origin"] == "good"
    assert "bad.missing" in recipes["bad"]["error"]


def test_import_check_isolates_crashes_and_timeouts(tmp_path, monkeypatch):
    log = tmp_path / "processes"
    valid_source = (
        f"import os\nprint(os.getpid(), file=open({str(log)!r}, 'a'), flush=True)\nclass X: ..."
    )
    sources = {
        "first": valid_source,
        "second": valid_source,
        "killed": "import os\nos.kill(os.getpid(), 9)",
        "quits": "import os\nos._exit(0)",
        "last": valid_source,
        "hangs": "import time\ntime.sleep(600)",
    }
    for name, source in sources.items():
        install_plugin(tmp_path, f"{name}_plugin", source, f"{name} = {name}_plugin:X")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    *plugins, blocking_plugin = (f"detectors:{name}" for name in sources)

    first, second, killed, exit_error, last = inventory._collect_import_errors(plugins).values()
    assert first == second == last == ""
    assert "exited with status -9" in killed
    assert "exited with status 0" in exit_error
    first_pid, second_pid, last_pid = log.read_text().split()
    assert first_pid == second_pid != last_pid

    monkeypatch.setattr(inventory, "_IMPORT_TIMEOUT_SECONDS", 1)
    assert "timed out" in inventory._collect_import_errors([blocking_plugin])[blocking_plugin]
