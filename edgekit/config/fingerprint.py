"""The record of a model's data that keeps it from being scored on its training images."""

import base64
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from edgekit.config.base import BaseConfig
from edgekit.config.splits import Split

_HASH_BYTES = 32

_Base64Text = Annotated[str, Field(pattern="^[A-Za-z0-9+/]*=*$")]

type SceneBoxes = dict[str, tuple[tuple[int, int, int, int], ...]]
"""The (top, left, bottom, right) of windows, by their scene's pixel count and digest."""


class DatasetFingerprint(BaseConfig):
    """The data that a model was trained, validated and tested on.

    Attributes:
        encoding: The label encoding, as `Encoding.to_dict` returns it.
        split: The source names in each split of the model's main data set.
        hashes: The concatenated 32-byte perceptual hashes of each split's images, in Base64.
            `train` includes the extra data sets, and the training images of `init` and the teacher.
        windows: The windows of scenes in each split. `train` includes the same sets as in `hashes`.
    """

    encoding: dict[str, Any] | None = None
    split: dict[Split, tuple[str, ...]] = Field(default_factory=dict)
    hashes: dict[Split, _Base64Text] = Field(default_factory=dict)
    windows: dict[Split, SceneBoxes] = Field(default_factory=dict)

    def merge_training_hashes(self, earlier: "DatasetFingerprint | None") -> Self:
        """Return a copy that also has the training images of `earlier`, an `init` or a teacher."""
        if not earlier:
            return self
        merged = np.concatenate([self.unpack_hashes("train"), earlier.unpack_hashes("train")])
        train_hashes = base64.b64encode(np.unique(merged, axis=0).tobytes()).decode()
        train_boxes = dict(self.windows.get("train", {}))
        for key, boxes in earlier.windows.get("train", {}).items():
            train_boxes[key] = tuple(sorted({*train_boxes.get(key, ()), *boxes}))
        windows = self.windows | {"train": train_boxes} if train_boxes else self.windows
        hashes = self.hashes | {"train": train_hashes}
        return self.model_copy(update={"hashes": hashes, "windows": windows})

    def unpack_hashes(self, split: Split) -> NDArray[np.uint16]:
        """Decode the hashes of `split` to uint16 (N, 16). An incomplete last hash is dropped."""
        packed = base64.b64decode(self.hashes.get(split, "") + "==")
        complete = packed[: len(packed) // _HASH_BYTES * _HASH_BYTES]
        return np.frombuffer(complete, "<u2").reshape(-1, _HASH_BYTES // 2)
