"""The contact sheet of augmented training crops that `edgekit data` writes."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from edgekit.config.recipe import DataConfig
from edgekit.config.tasks import Task
from edgekit.data.augmentation import Augmenter
from edgekit.datasets import Sample, Source
from edgekit.datasets.report import merge_classes
from edgekit.images import convert_to_display
from edgekit.labels import prepare_labels
from edgekit.reports.image_grid import make_image_grid

_ROW_COUNT, _CROPS_PER_ROW = 4, 3
_IGNORE_COLOR = (40, 80, 200)
_OVERLAY_BRIGHTNESS = 0.35


def draw_contact_sheet(
    sources: Sequence[Source],
    data: DataConfig,
    task: Task,
    seed: int,
    color_count: int | None = None,
) -> NDArray[np.uint8]:
    """Draw a grid of augmented crops, each beside an overlay of its labels.

    Args:
        sources: Readable sources, from which crops are sampled.
        data: The crop size and the augmentation.
        task: Determines how the labels are prepared.
        seed: Determines the sampled sources and their augmentation.
        color_count: As in `Augmenter`.

    Returns:
        RGB (H, W, 3). Labels of all classes are white, and ignored pixels are blue.
    """
    augmenter = Augmenter(data.crop, data.augment, task.is_thin, color_count)
    order = np.random.default_rng(seed).permutation(len(sources))
    panels = []
    for crop_index, index in enumerate(np.resize(order, _ROW_COUNT * _CROPS_PER_ROW).tolist()):
        sample = sources[index].read()
        labels = prepare_labels(merge_classes(sample.labels), task)[0]
        crop = augmenter(Sample(sample.photo, labels, sample.ignore), seed + crop_index)
        image = convert_to_display(crop.photo)
        # A band beyond the colors is shown under the labels, to check its alignment.
        has_only_colors = crop.photo.shape[2] == len("RGB")
        background = image if has_only_colors else convert_to_display(crop.photo[..., -1:])
        panels += [image, _draw_overlay(background, crop)]
    rows = [list(row) for row in batched(panels, 2 * _CROPS_PER_ROW)]
    return make_image_grid(rows, ("crop", "labels") * _CROPS_PER_ROW)


def _draw_overlay(image: NDArray[np.uint8], crop: Sample) -> NDArray[np.uint8]:
    votes = crop.labels.sum(axis=0)[..., None] / max(len(crop.labels), 1)
    overlay = (_OVERLAY_BRIGHTNESS * image * (1 - votes) + 255 * votes).astype(np.uint8)
    if crop.ignore is not None:
        overlay[crop.ignore] = _IGNORE_COLOR
    return overlay
