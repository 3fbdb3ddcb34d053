"""A serialized ONNX graph as a function of images."""

from collections.abc import Mapping
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray


class OnnxNetwork:
    """A graph that maps images (B, C, H, W), uint8 or in [0, 1], to (B, K, H, W).

    Args:
        graph: A serialized ONNX model with the input "images".
        external_data: The contents of its external data files, by file name.
    """

    def __init__(self, graph: bytes, external_data: Mapping[str, NDArray] | None = None) -> None:
        self._graph, self._external_data = graph, external_data
        self._sessions_by_thread_count: dict[int, Any] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple:
        return type(self), (self._graph, self._external_data)  # A session cannot be pickled.

    def __call__(self, images: NDArray, thread_count: int) -> NDArray[np.float32]:
        return self._run(convert_to_float(images), thread_count)

    def _run(self, inputs: NDArray[np.float32], thread_count: int) -> NDArray[np.float32]:
        from edgekit.inference.backends.onnx_runtime import open_session, run_session

        sessions = self._sessions_by_thread_count
        if thread_count not in sessions:
            with self._lock:  # Each session has its own copy of the weights.
                if thread_count not in sessions:
                    session = open_session(self._graph, thread_count, self._external_data)
                    sessions[thread_count] = session
        return run_session(sessions[thread_count], inputs)


def convert_to_float(images: NDArray) -> NDArray[np.float32]:
    """Return a contiguous float32 copy in [0, 1] of `images`, which are uint8 or floats."""
    max_value = 255 if images.dtype == np.uint8 else 1
    return np.divide(images, max_value, dtype=np.float32, order="C")
