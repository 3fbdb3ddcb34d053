"""The cached raw maps of a model that does not train: a teacher, or a frozen detector."""

from collections.abc import Iterable
from itertools import tee
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from edgekit._utils.console import track_progress
from edgekit.config.bands import BandConfig
from edgekit.errors import EdgekitError
from edgekit.images import convert_to_display, scale_bands
from edgekit.inference.predictor import Predictor
from edgekit.io.files import compute_cache_key, write_atomically
from edgekit.models.checkpoint import Checkpoint


class TeacherMapCache:
    """One .npy file per image, keyed by the model and the pixels, so runs can share a directory.

    Args:
        checkpoint: The teacher. Its head is not used.
        directory: The directory of the files.
        bands: The channels of the images, if they are not RGB.
    """

    def __init__(
        self, checkpoint: Checkpoint, directory: Path, bands: BandConfig | None = None
    ) -> None:
        self._checkpoint, self._directory = checkpoint.without_head(), directory
        settings = checkpoint.config.model_dump_json(include={"task", "detector", "predict"})
        self._model_key = f"{settings} {self._checkpoint.compute_digest()}"
        self._bands = bands

    def compute_missing(
        self, images: Iterable[NDArray], image_count: int, device: torch.device
    ) -> None:
        """Compute the maps whose files are missing or truncated.

        Args:
            images: The samples' images (H, W, C).
            image_count: Their number, for the progress bar.
            device: The device to run the teacher on.
        """
        # Crops are taken at the native scale, so the maps are predicted at that scale too.
        predictor = Predictor(self._checkpoint, device, detail="native", precision="float32")
        images = track_progress(images, image_count, "Computing teacher maps")
        entries = ((image, self.get_path(image)) for image in images)
        inputs, outputs = tee((image, path) for image, path in entries if not _is_complete(path))
        predictions = predictor.predict_maps(self._convert_channels(image) for image, _ in inputs)
        for maps, (_, path) in zip(predictions, outputs, strict=True):
            with write_atomically(path) as file:
                np.save(file, maps.raw)

    def get_path(self, image: NDArray) -> Path:
        """Return the path of the map of `image`, whether or not the file exists."""
        key = f"{self._model_key} {self._bands.ranges}" if self._bands else self._model_key
        return self._directory / f"{compute_cache_key(key, image)}.npy"

    def _convert_channels(self, image: NDArray) -> NDArray:
        """Give an RGB teacher the color channels, and any other teacher its own ranges."""
        config, channel_count = self._checkpoint.config, image.shape[2]
        if config.resolve_bands() is None:
            return convert_to_display(image)
        if channel_count != config.in_channels:
            raise EdgekitError(
                f"The teacher takes {config.in_channels} channels, but the data has "
                f"{channel_count}. Read the bands that the teacher was trained on."
            )
        if not (self._bands and config.bands) or self._bands.ranges == config.bands.ranges:
            return image
        lows, highs = np.array(self._bands.ranges).T
        values = lows + (highs - lows) * (image / 255 if image.dtype == np.uint8 else image)
        return scale_bands(values, config.bands.ranges)


def _is_complete(path: Path) -> bool:
    """Check the header and the length of a .npy file, without reading its values."""
    try:
        np.load(path, mmap_mode="r")
    except (FileNotFoundError, EOFError, ValueError):
        return False
    return True
