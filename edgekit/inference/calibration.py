"""Selection of a trained model's region level on its validation images."""

from dataclasses import replace

import numpy as np
from PIL import Image

from edgekit._utils.console import track_progress
from edgekit.errors import EdgekitError
from edgekit.inference.evaluation import open_evaluation_set, predict_sources
from edgekit.inference.predictor import Predictor
from edgekit.inference.preprocessing import resize_image
from edgekit.labels.partitions import label_enclosed_regions
from edgekit.models.checkpoint import Checkpoint
from edgekit.scoring.region_evaluation import RegionResult
from edgekit.scoring.regions import CANDIDATE_LEVELS, measure_hierarchy


def choose_region_level(checkpoint: Checkpoint, device: str = "auto") -> RegionResult:
    """Find the level with the highest covering on the val split of the checkpoint's recipe.

    The labeled regions are those that the labels' lines enclose. Images that the model was trained
    on are excluded.

    Args:
        checkpoint: The model, with the recipe that names the data set.
        device: A torch device, or "auto" for a GPU if there is one.

    Returns:
        The level, with the scores at it.

    Raises:
        EdgekitError: If the model cannot segment regions, the data set cannot be read, or its
            labels enclose no regions.
    """
    if data := checkpoint.recipe.get("data"):
        recipe = {**checkpoint.recipe, "data": {**data, "report_split": "val"}}
        checkpoint = replace(checkpoint, recipe=recipe)
    predictor = Predictor(checkpoint, device)
    postprocessor = predictor.create_region_postprocessor()
    sources = open_evaluation_set(checkpoint).sources
    rows, has_regions = [], False
    samples = track_progress(predict_sources(predictor, sources), len(sources), "Scoring")
    for prediction, (boundaries, ignore) in samples:
        hierarchy = postprocessor.build_region_hierarchy(prediction)
        basins = resize_image(hierarchy.basins, prediction.source.size, Image.Resampling.NEAREST)
        boundaries = boundaries.any(axis=0) if boundaries.ndim == 4 else boundaries  # All classes.
        label_ids = label_enclosed_regions(boundaries if ignore is None else boundaries | ignore)
        has_regions |= bool(label_ids.max() > 1)
        rows.append(measure_hierarchy(replace(hierarchy, basins=basins), label_ids))
    if not has_regions:
        raise EdgekitError(
            "No validation label has lines that enclose a region, so no level can be chosen. "
            "Select a data set with closed boundaries: data.name=folder data.root=DIRECTORY."
        )
    names = [source.name for source in sources]
    return RegionResult.select_level(names, np.array(rows), CANDIDATE_LEVELS)
