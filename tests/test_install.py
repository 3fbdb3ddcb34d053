"""Installs from a wheel or a git URL, outside the checkout and read-only."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from functools import partial
from importlib.metadata import distribution, distributions, packages_distributions
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from skimage import data

from tests.commands import run_edgekit
from tests.training.runs import TINY

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with only the build's inputs, without artifacts of earlier builds."""
    copy = tmp_path_factory.mktemp("source")
    for directory in ("edgekit", "recipes", "light"):
        artifacts = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
        shutil.copytree(ROOT / directory, copy / directory, ignore=artifacts)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        subprocess.run(["git", *arguments], cwd=copy, check=True, capture_output=True)
    return copy


def install(requirement, site):
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "-t", site, requirement], check=True)


def copy_compiled_kernels(site):
    """Save a minute of compilation. numba accepts a cached kernel for any identical source."""
    for path in (ROOT / "edgekit").rglob("*.nb[ic]"):
        (destination := site / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copy(path, destination)


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_wheel_and_git_installs_are_complete_and_run_read_only(source, tmp_path):
    site, from_git = tmp_path / "site", tmp_path / "from-git"
    install(f"git+{source.as_uri()}", from_git)
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, source], check=True)
    install(next(tmp_path.glob("*.whl")), site)
    for installed in (site, from_git):
        assert read_files(installed / "edgekit") == read_files(source / "edgekit")
        assert read_files(installed / "edgekit_recipes") == read_files(source / "recipes")

    copy_compiled_kernels(from_git)
    environment = os.environ | {"PYTHONPATH": str(from_git)}
    run_edgekit("train", "quickstart", *TINY, cwd=tmp_path, env=environment)

    # Permissions do not restrict root, so a file blocks the creation of each cache directory.
    for package in site.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    installed_files = read_files(site)
    cache = tmp_path / "cache"
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(cache)}
    environment.pop("NUMBA_CACHE_DIR", None)
    options = {"cwd": tmp_path, "env": environment}

    Image.fromarray(data.astronaut()[:90, :120]).save(tmp_path / "photo.jpg")
    command = "predict", "photo.jpg", "--out", "edges", "--raw", "--nms"
    run_edgekit(*command, **options)
    assert Image.open(tmp_path / "edges/photo.png").getextrema()[1] > 50
    assert read_files(site) == installed_files

    kernels = {path: path.stat().st_mtime_ns for path in cache.rglob("*.nb[ic]")}
    assert kernels
    run_edgekit(*command, **options)
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*.nb[ic]")} == kernels


def parse_names(requirements):
    return {
        re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")
        for requirement in requirements
    }


def list_dependencies(package):
    return parse_names(
        requirement for requirement in package.requires if "extra ==" not in requirement
    )


def test_light_install_has_same_files_and_runs_without_torch(source, tmp_path):
    site, stub_directory = tmp_path / "site", tmp_path / "stub_directory"
    install(f"git+{source.as_uri()}#subdirectory=light", site)
    assert read_files(site / "edgekit") == read_files(source / "edgekit")
    (light,) = distributions(path=[str(site)])
    assert not re.search("torch|lightning|wandb|timm", " ".join(light.requires))

    copy_compiled_kernels(site)
    stub_directory.mkdir()
    excluded = list_dependencies(distribution("edgekit-vision")) - list_dependencies(light)
    modules = [
        name
        for name, providers in packages_distributions().items()
        if excluded & parse_names(providers)
    ]
    assert {"torch", "skimage", "imagecodecs"} <= set(modules)
    for name in modules:
        (stub_directory / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": f"{stub_directory}{os.pathsep}{site}"},
    }
    Image.fromarray(data.astronaut()[:90, :120]).save(tmp_path / "photo.jpg")
    run_edgekit("predict", "photo.jpg", "--out", "edges", **options)
    run_edgekit("predict", "photo.jpg", "--out", "vectors", "--format", "svg", **options)
    label = np.array(Image.open(tmp_path / "edges/photo.png")) > 60
    (tmp_path / "labels").mkdir()
    savemat(tmp_path / "labels/photo.mat", {"edge": label}, do_compression=True)
    scores = json.loads(run_edgekit("eval", "edges", "labels", "--json", **options).stdout)
    assert scores["crisp"]["ods"] > 0.9
    assert "pip install ." in run_edgekit("train", "quickstart", status=2, **options).stderr


@pytest.mark.cluster
def test_light_install_is_small_and_full_install_resolves_with_related_packages(source, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    pip = [tmp_path / "venv/bin/pip", "--quiet", "install"]
    # These peers install only on Python 3.12: pysodmetrics pins a scikit-image without newer
    # wheels, and pyEdgeEval's build script relies on the old semantics of `locals()`.
    if sys.version_info < (3, 13):
        arguments = ["pyEdgeEval"]
    else:
        arguments = [
            "--python-version=3.12",
            "--only-binary=:all:",
            f"--target={tmp_path / 'site'}",
        ]
    subprocess.run([*pip, "--dry-run", source, "pysodmetrics", *arguments], check=True)
    subprocess.run([*pip, source / "light"], check=True)
    assert sum(path.lstat().st_size for path in (tmp_path / "venv").rglob("*")) <= 1.1e9

    (tmp_path / "labels").mkdir()
    Image.fromarray(data.astronaut()[:90, :120]).save(tmp_path / "photo.jpg")
    command = partial(subprocess.check_output, cwd=tmp_path, text=True)
    command(["venv/bin/edgekit", "predict", "photo.jpg", "--out", "edges"])
    edges = Image.open(tmp_path / "edges/photo.png")
    edges.point(lambda level: 255 * (level > 60)).save(tmp_path / "labels/photo.png")
    scores = json.loads(command(["venv/bin/edgekit", "eval", "edges", "labels", "--json"]))
    assert scores["crisp"]["ods"] > 0.9


@pytest.mark.parametrize("command", ["--help", "list", "eval --help"])
def test_informational_commands_do_not_import_torch(command):
    process = run_edgekit(*command.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numba"}
