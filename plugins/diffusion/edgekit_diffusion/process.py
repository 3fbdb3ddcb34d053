"""The decoupled diffusion process, in which the signal decays linearly while the noise grows.

Latents are float32 (B, C, h, w). Times are (B, 1, 1, 1), from 0 (clean) to 1 (pure noise).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MIN_TIME = 1e-4


class Estimate(NamedTuple):
    """The denoiser's estimates for one noisy latent.

    Attributes:
        drift: The time derivative of the signal, which is minus the clean latent.
        noise: The standard normal noise.
        clean: The clean latent that `drift` and `noise` imply.
    """

    drift: Tensor
    noise: Tensor
    clean: Tensor


def sample_times(count: int, device: torch.device) -> Tensor:
    """Sample times (count, 1, 1, 1) uniformly from [MIN_TIME, 1)."""
    return torch.empty(count, 1, 1, 1, device=device).uniform_(MIN_TIME, 1)


def add_noise(clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """Return the latent of the forward process at `time`."""
    return (1 - time) * clean + time.sqrt() * noise


def compute_estimate(noisy: Tensor, time: Tensor, raw_drift: Tensor, raw_noise: Tensor) -> Estimate:
    """Apply the skip connections and the scaling to the denoiser's two raw outputs."""
    scale = (1 + time**2).rsqrt()
    # The official code adds the skip term, which has the wrong sign as time approaches 0.
    drift = -(1 - time) * noisy + time * scale * raw_drift.float()
    noise = time.sqrt() * noisy + (1 - time).sqrt() * scale * raw_noise.float()
    return Estimate(drift, noise, noisy - time * drift - time.sqrt() * noise)


def compute_latent_loss(estimate: Estimate, clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """Return the unreduced, time-weighted loss (B, C, h, w) of `estimate`."""
    return (
        (1 + time) / time.sqrt() * _average_l1_l2(estimate.drift + clean)
        + ((2 - time) / (1 - time + MIN_TIME)).sqrt() * _average_l1_l2(estimate.noise - noise)
        + (1 - time) ** 2 * (estimate.clean - clean).abs()
    )


def sample_latent(
    denoise: Callable[[Tensor, Tensor], Estimate], sample_noise: Callable[[], Tensor], steps: int
) -> Tensor:
    """Run the reverse process from pure noise to a clean latent.

    Args:
        denoise: Maps a noisy latent and its time to an `Estimate`.
        sample_noise: Returns new standard normal noise with the shape of a latent.
        steps: The number of equal time steps.
    """
    latent, step_size = sample_noise(), 1 / steps
    for remaining_steps in range(steps, 0, -1):
        time = remaining_steps / steps
        estimate = denoise(latent, latent.new_full((len(latent), 1, 1, 1), time))
        latent = latent + step_size * estimate.clean - step_size / time**0.5 * estimate.noise
        if remaining_steps > 1:
            latent = latent + (step_size * (time - step_size) / time) ** 0.5 * sample_noise()
    return latent


def _average_l1_l2(error: Tensor) -> Tensor:
    return (error**2 + error.abs()) / 2
