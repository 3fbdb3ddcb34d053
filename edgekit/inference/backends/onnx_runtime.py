"""ONNX Runtime sessions on the CPU. This is the only module that imports ONNX Runtime."""

import ctypes
import os
from collections.abc import Mapping
from weakref import WeakSet

# Without this, importing ONNX Runtime starts sending telemetry to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from numpy.typing import NDArray

from edgekit._utils.allocator import is_allocator_tuned

onnxruntime.disable_telemetry_events()  # The host program may have imported it first.

_MAX_PIXELS_WITHOUT_SHRINKING = 2**19  # After a larger input, a session frees its arena.

_sessions: WeakSet[onnxruntime.InferenceSession] = WeakSet()


def _leak_inherited_sessions() -> None:
    """Keep sessions alive in a forked child: their destructor joins threads that it lacks."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_sessions)


def open_session(
    graph: bytes, thread_count: int, external_data: Mapping[str, NDArray] | None = None
) -> onnxruntime.InferenceSession:
    """Create a CPU session.

    Args:
        graph: A serialized ONNX model.
        thread_count: The number of threads for each operator.
        external_data: The contents of the graph's external data files, by file name.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised as exceptions, so they need no log.
    options.intra_op_num_threads = thread_count
    # Idle threads would otherwise spin, and take the cores from the code that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # It would be planned again for each image size.
    # Unless memory is reused, page faults take a third of the time. A tuned allocator reuses it
    # across sessions.
    options.enable_cpu_mem_arena = not is_allocator_tuned()
    if external_data:
        buffers = [array.view("uint8") for array in external_data.values()]
        options.add_external_initializers_from_files_in_memory(
            list(external_data), buffers, list(map(len, buffers))
        )
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    _sessions.add(session)
    return session


def run_session(session: onnxruntime.InferenceSession, images: NDArray) -> NDArray:
    """Return the first output of `session` for its input "images" (B, C, H, W)."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    is_large = images[:, 0].size > _MAX_PIXELS_WITHOUT_SHRINKING
    if is_large and session.get_session_options().enable_cpu_mem_arena:
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return session.run(None, {"images": images}, options)[0]
