"""The DiffusionEdge detector and its recipe options."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Literal, override

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit import Batch, Detector, EdgekitError, Loss
from edgekit.config.band_values import RGB_CHANNELS
from edgekit.detectors import Step, Window
from edgekit_diffusion import process
from edgekit_diffusion.codecs import Autoencoder, UnshuffleCodec
from edgekit_diffusion.denoiser import Denoiser
from edgekit_diffusion.encoder import BackboneEncoder, ConvEncoder
from edgekit_diffusion.losses import build_target_map, compute_pixel_loss, to_logits

Width = Annotated[int, Field(gt=0, multiple_of=8)]


class DiffusionEdge(Detector):
    """Generates an edge map by denoising a latent, conditioned on the image.

    Args:
        backbone: The timm name of the image encoder, or None for a small convolutional encoder.
        pretrained: Whether a new run starts from the backbone's pretrained weights.
        widths: The number of channels of each denoiser level.
        stride: The number of image pixels per latent cell, along each axis.
        codec: The mapping between edge maps and latents. "autoencoder" is the published one.
        codec_width: The number of channels of the autoencoder's first level.
        stage: The part to train. The other part is frozen.
        size: The size of the training crop, and of the sliding windows in prediction.
        steps: The number of sampling steps.
        one_step_weight: The weight of the loss on the sample itself, if `steps` is 1.
        seed: The seed of the sampling noise.
        in_channels: The number of image channels.

    Raises:
        EdgekitError: If `stage` is "codec" without an autoencoder, or the backbone lacks a stride
            that the denoiser requires.
    """

    exportable = False

    def __init__(
        self,
        backbone: str | None = "swin_base_patch4_window7_224.ms_in22k_ft_in1k",
        pretrained: bool = True,
        widths: Annotated[tuple[Width, ...], Field(min_length=1)] = (128, 128, 256, 512),
        stride: Literal[2, 4, 8] = 4,
        codec: Literal["unshuffle", "autoencoder"] = "unshuffle",
        codec_width: Width = 128,
        stage: Literal["codec", "denoiser"] = "denoiser",
        size: Annotated[int, Field(ge=16, le=2048)] = 320,
        steps: Annotated[int, Field(ge=1, le=1000)] = 5,
        one_step_weight: PositiveFloat = 1.0,
        seed: Annotated[int, Field(ge=0, lt=2**63)] = 0,
        in_channels: PositiveInt = RGB_CHANNELS,
    ) -> None:
        super().__init__()
        if stage == "codec" and codec != "autoencoder":
            raise EdgekitError(
                f"`detector.stage=codec` requires `detector.codec=autoencoder`, got {codec!r}."
            )
        self.pretrained, self.stage, self.stride = pretrained, stage, stride
        self.steps, self.one_step_weight, self.seed = steps, one_step_weight, seed
        self.in_channels, self.size_multiple = in_channels, stride * 2 ** (len(widths) - 1)
        self.window = Window(size, size * 3 // 4)

        self.encoder: BackboneEncoder | ConvEncoder
        if backbone:
            self.encoder = BackboneEncoder(backbone, in_channels, stride, widths)
            self.mean, self.std = self.encoder.backbone.mean, self.encoder.backbone.std
            self.min_size = 2 * self.encoder.backbone.strides[-1]
        else:
            self.encoder = ConvEncoder(in_channels, stride, widths)
        self.codec: Autoencoder | UnshuffleCodec
        if codec == "autoencoder":
            self.codec = Autoencoder([codec_width * 2**i for i in range(stride.bit_length())])
        else:
            self.codec = UnshuffleCodec(stride)
        self.denoiser = Denoiser(self.codec.channels, widths, -(-size // self.size_multiple))
        self.requires_grad_(stage == "denoiser")
        self.codec.requires_grad_(stage == "codec")

    @override
    def forward(self, images: Tensor) -> Tensor:
        return to_logits(self._sample_edges(images))

    @override
    def predict(self, images: Tensor) -> Tensor:
        return self._sample_edges(images).clamp(0, 1)

    @override
    def default_loss(self, task: str) -> Loss:
        return compute_pixel_loss

    @override
    def training_step(self, batch: Batch, loss: Loss) -> Step:
        if isinstance(self.codec, Autoencoder):
            if self.stage == "codec":
                return Step(self.codec.compute_loss(build_target_map(batch)), None)
            if not self.codec.trained:
                raise EdgekitError(
                    "The autoencoder has not been trained. Run with `detector.stage=codec` first "
                    "(see the recipe bsds500/diffusion-codec), then set `init` to its checkpoint."
                )
        clean = self.codec.encode(build_target_map(batch))
        noise, time = torch.randn_like(clean), process.sample_times(len(clean), clean.device)
        noisy, pyramid = process.add_noise(clean, noise, time), self.encoder(batch.images)
        if self.steps > 1:
            estimate = self._denoise(noisy, time, pyramid)
            # This estimate is computed from the label, so the head must train on `predict`.
            return Step(
                self._compute_denoising_loss(estimate, clean, noise, time, batch, loss), None
            )

        # A one-step sample is a single pass from pure noise, so it can be supervised directly.
        # That pass is concatenated with the denoising pass along the batch dimension.
        combined = self._denoise(
            torch.cat([noisy, torch.randn_like(clean)]),
            torch.cat([time, torch.ones_like(time)]),
            [torch.cat([maps, maps]) for maps in pyramid],
        )
        estimate = process.Estimate(*(tensor[: len(clean)] for tensor in combined))
        sample = self.codec.decode(combined.clean[len(clean) :])
        total_loss = self._compute_denoising_loss(estimate, clean, noise, time, batch, loss)
        total_loss = total_loss + self.one_step_weight * loss(to_logits(sample), batch)
        return Step(total_loss, sample.clamp(0, 1))

    @override
    def load_pretrained(self) -> None:
        if self.pretrained and isinstance(self.encoder, BackboneEncoder):
            self.encoder.backbone.load_pretrained()

    @override
    def pretrained_parameters(self) -> Iterable[nn.Parameter]:
        if self.pretrained and isinstance(self.encoder, BackboneEncoder):
            return self.encoder.backbone.parameters()
        return ()

    def _denoise(self, noisy: Tensor, time: Tensor, pyramid: Sequence[Tensor]) -> process.Estimate:
        return process.compute_estimate(noisy, time, *self.denoiser(noisy, time, pyramid))

    def _compute_denoising_loss(
        self,
        estimate: process.Estimate,
        clean: Tensor,
        noise: Tensor,
        time: Tensor,
        batch: Batch,
        loss: Loss,
    ) -> Tensor:
        valid_cells = F.avg_pool2d(batch.valid.float(), self.stride) == 1
        latent_losses = process.compute_latent_loss(estimate, clean, noise, time) * valid_cells
        logits = to_logits(self.codec.decode(estimate.clean))
        # Scaling each sample's gradient, instead of its loss value, works for any `loss`.
        return latent_losses.mean() + loss(logits.detach().lerp(logits, (1 - time) ** 2), batch)

    def _sample_edges(self, images: Tensor) -> Tensor:
        pyramid = self.encoder(images)
        generator = torch.Generator().manual_seed(self.seed)
        shape = (self.codec.channels, *pyramid[0].shape[-2:])

        def sample_noise() -> Tensor:
            # Every image and device gets the same noise, so a map depends only on its image.
            noise = torch.randn(shape, generator=generator).to(images.device)
            return noise.expand(len(images), *shape)

        denoise = partial(self._denoise, pyramid=pyramid)
        return self.codec.decode(process.sample_latent(denoise, sample_noise, self.steps))
