"""Codecs between edge maps (B, 1, H, W) in [0, 1] and the lower-resolution diffusion latents.

Decoded maps are not clamped, so that a loss on them has a gradient everywhere.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit_diffusion.layers import ResidualBlock, make_downsample, make_norm, make_upsample


class UnshuffleCodec(nn.Module):
    """A lossless, parameter-free codec that moves each `stride` x `stride` patch into channels."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.channels = stride * stride

    def encode(self, edges: Tensor) -> Tensor:
        """Map edges (B, 1, H, W) to a latent (B, channels, H / stride, W / stride) in [-1, 1]."""
        return F.pixel_unshuffle(2 * edges - 1, self.stride)

    def decode(self, latent: Tensor) -> Tensor:
        """Invert `encode`."""
        return (F.pixel_shuffle(latent, self.stride) + 1) / 2


class Autoencoder(nn.Module):
    """A KL-regularized autoencoder that halves the resolution between consecutive `widths`."""

    LATENT_SCALE = 0.3
    KL_WEIGHT = 1e-6
    channels = 3
    trained: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = _make_network(1, widths, 2 * self.channels, downsample=True)
        self.decoder = _make_network(self.channels, widths[::-1], 1, downsample=False)
        self.register_buffer("trained", torch.zeros(()))

    def encode(self, edges: Tensor) -> Tensor:
        """Sample a latent (B, channels, h, w) from the posterior of edges (B, 1, H, W)."""
        return self._sample_latent(*self._compute_posterior(edges))

    def decode(self, latent: Tensor) -> Tensor:
        """Map a latent to float32 edges (B, 1, H, W), approximately in [0, 1]."""
        return (self.decoder(latent / self.LATENT_SCALE).float() + 1) / 2

    def compute_loss(self, edges: Tensor) -> Tensor:
        """Return the L1 + L2 + KL loss per pixel, and set the `trained` flag."""
        self.trained.fill_(1)
        mean, log_variance = self._compute_posterior(edges)
        error = 2 * (self.decode(self._sample_latent(mean, log_variance)) - edges)
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error.abs() + error**2).mean() + self.KL_WEIGHT * divergence / edges.numel()

    def _compute_posterior(self, edges: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(2 * edges - 1).float().chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)

    def _sample_latent(self, mean: Tensor, log_variance: Tensor) -> Tensor:
        return self.LATENT_SCALE * (mean + (log_variance / 2).exp() * torch.randn_like(mean))


def _make_network(
    in_channels: int, widths: Sequence[int], out_channels: int, downsample: bool
) -> nn.Sequential:
    make_resample = make_downsample if downsample else make_upsample
    layers: list[nn.Module] = [nn.Conv2d(in_channels, widths[0], 3, padding=1)]
    for depth, width in enumerate(widths):
        if depth:
            layers.append(make_resample(widths[depth - 1], width))
        layers += [ResidualBlock(width, width), ResidualBlock(width, width)]
    output_layer = nn.Conv2d(widths[-1], out_channels, 3, padding=1)
    return nn.Sequential(*layers, make_norm(widths[-1]), nn.SiLU(), output_layer)
