"""Building a Lightning Trainer for a recipe, the available hardware and the launcher."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any, override

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import DDPStrategy

from edgekit.config.recipe import TrainerConfig
from edgekit.distributed import cluster
from edgekit.errors import EdgekitError
from edgekit.inference.devices import require_working_gpu
from edgekit.training import lightning_internals
from edgekit.training.callbacks.checkpoint import AtomicCheckpointIO

log = logging.getLogger(__name__)

_GPU_ACCELERATORS = "auto", "gpu", "cuda"
_FORWARDED_KEYS = {
    "max_epochs",
    "check_val_every_n_epoch",
    "log_every_n_steps",
    "accelerator",
    "num_nodes",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_val_batches",
    "deterministic",
    "sync_batchnorm",
}


def count_devices(config: TrainerConfig) -> int:
    """Return the number of ranks on each node.

    Raises:
        EdgekitError: If torch cannot use a GPU that is present or requested, or sees too few.
    """
    devices, uses_cuda = config.devices, _uses_cuda(config)
    uses_mps = torch.backends.mps.is_available() and config.accelerator != "cuda"
    if config.accelerator in _GPU_ACCELERATORS and not uses_mps:
        is_gpu_requested = config.accelerator != "auto" or isinstance(devices, list)
        require_working_gpu("trainer.accelerator=cpu", is_gpu_requested)
    visible_count = torch.cuda.device_count() if uses_cuda else 1
    if devices == "auto" and (world_size := cluster.get_launched_world_size()):
        count = max(world_size // config.num_nodes, 1)
    elif isinstance(devices, list):
        count = len(devices)
    else:
        count = visible_count if devices in ("auto", -1) else int(devices)
    if uses_cuda and count > visible_count:
        raise EdgekitError(
            f"The run needs {count} GPUs on this node, but finds {visible_count}. Check "
            "`trainer.devices` and `trainer.num_nodes`, and let each rank see all GPUs of its node."
        )
    if count > 1 and config.accelerator == "auto" and not (uses_cuda or cluster.get_rank()):
        log.warning("No GPU is available, so the %d processes train on the CPU.", count)
    return count


def limit_torch_threads(processes_on_node: int) -> None:
    """Lower torch's thread count to this process's cores, unless `OMP_NUM_THREADS` is set."""
    core_count = cluster.count_cores_per_process(processes_on_node)
    if "OMP_NUM_THREADS" not in os.environ and core_count < torch.get_num_threads():
        torch.set_num_threads(core_count)


def build_trainer(
    config: TrainerConfig, device_count: int, callbacks: Sequence[Callback] = (), **arguments: Any
) -> Trainer:
    """Build a Trainer without loggers, for ranks that are already running.

    Args:
        config: The recipe's `trainer` section.
        device_count: The result of `count_devices`.
        callbacks: All callbacks of the run.
        **arguments: Trainer arguments, which take precedence over `config`.

    Raises:
        EdgekitError: If the settings conflict with each other, the hardware or `train`.
    """
    uses_cuda, is_parallel = _uses_cuda(config), device_count * config.num_nodes > 1
    if config.sync_batchnorm and not uses_cuda:
        raise EdgekitError("`trainer.sync_batchnorm` works only on GPUs. Set it to false.")
    if not arguments.get("enable_checkpointing", True):
        raise EdgekitError(
            "`train` does not support enable_checkpointing=False: it resumes from last.ckpt and "
            "scores best.ckpt. Remove the argument, or fit a DetectorModule with your own Trainer."
        )
    user_plugins = arguments.pop("plugins", None) or []
    plugins: list[Any] = [AtomicCheckpointIO()]
    plugins += user_plugins if isinstance(user_plugins, list) else [user_plugins]
    if not any(isinstance(plugin, environments.ClusterEnvironment) for plugin in plugins):
        elastic, local = environments.TorchElasticEnvironment, environments.LightningEnvironment
        plugins.append(elastic() if is_parallel else local())
    batch_limit, batches_per_step = config.limit_train_batches, config.accumulate_grad_batches
    if batch_limit:  # An epoch consists of whole optimizer steps.
        batch_limit = math.ceil(batch_limit / batches_per_step) * batches_per_step
    defaults: dict[str, Any] = config.model_dump(include=_FORWARDED_KEYS) | {
        "devices": config.devices if isinstance(config.devices, list) else device_count,
        "strategy": _PrelaunchedDDPStrategy(uses_cuda) if is_parallel else "auto",
        "precision": _select_precision(config, uses_cuda),
        # Crops have one size, so cuDNN searches for the fastest kernels only once.
        "benchmark": (uses_cuda and not config.deterministic) or None,
        "plugins": plugins,
        "max_steps": config.max_steps or -1,
        "limit_train_batches": batch_limit,
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": False,
    }
    try:
        trainer = Trainer(callbacks=list(callbacks), **defaults | arguments)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise EdgekitError(f"Lightning rejected the `trainer` settings: {error}") from None
    if lightning_internals.spawns_processes(trainer):
        raise EdgekitError(
            "`train` starts its own processes, in a notebook too. Remove the `strategy` argument."
        )
    lightning_internals.disable_sigterm_handling(trainer)
    lightning_internals.use_timm_sync_batchnorm(trainer)
    return trainer


class _PrelaunchedDDPStrategy(DDPStrategy):
    """DDP without Lightning's launcher, which rejects notebooks and resets the thread count."""

    def __init__(self, uses_cuda: bool) -> None:
        has_nccl = uses_cuda and torch.distributed.is_nccl_available()  # Windows has no NCCL.
        backend = "nccl" if has_nccl else "gloo"
        super().__init__(process_group_backend=backend, find_unused_parameters=True)

    @property
    @override
    def launcher(self) -> None:
        return None


def _uses_cuda(config: TrainerConfig) -> bool:
    return config.accelerator in _GPU_ACCELERATORS and torch.cuda.is_available()


def _select_precision(config: TrainerConfig, uses_cuda: bool) -> str | int:
    """Resolve `auto` to mixed precision on GPUs only.

    Most CPUs emulate bf16, which is many times slower. On those with native bf16, torch 2.14
    crashed or produced NaN when training PiDiNet on several threads.
    """
    if config.precision != "auto":
        return config.precision
    if uses_cuda:
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    return "32-true"
