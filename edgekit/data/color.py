"""Random color changes of a training crop."""

from dataclasses import replace

import cv2
import numpy as np

from edgekit.datasets import Sample


def jitter_color(sample: Sample, seed: int, strength: float, color_count: int = 3) -> Sample:
    """Randomly change the brightness, contrast, gamma and hue of a sample's color channels.

    Args:
        sample: A sample with an image (H, W, C), uint8 or float32 in [0, 1].
        seed: The seed of the crop.
        strength: The magnitude of the changes, in [0, 1].
        color_count: How many leading channels are colors: 3, or 1 for gray. The others are kept.

    Returns:
        The sample with a new image.
    """
    image: np.ndarray = np.ascontiguousarray(sample.photo[..., :color_count])
    rng = np.random.default_rng([seed, 1])
    # For 8 bits, the changes of single values compose into one lookup table.
    is_8_bit = image.dtype == np.uint8
    values = np.linspace(np.zeros(color_count), 1, 256) if is_8_bit else image.copy()
    if rng.random() < 0.8:
        contrast, brightness = (strength * rng.uniform(-1, 1, 2) * (0.4, 0.2)).tolist()
        values = (values * (1 + contrast) + brightness).clip(0, 1)
    if rng.random() < 0.5:
        values **= rng.uniform(1 / (1 + strength), 1 + strength)
    if rng.random() < 0.5:
        values += strength * rng.uniform(-30, 30, color_count) / 255
    values = values.clip(0, 1)
    if is_8_bit:
        values = cv2.LUT(image, np.rint(255 * values).astype(np.uint8)[None]).reshape(image.shape)
    image = values
    if rng.random() < 0.2 * strength:
        image = image.take(rng.permutation(color_count), axis=2)
    if rng.random() < 0.1 * strength and color_count > 1:
        image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        image = image if is_8_bit else image.clip(0, 1)
    if color_count < sample.photo.shape[2]:
        image = np.concatenate([image, sample.photo[..., color_count:]], axis=2)
    return replace(sample, photo=image)
