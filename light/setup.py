"""The same package with fewer dependencies, for applications that only predict and score.

It has the same distribution name, and a version that ends in `+light`. Either install therefore
replaces the other, and their files never conflict.
"""

import re
import tomllib
from pathlib import Path

from setuptools import setup

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
EXCLUDED_DEPENDENCIES = {
    "albumentations",
    "cloudpickle",
    "filelock",
    "imagecodecs",
    "lightning",
    "networkx",
    "onnx",
    "onnxscript",
    "scikit-image",
    "tensorboard",
    "timm",
    "torch",
    "torchmetrics",
    "torchvision",
    "wandb",
}

pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))
project, layout = pyproject["project"], pyproject["tool"]["setuptools"]
entry_point_groups = project["entry-points"] | {"console_scripts": project["scripts"]}
setup(
    name=project["name"],
    version=f"{project['version']}+light",
    description=project["description"],
    python_requires=project["requires-python"],
    # Environment markers are removed: without torch, ONNX Runtime is the only backend, so pip must
    # fail on a Python version that it has no build for.
    install_requires=[
        requirement.partition(";")[0]
        for requirement in project["dependencies"]
        if re.split(r"[^\w.-]", requirement)[0] not in EXCLUDED_DEPENDENCIES
    ],
    entry_points={
        group: [f"{name} = {target}" for name, target in entries.items()]
        for group, entries in entry_point_groups.items()
    },
    package_dir={package: f"../{path}" for package, path in layout["package-dir"].items()},
    package_data=layout["package-data"],
)
