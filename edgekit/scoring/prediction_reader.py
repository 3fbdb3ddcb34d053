"""Resizing, inversion and nodata handling of the predictions that are read from files."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from edgekit.errors import EdgekitError
from edgekit.images import ImageFile, Map
from edgekit.labels import Labels
from edgekit.scoring.predictions import LoadedPrediction, prefix_errors
from edgekit.scoring.validation import IgnoreMask, is_inverted, validate_inputs

_NODATA_MODES = ("ignore", "zero")


@dataclass(frozen=True)
class PredictionReader:
    """Applies the options of `pair_folders` to the predictions of a task of lines or of regions."""

    is_thin: bool
    resize: bool
    invert: bool | None
    nodata: str | None

    def __post_init__(self) -> None:
        if self.nodata is not None and self.nodata not in _NODATA_MODES:
            raise EdgekitError(f"nodata must be 'ignore' or 'zero', got {self.nodata!r}.")

    def prepare(
        self, file: ImageFile, loaded: LoadedPrediction, labels: Labels, ignore: IgnoreMask
    ) -> tuple[Map, IgnoreMask]:
        """Return the map that `file` is scored as against `labels`, and the new ignore mask."""
        prediction, valid = loaded
        with prefix_errors(file):
            if self.resize and prediction.shape != labels.shape[1:]:
                prediction, valid = _resize_prediction(prediction, valid, labels.shape[1:])
            validate_inputs(prediction, labels)
            if self.invert:
                prediction = 255 - prediction
            if valid is not None:
                prediction, ignore = prediction * valid, self._merge_nodata(~valid, ignore)
        return prediction, ignore

    def check_polarity(
        self, file: ImageFile, prediction: Map, labels: Labels, ignore: IgnoreMask
    ) -> None:
        """Raise an `EdgekitError` if the polarity of a prepared map contradicts `invert`."""
        # A saliency model can select the background, so an explicit polarity is final there.
        is_checked = self.invert is None or (self.invert and self.is_thin)
        if is_checked and is_inverted(prediction, labels, ignore):
            raise EdgekitError(f"{file} {self.describe_inversion()}")

    def describe_inversion(self) -> str:
        """Return the predicate of an error message about a prediction of the wrong polarity."""
        if self.invert:
            return "is bright on black, so --invert makes it dark on white. Omit --invert."
        return (
            "is dark on white, but bright on black is expected. Pass --invert to invert all "
            "predictions, or --no-invert to score them as they are."
        )

    def _merge_nodata(self, invalid: np.ndarray, ignore: IgnoreMask) -> IgnoreMask:
        """Return the ignore mask after `nodata` is applied to the `invalid` pixels."""
        if self.nodata == "ignore":
            return invalid if ignore is None else invalid | ignore
        invalid_count = np.count_nonzero(invalid if ignore is None else invalid & ~ignore)
        if invalid_count and self.nodata is None:
            raise EdgekitError(
                f"{invalid_count:,} pixels are NaN or nodata where the label is valid. Pass "
                "--nodata ignore to exclude them, or --nodata zero to score them as background."
            )
        return ignore


def _resize_prediction(
    prediction: Map, valid: np.ndarray | None, shape: tuple[int, ...]
) -> LoadedPrediction:
    """Resize to `shape` (H, W). A pixel that interpolates an invalid one becomes invalid."""
    height, width = shape
    if prediction.shape == (width, height):
        raise EdgekitError(
            f"The prediction is {width}x{height} and its label {height}x{width} (height x width), "
            "so one is rotated or transposed, which --resize cannot undo. Save both upright."
        )

    def resize(array: np.ndarray) -> np.ndarray:
        return np.array(Image.fromarray(array).resize((width, height), Image.Resampling.BILINEAR))

    resized_valid = None if valid is None else resize((~valid).astype(np.float32)) == 0
    return LoadedPrediction(resize(prediction), resized_valid)
