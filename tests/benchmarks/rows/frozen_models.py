"""The models with a frozen DINOv2, against the same networks in torch and timm."""

from functools import partial

import numpy as np
from PIL import Image

from tests.benchmarks.commands import DATA
from tests.benchmarks.rows import Row


def read_images(count):
    paths = sorted((DATA / "bsds500" / "images" / "val").glob("*.jpg"))[:count]
    return [np.array(Image.open(path).resize((160, 160))) for path in paths]


def prepare_model(name, directory, count):
    import edgekit

    model, images = edgekit.load(name, device="cpu"), read_images(count)
    model(images[0])  # This creates the session.
    return lambda: [model(image) for image in images]


def prepare_torch_module(name, directory, count):
    import torch

    import edgekit

    module = edgekit.load(name, device="cpu").module()
    images = torch.from_numpy(np.stack(read_images(count))).permute(0, 3, 1, 2) / 255
    module(images[:1])  # This loads the transformer.
    return lambda: [module(image) for image in images.split(1)]


ROWS = [
    Row(
        f'`edgekit.load("{name}")(image)`',
        partial(prepare_model, name),
        1,
        "images of 160 x 160",
        "torch and timm",
        partial(prepare_torch_module, name),
    )
    for name in ("large", "skeleton")
]
