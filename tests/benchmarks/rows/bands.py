"""Predicting RGB-D images whose depth is in a second, 16-bit file."""

from pathlib import Path

from tests.benchmarks.rows import Job, Row, make_command_job, make_python_job

_SIDE_LENGTH = 384
_TORCH_SCRIPT = """
import sys, numpy as np, torch
from pathlib import Path
from PIL import Image
from edgekit.models.checkpoint import Checkpoint
root = Path(sys.argv[1])
checkpoint = Checkpoint.open(root / "model.ckpt")
model, (low, high) = checkpoint.build_model(), np.float32(checkpoint.config.bands.ranges).T
for path in (root / "images/test").iterdir():
    values = np.dstack([Image.open(path), Image.open(root / "depth/test" / path.name)])
    images = torch.from_numpy((values - low) / (high - low)).permute(2, 0, 1)[None]
    with torch.inference_mode():
        Image.fromarray((255 * model(images)[0, 0]).byte().numpy()).save(root / path.name)
"""


def write_inputs(directory: Path, image_count: int) -> Path:
    """Write the scenes and `default` with a fourth channel, and return the model's path."""
    from edgekit.config.bands import BandConfig, ExtraFileLayout
    from edgekit.models.checkpoint import Checkpoint
    from edgekit.recipe import load_recipe
    from edgekit.training.initialization import build_initial_model
    from tests.rgbd import write_scenes

    write_scenes(directory, _SIDE_LENGTH, test=image_count)
    model = build_initial_model(
        load_recipe("default/finetune"), Checkpoint.open("default"), 4, False
    )
    bands = BandConfig(
        counts=(3, 1),
        ranges=(*[(0, 255)] * 3, (0, 5000)),
        extra_files=ExtraFileLayout(patterns=("depth",), image_directory="images"),
    )
    Checkpoint(model.get_config(bands=bands), model.state_dict()).save(directory / "model.ckpt")
    return directory / "model.ckpt"


def prepare_command(directory: Path, image_count: int) -> Job:
    options = "--model", write_inputs(directory, image_count), "--out", directory / "maps"
    return make_command_job("predict", directory / "images", *options)


def prepare_torch_script(directory: Path, image_count: int) -> Job:
    write_inputs(directory, image_count)
    return make_python_job("-c", _TORCH_SCRIPT, directory)


def prepare_many(directory: Path, image_count: int) -> Job:
    import edgekit

    model = edgekit.load(write_inputs(directory, image_count))
    paths = sorted((directory / "images/test").iterdir())
    return lambda: list(model.many(paths))


ROWS = [
    Row(
        "`predict`, RGB and 16-bit depth",
        prepare_command,
        10,
        "images",
        "The same network in a torch script",
        prepare_torch_script,
    ),
    Row("`model.many`, RGB and 16-bit depth", prepare_many, 10, "images"),
]
