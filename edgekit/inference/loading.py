"""`edgekit.load`: opening a model, and applying the user's settings to it."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from edgekit.config.bands import SensorRanges
from edgekit.errors import EdgekitError
from edgekit.images import Bands
from edgekit.images.extra_files import ExtraBands
from edgekit.inference.backends.exported import ONNX_SUFFIX, ExportedModel
from edgekit.inference.backends.factory import Precision
from edgekit.inference.predictor import Predictor
from edgekit.inference.preprocessing import DetailLevel
from edgekit.inference.size_options import check_detail, check_tile
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.sources import resolve_model
from edgekit.recipe import apply_model_overrides

if TYPE_CHECKING:
    import torch


def load(
    name_or_path: str | os.PathLike[str] = "default",
    *,
    device: "str | torch.device" = "auto",
    scales: Sequence[float] | None = None,
    crf: bool | None = None,
    tile: int | None = None,
    max_side: int | None = None,
    detail: DetailLevel | None = None,
    bands: Bands | None = None,
    sensor_range: SensorRanges | None = None,
    extra_bands: ExtraBands | None = None,
    precision: Precision = "auto",
    overrides: Iterable[str] = (),
) -> Predictor:
    """Load a model for prediction.

    Args:
        name_or_path: The name of a shipped model, a checkpoint, an exported ONNX file, a run
            directory, `hf://OWNER/NAME` or `wandb://ENTITY/PROJECT/ARTIFACT:ALIAS`.
        device: A torch device, or "auto" for a GPU if there is one.
        scales: The resize factors to average over. Defaults to the recipe's `predict.scales`.
        crf: Whether the dense CRF refines saliency. Defaults to the recipe's `predict.crf`.
        tile: The side length of a large image's tiles, which bounds the memory use.
        max_side: Longer images, and so their maps, are downscaled to this length.
        detail: The network's input size, as a factor on the model's working size, or "native". By
            default only much larger images are downscaled. The maps keep the image's size.
        bands: The bands to use, counted from 1. Defaults to those that the model was trained on.
        sensor_range: The values of black and white in images of more than 8 bits, or such a pair
            for each band. Defaults to those of the model's training images, or else to each
            image's own.
        extra_bands: The pattern of the files with further bands, such as "depth/<name>.png", or one
            for each file. By default, they are searched where the training images had theirs.
        precision: "auto", "float32", or on a GPU "float16" or "bfloat16". "auto" is float32, except
            that some models use 8-bit integers on the CPU. The head always uses float32.
        overrides: Recipe keys under `detector` or `predict`, such as "detector.steps=3".

    Returns:
        The model, which is called on images.

    Raises:
        EdgekitError: If the model cannot be opened, or an option is invalid or cannot apply to it.
    """
    overrides = list(overrides)
    if scales is not None:
        overrides.append(f"predict.scales={[float(scale) for scale in scales]}")
    if crf is not None:
        overrides.append(f"predict.crf={crf}")
    predictor = Predictor(
        _open_model(name_or_path, overrides),
        device,
        tile=tile,
        max_side=max_side,
        detail=detail,
        bands=bands,
        sensor_range=sensor_range,
        extra_bands=extra_bands,
        precision=precision,
    )
    check_tile(predictor.backend, tile)
    check_detail(predictor.backend, predictor.config, detail)
    return predictor


def _open_model(
    name_or_path: str | os.PathLike[str], overrides: list[str]
) -> Checkpoint | ExportedModel:
    path = resolve_model(name_or_path)
    if path.suffix.lower() != ONNX_SUFFIX:
        return apply_model_overrides(Checkpoint.open(path), overrides)
    if overrides:
        raise EdgekitError(
            f"The settings of {name_or_path} are fixed. Export it again with --set {overrides[0]}."
        )
    return ExportedModel.open(path)
