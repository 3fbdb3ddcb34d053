"""What the fork server of `tests.processes` loads, once for all the processes that it starts."""

import gc
from contextlib import suppress
from importlib import import_module

_MODULES = (
    "edgekit.cli",
    "edgekit.training.run",
    "edgekit.training.sweep",
    "edgekit.detectors.pidinet",
    "torch.distributed.run",
    "torch.utils.tensorboard",
    "numba.core.registry",
    "pytest",
)

gc.disable()
for name in _MODULES:
    with suppress(ImportError):
        import_module(name)
import_module("numba.core.registry").cpu_target.target_context.refresh()  # Its lazy imports.
gc.freeze()
gc.enable()
