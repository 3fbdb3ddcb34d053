"""Synchronized batch normalization that keeps the activations of timm's `BatchNormAct2d`."""

from typing import override

from lightning.pytorch.plugins import LayerSync
from torch import nn


class TimmSyncBatchNorm(LayerSync):
    """Replaces Lightning's `TorchSyncBatchNorm`, which drops them in `apply` and `revert`."""

    def __init__(self) -> None:
        self._original_layers: dict[str, nn.Module] = {}

    @override
    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm

        layers = dict(model.named_modules(remove_duplicate=False))
        model = convert_sync_batchnorm(model)
        self._original_layers = {
            name: layer for name, layer in layers.items() if model.get_submodule(name) is not layer
        }
        return model

    @override
    def revert(self, model: nn.Module) -> nn.Module:
        for name, original in self._original_layers.items():
            synchronized = model.get_submodule(name)
            # Parameters are shared, but moving a module to a device replaces its buffers.
            for buffer_name, buffer in synchronized.named_buffers(recurse=False):
                original.register_buffer(buffer_name, buffer)
            model.set_submodule(name, original.train(synchronized.training))
        return model
