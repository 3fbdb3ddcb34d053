import numpy as np
import pytest
from scipy import ndimage
from skimage.morphology import skeletonize, thin

from edgekit.datasets.shapes import Shapes
from edgekit.labels import find_labels, read_mask
from edgekit.labels.regions import extract_outline, extract_skeleton

NEIGHBORHOOD = np.ones((3, 3), int)


def generate_sample(task, split="train", index=0, **options):
    return Shapes(task, **options).sources(split)[index].read()


def count_end_points(skeleton):
    return (skeleton & (ndimage.convolve(skeleton * 1, NEIGHBORHOOD, mode="constant") == 2)).sum()


def compute_distances(lines):
    return ndimage.distance_transform_edt(~lines)


def test_image_depends_only_on_seed_split_and_index():
    image = generate_sample("edge").photo
    assert np.array_equal(image, generate_sample("saliency", train=1, annotators=1).photo)
    for other in (
        generate_sample("edge", "val"),
        generate_sample("edge", index=1),
        generate_sample("edge", seed=1),
    ):
        assert not np.array_equal(image, other.photo)


@pytest.mark.parametrize("index", range(8))
def test_labels_of_all_tasks_are_consistent(index):
    edges, skeleton, mask = (
        generate_sample(task, index=index) for task in ("edge", "skeleton", "saliency")
    )
    exact, *others = edges.labels
    assert all(np.array_equal(thin(lines), lines) for lines in (*edges.labels, *skeleton.labels))
    for lines in others:
        assert not np.array_equal(lines, exact)
        assert np.quantile(compute_distances(exact)[lines], 0.9) < 1.5
    assert compute_distances(exact)[extract_outline(mask.labels[0])].max() < 2.5
    assert np.median(compute_distances(extract_skeleton(mask.labels[0]))[skeleton.labels[0]]) <= 1
    is_saturated = np.ptp(mask.photo, axis=2) > 128
    assert (is_saturated == mask.labels[0]).mean() > 0.98


def test_skeleton_prunes_spur_of_small_protrusion():
    bar = np.zeros((80, 200), bool)
    bar[25:56, 20:180] = True
    bar[21:25, 96:104] = True
    skeleton = extract_skeleton(bar)
    assert count_end_points(skeletonize(bar)) > count_end_points(skeleton) == 2
    assert np.abs(np.nonzero(skeleton[:, 45:155])[0] - 40).max() <= 2


@pytest.mark.parametrize("value", [False, True])
def test_uniform_mask_has_no_outline(value):
    mask = np.full((20, 30), value)
    assert extract_skeleton(mask).any() == value
    assert not extract_outline(mask).any()


def test_pruning_preserves_components_of_real_masks(shared_data):
    files = list(find_labels(shared_data / "ecssd/ground_truth_mask").values())[::25]
    unpruned_counts, pruned_counts = [], []
    for paths in files:
        mask = read_mask(paths)[0]
        skeleton = extract_skeleton(mask)
        smooth = ndimage.gaussian_filter(mask * 1.0, 2, mode="mirror") > 0.5
        assert ndimage.label(skeleton, NEIGHBORHOOD)[1] == ndimage.label(smooth, NEIGHBORHOOD)[1]
        unpruned_counts.append(count_end_points(skeletonize(mask)))
        pruned_counts.append(count_end_points(skeleton))
    assert np.median(pruned_counts) <= 5 < 8 <= np.median(unpruned_counts)
