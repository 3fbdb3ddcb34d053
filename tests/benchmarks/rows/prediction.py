"""Prediction with the shipped models, against the official PiDiNet, the usual fast detector."""

from collections import deque
from functools import cache, partial

import numpy as np
from PIL import Image

import edgekit
from tests.benchmarks.commands import DATA, copy_files_cyclically
from tests.benchmarks.inference import (
    build_call_arguments,
    load_official_pidinet,
    run_official_command,
)
from tests.benchmarks.inputs import IMAGES, select_paths
from tests.benchmarks.rows import Row, make_command_job, make_python_job

PEER, WEIGHTS = "Official PiDiNet", DATA / "pidinet" / "weights" / "table5_pidinet.pth"
load_model = cache(edgekit.load)


def copy_images(directory, count):
    return copy_files_cyclically(IMAGES, directory / "images", count)


def write_large_image(directory, kilopixels):
    side_length = round((1000 * kilopixels) ** 0.5)
    (directory / "images").mkdir()
    image = Image.open(IMAGES / "100007.jpg").resize((side_length, side_length))
    image.save(directory / "images" / "image.jpg")
    return directory / "images"


def prepare_command(write_input, options, directory, size):
    source = write_input(directory, size)
    return make_command_job("predict", source, *options, "--out", directory / "out", "--overwrite")


def prepare_peer_command(write_input, directory, size):
    arguments = WEIGHTS, "cpu", write_input(directory, size), directory / "out"
    return make_python_job(*build_call_arguments(run_official_command), *arguments)


def prepare_calls(predict, _, count):
    model, paths = load_model(device="cpu"), select_paths(IMAGES, count)
    return lambda: deque(predict(model, paths), maxlen=0)


def prepare_peer_calls(_, count):
    predict, paths = load_official_pidinet(WEIGHTS, "cpu"), select_paths(IMAGES, count)
    return lambda: deque(map(predict, paths), maxlen=0)


def prepare_module(_, count):
    import torch

    module, paths = load_model(device="cpu").module(), select_paths(IMAGES, count)

    @torch.no_grad()
    def predict_images():
        for path in paths:
            module(torch.tensor(np.array(Image.open(path))).permute(2, 0, 1)[None] / 255)

    return predict_images


prepare_peer_directory = partial(prepare_peer_command, copy_images)
prepare_peer_image = partial(prepare_peer_command, write_large_image)


def make_command_row(*options):
    prepare = partial(prepare_command, copy_images, options)
    name = " ".join(["predict", *options])
    return Row(f"`{name}`", prepare, 15, "images", PEER, prepare_peer_directory)


def make_large_image_row(*options):
    prepare = partial(prepare_command, write_large_image, options)
    name = " ".join(["predict", *options])
    return Row(f"`{name}`, one image", prepare, 800, "kilopixels", PEER, prepare_peer_image, 20)


def make_call_row(name, prepare):
    return Row(f"`{name}`", prepare, 5, "images", PEER, prepare_peer_calls)


def make_method_row(name, method_name):
    prepare = partial(prepare_calls, lambda model, paths: map(getattr(model, method_name), paths))
    return make_call_row(name, prepare)


def make_plain_command_row(*arguments):
    def prepare(directory, _):
        return make_command_job(*(argument.format(directory) for argument in arguments))

    return Row(f"`{arguments[0]}`", prepare)


ROWS = [
    make_command_row(),
    make_command_row("--lines"),
    make_command_row("--format", "svg"),
    make_command_row("--format", "csv"),
    make_command_row("--regions"),
    make_command_row("--model", "fine"),
    make_large_image_row(),
    make_large_image_row("--detail", "native"),
    make_method_row("model(image)", "__call__"),
    make_call_row("model.many", partial(prepare_calls, lambda model, paths: model.many(paths))),
    make_method_row("model.lines", "lines"),
    make_method_row("model.trace", "trace"),
    make_method_row("model.extract_graph", "extract_graph"),
    make_method_row("model.segment_regions", "segment_regions"),
    make_call_row("model.module()", prepare_module),
    make_plain_command_row("--help"),
    make_plain_command_row("list"),
    make_plain_command_row("info", "default"),
    make_plain_command_row("export", "default", "--out", "{}/model.onnx", "--overwrite"),
]
