"""Device selection. torch is not imported on a machine that cannot have a GPU."""

import os
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    import torch

_DEVICE_DIRECTORY = Path("/dev")
# The device files of NVIDIA, Jetson, AMD, Intel, WSL and other accelerators.
_GPU_FILE_PATTERNS = "nvidia*", "nvmap", "kfd", "dri", "dxg", "accel*"


def choose_device(name: "str | torch.device") -> str:
    """Resolve and validate a device name.

    Args:
        name: A torch device, or "auto" for a GPU if there is one.

    Returns:
        A name that torch accepts, such as "cpu" or "cuda:1".

    Raises:
        EdgekitError: If the device does not exist, or torch cannot use it.
    """
    name = str(name)
    if name == "cpu" or (name == "auto" and not _may_have_gpu()):
        return "cpu"
    import torch

    if name == "auto" or name.startswith("cuda"):
        require_working_gpu('--device cpu (in Python, device="cpu")')
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return str(accelerator or "cpu")
    gpu_names = []
    if accelerator:
        gpu_names = [f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())]
    if name not in gpu_names and f"{name}:0" not in gpu_names:
        choices = ", ".join(["auto", "cpu", *gpu_names])
        cause = f" {_describe_missing_cuda()}" if name.startswith("cuda") and not gpu_names else ""
        raise EdgekitError(f"There is no device {name!r} here.{cause} Choose from: {choices}.")
    return name


def require_working_gpu(cpu_setting: str, is_requested: bool = False) -> None:
    """Check that torch can use this machine's NVIDIA GPU, if it has one.

    Args:
        cpu_setting: The setting that selects the CPU, for the error message.
        is_requested: Whether having no GPU is an error too.

    Raises:
        EdgekitError: With the cause, such as an old driver or a CPU-only build of torch.
    """
    import torch

    with warnings.catch_warnings(action="ignore"):  # The error below replaces torch's warnings.
        if torch.cuda.is_available():
            cause = _describe_missing_kernels()
        else:  # `device_count` does not initialize CUDA, so it also works with an old driver.
            is_present = torch.cuda.device_count() > 0 or _can_open_nvidia_gpu()
            cause = _describe_missing_cuda() if is_present or is_requested else ""
    if cause:
        raise EdgekitError(
            f"torch {torch.__version__} cannot use a GPU here. {cause} Install a build of torch "
            f"that supports the GPU and its driver (see nvidia-smi), or choose {cpu_setting}."
        )


def _describe_missing_cuda() -> str:
    import torch

    if not torch.backends.cuda.is_built():
        return "This build of torch has no CUDA."
    if _are_gpus_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU."
    try:
        torch.cuda.init()
    except Exception as error:
        message = " ".join(str(error).split()).partition(" Please ")[0]
        return f"It was built for CUDA {torch.version.cuda}, and reports: {message.rstrip('.')}."
    return "CUDA finds no GPU."


def _describe_missing_kernels() -> str:
    """torch reports a GPU as available even if it has no kernels for so old an architecture."""
    import torch

    architectures = [name.partition("_")[2].rstrip("af") for name in torch.cuda.get_arch_list()]
    min_capability = min((int(number) for number in architectures if number.isdecimal()), default=0)
    major, minor = torch.cuda.get_device_capability(0)
    if torch.version.hip or 10 * major + minor >= min_capability:
        return ""
    return (
        f"The {torch.cuda.get_device_name(0)} has compute capability {major}.{minor}, and this "
        f"build needs {min_capability / 10:.1f} or more."
    )


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _can_open_nvidia_gpu() -> bool:
    """Under a scheduler, a job can list all GPUs of its node, but open only its own."""
    for path in () if _are_gpus_hidden() else _DEVICE_DIRECTORY.glob("nvidia[0-9]*"):
        with suppress(OSError), path.open("rb"):
            return True
    return False


def _may_have_gpu() -> bool:
    """Return whether to query torch. On Linux, every GPU driver creates a device file."""
    if sys.modules.get("torch"):  # It is already imported, so the query costs nothing.
        return True
    has_driver = any(any(_DEVICE_DIRECTORY.glob(pattern)) for pattern in _GPU_FILE_PATTERNS)
    return (has_driver or sys.platform != "linux") and find_spec("torch") is not None
