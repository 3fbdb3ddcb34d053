"""The scripts that a user of the peers would run in place of `edgekit eval`.

    python -m tests.benchmarks.scoring_peers {saliency,mask,stacks,coco,regions} MAPS LABELS

Each imports only its own libraries and reads the same files as the command.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def read_gray(path):
    return np.array(Image.open(path).convert("L"))


def read_image_pairs(maps, labels):
    paths = sorted(maps.iterdir()), sorted(labels.iterdir())
    return zip(*(map(read_gray, side) for side in paths), strict=True)


def read_stack_pairs(maps, labels):
    import tifffile

    stacks = (tifffile.imread(directory / "stack.tif") for directory in (maps, labels))
    return zip(*(stack.reshape(-1, *stack.shape[-2:]) for stack in stacks), strict=True)


def read_coco_pairs(maps, labels):
    from pycocotools import mask

    for annotation in json.loads(labels.read_text())["annotations"]:
        prediction = read_gray(maps / f"{annotation['image_id']}.png")
        encoded = mask.frPyObjects(annotation["segmentation"], *prediction.shape)
        yield prediction, mask.decode(encoded)[..., 0] * np.uint8(255)


def read_partitions(path):
    """Return the annotators' region ids (A, H, W) in a BSDS500 label file."""
    from scipy.io import loadmat

    annotations = loadmat(path)["groundTruth"][0]
    return np.int32([annotation["Segmentation"][0, 0] for annotation in annotations])


def read_region_pairs(maps, labels):
    for path in maps.iterdir():
        regions = segment_regions_with_scikit(read_gray(path))
        yield regions, read_partitions(labels / f"{path.stem}.mat")


def score_with_pysodmetrics(pairs):
    import py_sod_metrics as sod

    metrics = [sod.MAE(), sod.Fmeasure(), sod.Smeasure(), sod.Emeasure(), sod.WeightedFmeasure()]
    for prediction, mask in pairs:
        for metric in metrics:
            metric.step(pred=prediction, gt=mask)
    return [metric.get_results() for metric in metrics]


def score_with_scikit(pairs):
    """Compute Dice, clDice and the area under the ROC curve, which are a subset of edgekit's."""
    from skimage.morphology import skeletonize
    from sklearn.metrics import roc_auc_score

    scores = []
    for prediction, mask in pairs:
        predicted, labeled = prediction > 127, mask > 127
        dice = 2 * (predicted & labeled).sum() / (predicted.sum() + labeled.sum())
        overlaps = labeled[skeletonize(predicted)].mean(), predicted[skeletonize(labeled)].mean()
        scores.append((dice, *overlaps, roc_auc_score(labeled.ravel(), prediction.ravel())))
    return scores


def segment_regions_with_scikit(boundaries):
    from skimage import graph, segmentation

    basins = segmentation.watershed(boundaries)
    return graph.cut_threshold(basins, graph.rag_boundary(basins, boundaries / 255), 0.2)


def score_regions_with_scikit(pair):
    from skimage import metrics

    regions, partitions = pair
    functions = metrics.variation_of_information, metrics.adapted_rand_error
    return [function(partition, regions) for function in functions for partition in partitions]


SCRIPTS = {
    "saliency": (read_image_pairs, score_with_pysodmetrics),
    "mask": (read_image_pairs, score_with_scikit),
    "stacks": (read_stack_pairs, score_with_pysodmetrics),
    "coco": (read_coco_pairs, score_with_pysodmetrics),
    "regions": (read_region_pairs, lambda pairs: [*map(score_regions_with_scikit, pairs)]),
}

if __name__ == "__main__":
    read_pairs, score_pairs = SCRIPTS[sys.argv[1]]
    score_pairs(read_pairs(*map(Path, sys.argv[2:])))
