"""Sliding-window inference."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor
from torch.compiler import is_exporting

from edgekit.detectors import Window
from edgekit.models.model import pad_symmetric, symbolic_max


def run_sliding_windows(
    network: Callable[[Tensor], Tensor], images: Tensor, window: Window, num_classes: int
) -> Tensor:
    """Average the outputs of `network` over sliding windows.

    The windows run one at a time, except in an export, which would unroll the loop.

    Args:
        network: Maps images (N, C, size, size) to probabilities (N, K, size, size).
        images: (B, C, H, W). An image that is smaller than a window is padded.
        window: The windows' size and stride.
        num_classes: K.

    Returns:
        float32 (B, K, H, W).
    """
    batch_size, channel_count, height, width = images.shape
    size = window.size
    images = pad_symmetric(
        images, [symbolic_max(side_length, size) for side_length in (height, width)]
    )
    all_rows, all_columns = (
        _compute_window_indices(side_length, window, images.device)
        for side_length in (height, width)
    )

    def predict_mosaic(rows: Tensor, columns: Tensor) -> Tensor:
        """Return the windows' maps side by side: (B, K, len(rows) * size, len(columns) * size)."""
        row_count, column_count = rows.shape[0], columns.shape[0]
        mosaic = images.index_select(2, rows.flatten()).index_select(3, columns.flatten())
        crops = mosaic.reshape(batch_size, channel_count, row_count, size, column_count, size)
        maps = network(crops.permute(0, 2, 4, 1, 3, 5).reshape(-1, channel_count, size, size))
        maps = maps.reshape(batch_size, row_count, column_count, num_classes, size, size)
        maps = maps.permute(0, 3, 1, 4, 2, 5)
        return maps.reshape(batch_size, num_classes, row_count * size, column_count * size)

    if is_exporting():  # Matrix products replace the scatter-add, which OpenCV does not support.
        row_weights = _build_averaging_matrix(all_rows, height)
        column_weights = _build_averaging_matrix(all_columns, width)
        return row_weights @ predict_mosaic(all_rows, all_columns) @ column_weights.T
    total = images.new_zeros((batch_size, num_classes, *images.shape[2:]), dtype=torch.float32)
    for rows, columns in product(all_rows.split(1), all_columns.split(1)):
        total[..., rows.T, columns] += predict_mosaic(rows, columns)
    total = total[..., :height, :width]
    return total / _count_windows(all_rows, height)[:, None] / _count_windows(all_columns, width)


def _compute_window_indices(length: int, window: Window, device: torch.device) -> Tensor:
    """Return each window's pixel indices (N, size) along an axis. The last ends at the border."""
    last_start = symbolic_max(length, window.size) - window.size
    count = (last_start + window.stride - 1) // window.stride + 1
    starts = (torch.arange(count, device=device) * window.stride).clamp(max=last_start)
    return starts[:, None] + torch.arange(window.size, device=device)


def _build_averaging_matrix(indices: Tensor, length: int) -> Tensor:
    """Return the (length, N * size) matrix that averages overlapping windows along an axis."""
    pixels = torch.arange(length, device=indices.device)[:, None].float()
    coverage = (1 - (pixels - indices.flatten().float()).abs()).clamp(min=0)
    return coverage / coverage.sum(dim=1, keepdim=True)


def _count_windows(indices: Tensor, length: int) -> Tensor:
    """Count the windows that cover each pixel along an axis."""
    pixels = torch.arange(length, device=indices.device)
    return ((indices[:, :1] <= pixels) & (pixels <= indices[:, -1:])).sum(0)
