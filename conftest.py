import gc
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For the tests that import onnxruntime directly.

SHARED_DATA = Path(__file__).resolve().parents[1] / "shared" / "data"

# These start first, so that no worker is left with one at the end. The first three need different
# numba kernels, which concurrent workers would each compile.
SLOWEST_PATHS = (
    "tests/training/test_run.py",
    "tests/inference/test_export.py",
    "tests/inference/test_exported.py",
    "tests/detectors/test_interface.py",
    "plugins/",
    "tests/test_docs.py",
    "tests/recipe/",
    "tests/training/",
    "tests/inference/",
    "tests/detectors/",
    "tests/test_install.py",  # It reuses the kernels that the others have compiled.
)


def pytest_configure():
    multiprocessing.set_forkserver_preload(["tests.preloaded"])
    gc.set_threshold(100_000)  # Imports and torch's tracing allocate millions of objects.


def pytest_collection_finish():
    gc.freeze()  # Later collections skip the imported modules.


def pytest_unconfigure():
    gc.unfreeze()  # At exit, extension modules would report frozen objects as leaks.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests also wait for subprocesses, leases and downloads."""
    from edgekit._utils.cores import count_usable_cores

    return count_usable_cores() + 1


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory():
    """Redirect edgekit's cache away from the user's, in subprocesses too."""
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEKIT_CACHE_DIR", directory)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real data sets beside the checkout."""
    if not SHARED_DATA.is_dir():
        _skip_or_fail_in_ci(f"no real data at {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture(scope="session")
def hub():
    """A function that downloads a Hugging Face model, or skips the test if it cannot."""
    from huggingface_hub import hf_hub_download

    from edgekit.io.hub_files import cap_timeouts

    def require_model(repository_id):
        try:
            hf_hub_download(repository_id, "model.safetensors")
        except Exception as error:
            _skip_or_fail_in_ci(f"cannot download {repository_id}: {error}")

    with cap_timeouts():
        yield require_model


def _skip_or_fail_in_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_collection_modifyitems(items):
    """Run the slowest files first, to balance the load across workers."""
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in SLOWEST_PATHS])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")
