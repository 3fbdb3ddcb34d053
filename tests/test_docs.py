"""The manual's `bash` and `python` blocks are run. Those fenced `sh` or `py` need more than CI."""

import doctest
import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.ndimage import gaussian_filter
from typer.testing import CliRunner

from edgekit.cli import app
from edgekit.datasets.shapes import Shapes
from edgekit.images import quantize, write_png
from edgekit.recipe import Recipe, list_recipe_files
from tests.commands import run_forked_edgekit
from tests.miniatures import save_image

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Create the files that the manual's examples read, and change to their directory."""
    shapes = Shapes("edge", size=64, train=4, val=2, test=3)
    for split in ("train", "val", "test"):
        for source in shapes.sources(split):
            sample, name = source.read(), f"{source.name}.png"
            write_png(tmp_path / "my-data/images" / split / name, sample.photo)
            write_png(tmp_path / "my-data/labels" / split / name, quantize(sample.labels[0]))
            if split == "test":
                write_png(tmp_path / "photos" / name, sample.photo)
                for directory, blur in (("maps", 1), ("other-maps", 2)):
                    blurred = gaussian_filter(sample.labels.mean(0), blur)
                    write_png(tmp_path / directory / name, quantize(blurred / blurred.max()))
    save_image(tmp_path / "photo.jpg", sample.photo)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def run_shell(block):
    """Plain `edgekit` lines run in this process, which saves importing torch for each."""
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    lines = list(filter(None, lines))
    if any(words[0] != "edgekit" or {"|", ">", "&&"} & set(words) for words in lines):
        subprocess.run(["bash", "-euo", "pipefail", "-c", block], check=True)
        return
    for words in lines:
        if words[1] == "sweep":  # Its runs are subprocesses, which are then forked too.
            run_forked_edgekit(*words[1:])
            continue
        result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
@pytest.mark.usefixtures("example_directory")
def test_page_examples_run(page):
    names = {"__name__": "__main__"}
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        else:
            run_shell(block)


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in sorted((ROOT / "edgekit").rglob("*.py"))
        if ">>> " in path.read_text()
    ],
)
def test_doctests_pass(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed


def test_manual_builds_strictly(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    assert (tmp_path / "index.html").exists()


def test_reference_documents_every_recipe_key():
    schema, reference = Recipe.model_json_schema(), (ROOT / "docs/recipes.md").read_text()
    keys = {
        key
        for section in (schema, *schema["$defs"].values())
        for key in section.get("properties", ())
    }
    assert {key for key in keys if f"`{key}`" not in reference} == set()


def test_results_page_names_every_recipe():
    results = (ROOT / "docs/results.md").read_text()
    assert [name for name in list_recipe_files() if f"`{name}`" not in results] == []
