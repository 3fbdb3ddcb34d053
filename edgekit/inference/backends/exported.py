"""An exported ONNX file as a model: its metadata, and the backend that runs it."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self, override

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from edgekit.config.bands import BandConfig
from edgekit.config.base import ComponentConfig, validate
from edgekit.config.model import ModelConfig
from edgekit.config.tasks import TASKS
from edgekit.errors import EdgekitError
from edgekit.inference.backends.base import Probabilities
from edgekit.inference.backends.onnx import ArrayBackend, is_onnx_runtime_installed
from edgekit.inference.backends.onnx_network import OnnxNetwork
from edgekit.inference.backends.tiling import Tiling, compute_spans
from edgekit.models.migrations import EXPORT_FORMAT, migrate_export
from edgekit.registry import __version__

ONNX_SUFFIX = ".onnx"
_RECORD_KEY = "edgekit"


class _ExportRecord(BaseModel):
    format: int
    model: ModelConfig
    tiling: Tiling | None
    """None if the graph needs the whole image."""


def build_metadata(config: ModelConfig, tiling: Tiling | None) -> dict[str, str]:
    """Build an export's metadata: plain keys for other programs, and a record for `ExportedModel`.

    Exports are distributed, so the metadata omits the names of the user's files and directories.
    Only the relative layout of the extra bands remains, because prediction needs it.
    """
    config = config.model_copy(
        update={
            "seen": None,
            "detector": ComponentConfig(name=config.detector.name),
            "trained_on": tuple(re.sub(r" \(imported from .*\)", "", x) for x in config.trained_on),
        }
    )
    channel_order = "RGB" if config.resolve_bands() is None else "the training bands"
    record = _ExportRecord(format=EXPORT_FORMAT, model=config, tiling=tiling)
    return {
        "task": config.task,
        "threshold": f"{config.get_threshold():.6g}",
        "working_size": str(config.working_size or "native"),
        "crisp": json.dumps(config.head is not None),
        **({"sensor_range": json.dumps(config.sensor_range)} if config.sensor_range else {}),
        **(_describe_bands(config.bands) if config.bands else {}),
        **({"class_names": json.dumps(config.class_names)} if config.class_names else {}),
        **_describe_class_thresholds(config),
        "input": f"{channel_order}, float32 in [0, 1], (B, {config.in_channels}, H, W)",
        "output": f"probabilities, float32 in [0, 1], (B, {config.num_classes}, H, W)",
        "edgekit_version": __version__,
        _RECORD_KEY: record.model_dump_json(),
    }


def _describe_class_thresholds(config: ModelConfig) -> dict[str, str]:
    thresholds = [round(threshold, 6) for threshold in config.get_class_thresholds()]
    return {"class_thresholds": json.dumps(thresholds)} if len(thresholds) > 1 else {}


def _describe_bands(bands: BandConfig) -> dict[str, str]:
    return {"bands": bands.describe(), "band_ranges": json.dumps(bands.ranges)}


@dataclass(frozen=True)
class ExportedModel:
    """The contents of a file that `edgekit export` wrote.

    Attributes:
        config: The model's configuration, without private data.
        graph: The serialized ONNX model.
        tiling: How the graph can be tiled, or None if it needs the whole image.
        input_shape: (B, C, H, W). A dynamic axis has a name instead of a size.
    """

    config: ModelConfig
    graph: bytes
    tiling: Tiling | None
    input_shape: Sequence[int | str]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read an exported file.

        Raises:
            EdgekitError: If ONNX Runtime is missing, or the file is unreadable or has no metadata.
        """
        if not is_onnx_runtime_installed():
            raise EdgekitError(
                f"Running {path} requires the package onnxruntime, which is not installed and may "
                "have no build for this Python version. Load the model's checkpoint instead."
            )
        from edgekit.inference.backends.onnx_runtime import open_session

        try:
            graph = path.read_bytes()
            session = open_session(graph, 1)
            data = json.loads(session.get_modelmeta().custom_metadata_map.get(_RECORD_KEY, "null"))
        except OSError as error:
            raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None
        except Exception:  # ONNX Runtime's exceptions have no other common base class.
            raise EdgekitError(f"{path} is truncated or damaged, or is not an ONNX file.") from None
        record = validate(_ExportRecord, migrate_export(data, path), str(path))
        return cls(record.model, graph, record.tiling, session.get_inputs()[0].shape)


class ExportedBackend(ArrayBackend):
    """An exported graph. It contains the scales, windows and head, so it runs as one detector."""

    def __init__(self, model: ExportedModel) -> None:
        config = model.config
        super().__init__(TASKS[config.task], is_crisp=False, num_classes=config.num_classes)
        self._network, self._tiling = OnnxNetwork(model.graph), model.tiling
        batch_size, _, height, width = model.input_shape
        self._fixed_batch_size = batch_size if isinstance(batch_size, int) else None
        self._fixed_size = (height, int(width)) if isinstance(height, int) else None

    @property
    @override
    def supports_tiling(self) -> bool:
        return self._tiling is not None and self._fixed_size is None

    @override
    def compute_maps(
        self, images: NDArray, scales: Sequence[float] = (1,), tile: int | None = None
    ) -> tuple[Probabilities, Probabilities]:
        if self._fixed_size is None:
            maps = self._detect_tiled(images, tile)
        elif self.task.is_thin:
            maps = self._detect_in_windows(images, self._fixed_size)
        else:
            maps = self.detect(self.resize(images, self._fixed_size, antialias=True))
            maps = self.resize(maps, images.shape[-2:])
        return maps, maps

    @override
    def detect(self, images: NDArray) -> NDArray:
        if self._fixed_batch_size is None:
            return self._network(images, self._thread_count)
        batch_count = math.ceil(len(images) / self._fixed_batch_size)
        batches = np.resize(images, (batch_count, self._fixed_batch_size, *images.shape[1:]))
        maps = [self._network(batch, self._thread_count) for batch in batches]
        return np.concatenate(maps)[: len(images)]

    @override
    def get_detector_tiling(self, images: NDArray, tile: int | None) -> Tiling | None:
        return self._tiling._replace(side=tile) if self._tiling and tile else self._tiling

    def _detect_in_windows(self, images: NDArray, size: tuple[int, int]) -> NDArray:
        """Run a fixed-size graph on overlapping crops, each mirror-padded to `size`."""
        output = self.allocate_maps(images)
        spans = (
            compute_spans(length, side, side // 4)
            for length, side in zip(images.shape[-2:], size, strict=True)
        )
        for rows, columns in product(*spans):
            crop = images[..., rows.input, columns.input]
            padding = [(0, 0), (0, 0), (0, size[0] - crop.shape[2]), (0, size[1] - crop.shape[3])]
            maps = self.detect(np.pad(crop, padding, mode="symmetric"))
            cropped = maps[..., rows.output_in_tile, columns.output_in_tile]
            output[..., rows.output, columns.output] = cropped
        return output
