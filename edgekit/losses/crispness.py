"""Losses that train a detector to predict thin lines without a MatchED head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from edgekit.batch import Batch
from edgekit.losses.base import MultiOutputLoss
from edgekit.losses.cross_entropy import IMAGE_DIMS, compute_balanced_weights, compute_pixel_losses

_EPSILON = 1e-10

# The (boundary, texture) weights in the training code of CATS.
_SHALLOW_WEIGHTS = 2.0, 0.1
_DEEP_WEIGHTS = 1.0, 0.05
_FUSED_WEIGHTS = 4.0, 0.02
_SHALLOW_OUTPUT_COUNT = 3


@dataclass(frozen=True)
class Dice(MultiOutputLoss):
    """The reciprocal Dice coefficient (Deng et al., "Learning to Predict Crisp Boundaries", 2018).

    The loss of an image is (sum p^2 + sum g^2) / (2 sum p g) plus a cross-entropy term. An image
    without positives has only the cross-entropy term.

    Attributes:
        cross_entropy: The weight of the cross-entropy, summed over the image.
        agreement: The minimum fraction of annotators for a positive pixel.
    """

    cross_entropy: NonNegativeFloat = 0.001
    agreement: PositiveFloat = 0.3

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        is_positive, is_negative = batch.classes(self.agreement)
        mask, positive_count = is_positive | is_negative, is_positive.sum(IMAGE_DIMS)
        losses = []
        for logits in outputs:
            probabilities = logits.sigmoid() * mask
            overlap = (probabilities * is_positive).sum(IMAGE_DIMS).clamp_min(1e-6)
            dice = (probabilities.square().sum(IMAGE_DIMS) + positive_count) / (2 * overlap)
            cross_entropy = (compute_pixel_losses(logits, is_positive) * mask).sum(IMAGE_DIMS)
            losses.append((dice * (positive_count > 0) + self.cross_entropy * cross_entropy).mean())
        return losses


@dataclass(frozen=True)
class Tracing(MultiOutputLoss):
    """The tracing loss of CATS, as its authors' code computes it.

    Huan et al., "Unmixing Convolutional Features for Crisp Edge Detection", 2021. It adds two
    terms to the summed, balanced cross-entropy. In both, a pixel is labeled if any annotator
    labels it.

    - Boundary: at each labeled pixel, the negative log of the fraction of the probability mass
      within `radius` that lies on labeled pixels.
    - Texture: at each pixel with no label within `radius`, the negative log of one minus the mean
      probability of its 3 x 3 neighborhood.

    Attributes:
        boundary: The weight of the boundary term on every output. None selects the authors'
            weights: 2 on the first three side outputs, 1 on later ones, and 4 on the prediction.
        texture: The weight of the texture term. None likewise selects 0.1, 0.05 and 0.02.
        radius: The half-width of the square neighborhood, in pixels.
        negative_weight: As in `BalancedCrossEntropy`.
        agreement: As in `BalancedCrossEntropy`. It affects only the cross-entropy.
    """

    boundary: NonNegativeFloat | None = None
    texture: NonNegativeFloat | None = None
    radius: PositiveInt = 2
    negative_weight: PositiveFloat = 1.1
    agreement: PositiveFloat = 0.3

    takes_all_classes = True

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        is_positive, is_negative = batch.classes(self.agreement)
        weights = compute_balanced_weights(is_positive, is_negative, self.negative_weight)
        is_labeled = batch.valid & ~is_negative
        is_texture = is_negative & (_sum_neighborhoods(is_labeled.float(), self.radius) == 0)
        losses = []
        for index, logits in enumerate(outputs):
            probabilities = logits.sigmoid() * batch.valid
            labeled_mass = _sum_neighborhoods(probabilities * is_labeled, self.radius)
            total_mass = _sum_neighborhoods(probabilities, self.radius)
            boundary = -_compute_log(labeled_mass / (total_mass + _EPSILON)) * is_labeled
            texture = -_compute_log(1 - _sum_neighborhoods(probabilities, 1) / 9) * is_texture
            boundary_weight, texture_weight = self._get_term_weights(index, len(outputs))
            pixel_losses = weights * compute_pixel_losses(logits, is_positive)
            pixel_losses = pixel_losses + boundary_weight * boundary + texture_weight * texture
            losses.append(pixel_losses.sum(IMAGE_DIMS).mean())
        return losses

    def _get_term_weights(self, index: int, output_count: int) -> tuple[float, float]:
        if index == output_count - 1:
            boundary, texture = _FUSED_WEIGHTS
        else:
            boundary, texture = _SHALLOW_WEIGHTS if index < _SHALLOW_OUTPUT_COUNT else _DEEP_WEIGHTS
        return (
            boundary if self.boundary is None else self.boundary,
            texture if self.texture is None else self.texture,
        )


def _sum_neighborhoods(maps: Tensor, radius: int) -> Tensor:
    kernel_size = 2 * radius + 1
    return F.avg_pool2d(F.pad(maps, [radius] * 4), kernel_size, stride=1) * kernel_size**2


def _compute_log(fractions: Tensor) -> Tensor:
    return fractions.clamp_min(_EPSILON).log()
