"""Swin attention for feature maps whose size is not a multiple of the window size."""

import torch
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn
from torch.nn import functional as F


def pad_before_shifting(network: nn.Module) -> None:
    """Make timm's Swin blocks pad before the cyclic shift, as the authors do for dense prediction.

    timm shifts first and pads second, which misaligns the attention mask: tokens at one border
    attend to tokens at the opposite border. Both orders are equal if no padding is needed.

    Args:
        network: Modified in place. Its state dict is unchanged.
    """
    for module in network.modules():
        if type(module) is SwinTransformerBlock:
            module.__class__ = _PadFirstBlock


class _PadFirstBlock(SwinTransformerBlock):
    def forward(self, maps: Tensor) -> Tensor:
        maps = maps + self.drop_path1(self._apply_attention(self.norm1(maps)))
        return maps + self.drop_path2(self.mlp(self.norm2(maps)))

    def _apply_attention(self, maps: Tensor) -> Tensor:
        batch_size, height, width, channels = maps.shape
        size, shift = self.window_size[0], self.shift_size[0]
        row_count, column_count = (height + size - 1) // size, (width + size - 1) // size

        def split_windows(grid: Tensor) -> Tensor:
            windows = grid.reshape(-1, row_count, size, column_count, size, grid.shape[-1])
            return windows.transpose(2, 3).reshape(-1, size * size, grid.shape[-1])

        maps = F.pad(maps, (0, 0, 0, column_count * size - width, 0, row_count * size - height))
        mask = None
        if shift:
            maps = maps.roll((-shift, -shift), (1, 2))
            wrapped_rows, wrapped_columns = (
                torch.arange(count * size, device=maps.device) >= count * size - shift
                for count in (row_count, column_count)
            )
            region_ids = 2 * wrapped_rows[:, None].int() + wrapped_columns.int()
            region_ids = split_windows(region_ids[..., None])
            mask = (region_ids != region_ids.mT).to(maps.dtype) * -100
        maps = self.attn(split_windows(maps), mask)
        maps = maps.reshape(batch_size, row_count, column_count, size, size, channels)
        maps = maps.transpose(2, 3)
        maps = maps.reshape(batch_size, row_count * size, column_count * size, channels)
        if shift:
            maps = maps.roll((shift, shift), (1, 2))
        return maps.narrow(1, 0, height).narrow(2, 0, width)
