import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from edgekit import EdgekitError
from edgekit.datasets.base import SPLITS
from edgekit.datasets.factory import get_validated_sources, list_split_names
from edgekit.registry import DATASETS

EXPECTED_COUNTS = {
    **dict.fromkeys(("bsds500", "folder", "hku_is", "msra_b", "shapes"), (4, 2, 2)),
    **dict.fromkeys(("biped", "brind", "duts", "horses", "nyudv2", "pairs"), (4, 1, 2)),
    **dict.fromkeys(("sk_large", "sym_pascal", "wh_symmax", "sbd", "cityscapes"), (4, 1, 2)),
    **dict.fromkeys(("dut_omron", "ecssd", "sod"), (0, 0, 5)),
    "hed_bsds": (12, 1, 2),
    "multicue": (7, 1, 2),
    "pascal": (6, 1, 0),
    "photos": (4, 0, 0),
    "uded": (0, 0, 4),
}
PUBLISHED = sorted(EXPECTED_COUNTS.keys() - {"folder", "pairs", "photos", "shapes"})


def count_sources(dataset):
    return tuple(len(dataset.sources(split)) for split in SPLITS)


def test_every_built_in_dataset_has_miniature():
    built_in = [entry for entry in DATASETS.list_entries() if entry.module.startswith("edgekit.")]
    assert {entry.name for entry in built_in} == set(EXPECTED_COUNTS)


@pytest.mark.parametrize(
    ("name", "task"),
    [(name, task) for name in EXPECTED_COUNTS for task in DATASETS.load(name).tasks],
)
def test_miniature_is_read_completely_with_disjoint_splits(open_miniature, name, task):
    dataset = open_miniature(name, task)
    assert count_sources(dataset) == EXPECTED_COUNTS[name]
    for split in SPLITS:
        for source in pickle.loads(pickle.dumps(dataset.sources(split))):
            assert source.problem() is None
            sample = source.read()
            assert sample.labels.shape[-2:] == sample.photo.shape[:2]
            assert sample.labels.dtype == bool
            assert sample.labels.any() == (name != "photos")
    stems = [
        {name.split("/")[-1] for name in names} for names in list_split_names(dataset).values()
    ]
    assert sum(map(len, stems)) == len(set.union(*stems))


@pytest.mark.parametrize("name", PUBLISHED)
def test_missing_dataset_error_names_root_and_download_location(open_named, tmp_path, name):
    dataset_class = DATASETS.load(name)
    for root in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(EdgekitError) as error:
            open_named(name, dataset_class.tasks[0], root=root).sources("train")
        assert str(root) in str(error.value)
        assert dataset_class.download_location in str(error.value)


def test_unsupported_task_raises(open_named):
    with pytest.raises(EdgekitError, match="Set `task` to edge"):
        open_named("bsds500", "saliency", root="anywhere")


def test_two_copies_under_one_root_raise(open_miniature, tmp_path):
    dataset = open_miniature("biped")
    shutil.copytree(tmp_path / "BIPED", tmp_path / "BIPEDv2")
    with pytest.raises(EdgekitError, match="more than one"):
        dataset.sources("test")


def test_partial_download_provides_splits(open_miniature, tmp_path):
    dataset = open_miniature("duts", "saliency")
    shutil.rmtree(tmp_path / "DUTS-TR")
    assert count_sources(dataset) == (0, 0, 2)


def test_test_only_dataset_requires_use_for_train(open_miniature):
    with pytest.raises(EdgekitError, match="use_for=train"):
        get_validated_sources(open_miniature("ecssd", "saliency"), "train")
    assert count_sources(open_miniature("ecssd", "saliency", use_for="train")) == (4, 1, 0)


def test_missing_test_labels_log_warning(open_miniature, caplog):
    assert count_sources(open_miniature("hed_bsds", test_labels=None)) == (12, 1, 0)
    assert "no test labels" in caplog.text
    assert "berkeley.edu" in caplog.text


def test_sod_without_images_names_option(open_miniature):
    with pytest.raises(EdgekitError, match=r"data\.photos"):
        open_miniature("sod", "saliency", photos=None).sources("test")


def test_missing_listed_image_raises(open_miniature, tmp_path):
    dataset = open_miniature("msra_b", "saliency")
    for path in tmp_path.rglob("0_1_8.*"):
        path.unlink()
    with pytest.raises(EdgekitError, match="0_1_8 is in the split's list"):
        get_validated_sources(dataset, "test")


def test_nyudv2_modalities_share_labels(open_miniature):
    rgb, hha = (open_miniature("nyudv2", modality=modality) for modality in ("rgb", "hha"))
    both = open_miniature("nyudv2", modality="rgb+hha")
    assert rgb.tolerance == 0.011
    for split in SPLITS:
        rgb_sample, hha_sample = rgb.sources(split)[0].read(), hha.sources(split)[0].read()
        assert np.array_equal(255 - rgb_sample.photo, hha_sample.photo)
        assert np.array_equal(rgb_sample.labels, hha_sample.labels)
        expected = np.dstack([rgb_sample.photo, hha_sample.photo])
        assert np.array_equal(both.sources(split)[0].read().photo, expected)


def test_multicue_split_depends_on_draw_but_not_on_kind(open_miniature):
    edges, boundaries = (
        open_miniature("multicue"),
        open_miniature("multicue", kind="boundaries"),
    )
    assert [len(dataset.sources("test")[0].read().labels) for dataset in (edges, boundaries)] == [
        6,
        5,
    ]
    assert list_split_names(edges) == list_split_names(boundaries)
    assert (
        list_split_names(edges)["test"]
        != list_split_names(open_miniature("multicue", draw=2))["test"]
    )


@pytest.mark.parametrize(
    ("name", "task", "expected", "labeled_fraction"),
    [
        ("bsds500", "edge", (200, 100, 200), 0.0172),
        ("biped", "edge", (181, 19, 50), 0.0233),
        ("uded", "edge", (0, 0, 30), 0.0203),
        ("ecssd", "saliency", (0, 0, 600), 0.1468),
        ("sod", "saliency", (0, 0, 300), 0.3618),
        ("horses", "skeleton", (206, 22, 100), 0.00434),
    ],
)
def test_real_dataset_has_expected_split_sizes(
    open_named, shared_data, name, task, expected, labeled_fraction
):
    options = {"photos": shared_data / "bsds500"} if name == "sod" else {}
    dataset = open_named(name, task, root=shared_data / name, **options)
    assert count_sources(dataset) == expected
    sample = get_validated_sources(dataset, "test")[0].read()
    assert sample.labels.shape[1:] == sample.photo.shape[:2]
    assert sample.labels.mean() == pytest.approx(labeled_fraction, rel=0.01)


def test_duts_prefers_corrected_jpeg_mask(open_miniature, tmp_path):
    dataset = open_miniature("duts", "saliency")
    source = dataset.sources("train")[0]
    correct_mask = source.read().labels[0]
    mask_path = tmp_path / f"DUTS-TR/DUTS-TR-Mask/{source.name}.png"
    Image.open(mask_path).convert("L").save(mask_path.with_suffix(".jpg"), quality=100)
    Image.fromarray(~correct_mask).save(mask_path)
    corrected_source = type(dataset)("saliency", tmp_path).sources("train")[0]
    assert (corrected_source.read().labels[0] == correct_mask).all()
