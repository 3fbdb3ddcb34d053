"""Low-rank adapters (LoRA; Hu et al., 2022) for the blocks of a frozen vision transformer."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The linear layers of a timm block, with their input and output sizes as multiples of its width.
_LAYER_SHAPES = {"attn.qkv": (1, 3), "attn.proj": (1, 1), "mlp.fc1": (1, 4), "mlp.fc2": (4, 1)}


class LowRankUpdate(nn.Module):
    """The trainable update `up @ down` to the weight of a frozen linear layer. It starts at 0."""

    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(in_features)
        self.down = nn.Parameter(torch.empty(rank, in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(out_features, rank))

    def add_to_output(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """A forward hook. Adding the update to a bfloat16 weight would round most of it away."""
        reduced = F.linear(inputs[0], self.down.to(output.dtype))
        return output + F.linear(reduced, self.up.to(output.dtype))


class BlockAdapters(nn.ModuleDict):
    """One `LowRankUpdate` for each linear layer of a transformer block of the given `width`.

    A state dict without these adapters can be loaded, so that a run can add them to a model.
    """

    def __init__(self, width: int, rank: int) -> None:
        super().__init__(
            {
                _get_key(name): LowRankUpdate(in_factor * width, out_factor * width, rank)
                for name, (in_factor, out_factor) in _LAYER_SHAPES.items()
            }
        )
        self.register_load_state_dict_pre_hook(_fill_missing_adapters)

    @contextmanager
    def attach(self, block: nn.Module) -> Iterator[None]:
        """Apply the updates to `block` inside the context. Its weights are not modified."""
        with ExitStack() as hooks:
            for name in _LAYER_SHAPES:
                update: Any = self[_get_key(name)]
                layer = block.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(update.add_to_output))
            yield


def _get_key(layer_name: str) -> str:
    return layer_name.rpartition(".")[2]


def _fill_missing_adapters(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if not any(key.startswith(prefix) for key in state):
        state.update(module.state_dict(prefix=prefix))
