import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.metrics import adapted_rand_error, variation_of_information

from edgekit.errors import EdgekitError
from edgekit.geometry import build_region_hierarchy
from edgekit.metrics import RegionScore
from edgekit.scoring.regions import measure_hierarchy, measure_partition
from edgekit.training.searches import RegionLevelSearch
from tests.geometry.test_regions import make_voronoi_cells
from tests.processes import run_on_forked_ranks


def make_image(seed):
    """Return a prediction, and the labels of 1 to 3 annotators, all of which include the id 0."""
    rng = np.random.default_rng(seed)
    noise = rng.random((6, 30 + seed, 40))
    noise = noise + rng.random((2 + seed % 3, *noise.shape))
    partitions = ndimage.gaussian_filter(noise, (0, 0, 4, 4)).argmax(1)
    return partitions[0], partitions[1:]


def compute_expected_scores(images):
    image_means, covered_area, area, match_count, region_count = [], 0, 0, 0, 0
    for regions, labels in images:
        annotator_scores = []
        for label in labels:
            actual, expected = regions[label > 0], label[label > 0]
            split, merge = variation_of_information(expected, actual)
            annotator_scores.append([adapted_rand_error(label, regions)[0], split, merge])
            for label_id in set(expected):
                mask = expected == label_id
                ious = [
                    (mask & (actual == region)).sum() / (mask | (actual == region)).sum()
                    for region in set(actual)
                ]
                covered_area += mask.sum() * max(ious)
                match_count += max(ious) > 0.5
            area += len(expected)
            region_count += len(set(actual)) + len(set(expected))
        image_means.append(np.mean(annotator_scores, axis=0))
    rand_error, split, merge = np.mean(image_means, axis=0)
    return {
        "rand_error": rand_error,
        "variation_of_information": split + merge,
        "vi_split": split,
        "vi_merge": merge,
        "covering": covered_area / area,
        "object_f1": 2 * match_count / region_count,
    }


def compute_scores(seeds, **kwargs):
    metric = RegionScore(**kwargs)
    for seed in seeds:
        regions, labels = map(torch.from_numpy, make_image(seed))
        metric.update(regions[None], labels[None], ids=[seed])
    return {name: score.item() for name, score in metric.compute().items()}


def test_scores_match_scikit_image_and_brute_force():
    expected = compute_expected_scores(map(make_image, range(5)))
    assert 0 < expected["object_f1"] < 1
    assert compute_scores(range(5)) == pytest.approx(expected, abs=1e-12)


def test_ignore_mask_equals_label_zero_and_ids_may_be_sparse():
    regions, labels = make_image(2)
    ignore = np.random.default_rng(0).random(regions.shape) < 0.3
    actual = RegionScore()(regions * 2**50, np.where(ignore, -1, labels * 2**50), ignore=ignore)
    expected = compute_expected_scores([(regions, labels * ~ignore)])
    assert {name: score.item() for name, score in actual.items()} == pytest.approx(expected)


def test_hierarchy_terms_equal_those_of_each_cut():
    labels, levels = make_image(1)[1], [0, 0.2, 0.3, 1]
    hierarchy = build_region_hierarchy(np.random.default_rng(0).random(labels.shape[1:]))
    expected = [measure_partition(hierarchy.cut(level), labels) for level in levels]
    np.testing.assert_allclose(measure_hierarchy(hierarchy, labels, levels=levels), expected)


def test_invalid_inputs_are_rejected():
    regions, labels = make_image(0)
    with pytest.raises(EdgekitError, match="segment_regions"):
        RegionScore().update(regions / 5, labels)
    with pytest.raises(EdgekitError, match="shape"):
        RegionScore().update(regions[1:], labels)
    with pytest.raises(EdgekitError, match="no pixels to score"):
        RegionScore()(regions, labels * 0)


def test_level_search_separates_true_from_false_boundaries():
    cells, lines = make_voronoi_cells()
    boundaries = np.maximum(lines * 0.95, make_voronoi_cells(seed=1)[1][::-1] * 0.6)
    search = RegionLevelSearch()
    search.update([boundaries], [np.zeros_like(lines)[None]])
    assert search.compute() is None
    search.update([boundaries], [np.pad(lines[4:-4, 4:-4], 4)[None]])  # The lines end early.
    assert build_region_hierarchy(boundaries).cut(search.compute()).max() == cells.max()


def check_scores_on_rank(rank, directory):
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=2
    )
    expected = compute_scores(range(5), sync_on_compute=False)
    assert compute_scores([[0, 2, 4], [1, 3, 0]][rank]) == expected  # The sampler repeats image 0.
    assert compute_scores([range(5), []][rank]) == expected
    torch.distributed.destroy_process_group()


def test_scores_are_exact_under_ddp(tmp_path):
    run_on_forked_ranks(check_scores_on_rank, 2, tmp_path)
