"""Leaks between splits, scoring without training images, and content digests."""

import shutil

import numpy as np
import pytest
from PIL import Image

from edgekit import EdgekitError
from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.datasets import digest
from edgekit.datasets.splits.fingerprint import encode_hashes
from tests.datasets.fixtures import (
    list_training_names,
    make_scan,
    open_recipe_data,
    write_flat_dataset,
    write_pair,
)
from tests.miniatures import make_texture, save_image, write_miniature


def write_splits(root, **counts):
    for split_index, (split, count) in enumerate(counts.items()):
        for number in range(count):
            write_pair(root, f"{split}/{split}{number}", make_texture([split_index, number]))


def make_fingerprint(training_sources):
    return DatasetFingerprint(hashes={"train": encode_hashes(training_sources)})


@pytest.fixture
def overlapping_root(tmp_path):
    """A given split in which the tile train/left overlaps the tile test/right."""
    write_splits(tmp_path, train=3, val=1, test=1)
    write_pair(tmp_path, "train/left", make_scan(0)[:128, :128])
    write_pair(tmp_path, "test/right", make_scan(0)[:128, 96:224])
    return tmp_path


def test_given_split_with_overlap_raises_with_working_fixes(overlapping_root):
    with pytest.raises(
        EdgekitError, match=r"left\.jpg is related to .*right\.jpg of test"
    ) as error:
        list_training_names(overlapping_root)
    for setting in ("drop_leaks=true", "detect_overlaps=false", "ignore_split_names=true"):
        assert f"data.{setting}" in str(error.value)
    assert list_training_names(overlapping_root, drop_leaks=True) == ["train0", "train1", "train2"]
    assert "left" in list_training_names(overlapping_root, detect_overlaps=False)
    redrawn = list_training_names(overlapping_root, ignore_split_names=True)
    assert ("train/left" in redrawn) == ("test/right" in redrawn)


def test_given_split_across_named_group_raises(tmp_path):
    for seed, name in enumerate(["train/a_1", "train/b_1", "val/c_1", "test/b_2"]):
        write_pair(tmp_path, name, make_texture(seed))
    with pytest.raises(EdgekitError, match=r"b_1\.jpg is related to .*b_2\.jpg of test"):
        list_training_names(tmp_path, group_by="<group>_*")
    assert list_training_names(tmp_path, group_by="<group>_*", drop_leaks=True) == ["a_1"]


def test_drawn_val_excludes_groups_related_to_test(tmp_path):
    write_splits(tmp_path, train=6)
    (val_source,) = open_recipe_data(tmp_path).sources("val")
    write_pair(tmp_path, "test/copy", np.array(Image.open(val_source.image)))
    data = open_recipe_data(tmp_path, drop_leaks=True)
    names = [source.name for source in (*data.training_sets[0], *data.sources("val"))]
    assert set(names) == {f"train{number}" for number in range(6)} - {val_source.name}


def test_copy_in_val_and_test_cannot_be_dropped(tmp_path):
    write_splits(tmp_path, train=2, val=1)
    write_pair(tmp_path, "test/copy", np.rot90(make_texture([1, 0])), "png")
    with pytest.raises(EdgekitError, match="both val and test"):
        list_training_names(tmp_path, drop_leaks=True)


def test_overlapping_lists_and_extra_sets_raise(tmp_path):
    rows = [f"images/{name}.jpg labels/{name}.png\n" for name in write_flat_dataset(tmp_path)]
    (tmp_path / "all.lst").write_text("".join(rows))
    (tmp_path / "last.lst").write_text("".join(rows[15:]))
    with pytest.raises(EdgekitError, match="also held out"):
        list_training_names(tmp_path, name="pairs", train="all.lst", test="last.lst")
    with pytest.raises(EdgekitError, match="also held out"):
        list_training_names(tmp_path, extra=[{"name": "photos", "root": tmp_path}])


def test_benchmark_drops_copies_but_keeps_overlapping_views(tmp_path):
    tiles = [make_scan(0)[:128, :128], make_scan(0)[:128, 64:192]]
    images = {"train/copy": tiles[1], "train/overlap": tiles[0], "test/view": tiles[1]}
    for name, pixels in (images | {"val/other": make_scan(1)[:128, :128]}).items():
        write_pair(tmp_path, name, pixels)
    (tmp_path / "labels").rename(tmp_path / "groundTruth")
    assert list_training_names(tmp_path, name="bsds500") == ["overlap"]


def test_held_out_benchmark_removes_test_images_from_training(tmp_path):
    write_miniature("bsds500", tmp_path / "main")
    shared_path = next((tmp_path / "main").rglob("train/*.jpg"))
    pixels = np.array(Image.open(shared_path))
    save_image(tmp_path / "other/imgs/00-copy.png", pixels)
    save_image(tmp_path / "other/gt/00-copy.png", np.zeros(pixels.shape[:2], bool))
    held_out = [{"name": "uded", "root": str(tmp_path / "other")}]
    names = list_training_names(tmp_path / "main", name="bsds500", held_out=held_out)
    assert set(names) == {"1", "2", "3", "4"} - {shared_path.stem}


def test_benchmark_scores_exclude_trained_images(tmp_path):
    write_splits(tmp_path, train=1, val=1, test=3)
    (tmp_path / "labels").rename(tmp_path / "groundTruth")
    test = open_recipe_data(tmp_path, name="bsds500").sources("test")
    report = open_recipe_data(
        tmp_path, make_fingerprint(test[1:2]), "bsds500"
    ).select_report_sources()
    assert [source.name for source in report.sources] == ["test0", "test2"]
    assert (report.split, report.excluded_names) == ("test", ("test1",))
    with pytest.raises(EdgekitError, match="none can be scored"):
        open_recipe_data(tmp_path, make_fingerprint(test), "bsds500").select_report_sources()


def test_val_scores_without_test_split_exclude_trained_images(tmp_path):
    write_splits(tmp_path, train=2, val=2)
    data = open_recipe_data(tmp_path)
    val = data.sources("val")
    report = open_recipe_data(tmp_path, make_fingerprint(val[:1])).select_report_sources()
    assert [source.name for source in report.sources] == ["val1"]
    assert (report.split, report.excluded_names) == ("val", ("val0",))
    with pytest.raises(EdgekitError, match=r"`init` was trained on 2 .* Add a test split"):
        data.check_training_overlap(make_fingerprint(val), "val", "`init`")


def test_init_trained_on_val_is_accepted_if_test_is_scored(tmp_path, caplog):
    write_splits(tmp_path, train=2, val=2, test=1)
    data = open_recipe_data(tmp_path)
    assert data.check_training_overlap(make_fingerprint(data.sources("val")), "val", "`init`") == (
        "val0",
        "val1",
    )
    assert "inflated" in caplog.text


def test_train_on_val_without_test_split_has_no_report_images(tmp_path):
    write_splits(tmp_path, train=2, val=2)
    data = open_recipe_data(tmp_path, train_on_val=True)
    assert len(data.training_sets[0]) == 4
    assert not data.has_report_images
    with pytest.raises(EdgekitError, match="train_on_val=true"):
        data.select_report_sources()
    report = open_recipe_data(tmp_path, train_on_val=1).select_report_sources()
    assert [source.name for source in report.sources] == ["val1"]


def test_test_tile_overlapping_trained_tile_raises(overlapping_root):
    leaky = open_recipe_data(overlapping_root, detect_overlaps=False).fingerprint
    with pytest.raises(EdgekitError, match=r"trained on 1 of the test images.*\n  right"):
        open_recipe_data(overlapping_root, leaky).select_report_sources()
    clean = open_recipe_data(overlapping_root, drop_leaks=True).fingerprint
    assert len(open_recipe_data(overlapping_root, clean).select_report_sources().sources) == 2


class TestContentDigest:
    @pytest.fixture
    def root(self, tmp_path):
        write_splits(tmp_path / "data", train=2, val=1, test=1)
        return tmp_path / "data"

    @pytest.mark.parametrize(
        "path", ["images/train/train1.jpg", "labels/train/train0.png", "labels/val/val0.png"]
    )
    def test_changes_with_train_or_val_file(self, root, path):
        original = open_recipe_data(root).compute_content_digest()
        save_image(root / path, np.flipud(Image.open(root / path)))
        assert open_recipe_data(root).compute_content_digest() != original

    def test_changes_with_selected_bands(self, root):
        for path in root.glob("images/*/*"):
            save_image(path, np.array(Image.open(path).convert("RGB")))
        first, second = (open_recipe_data(root, bands=[band]) for band in (1, 2))
        assert first.compute_content_digest() != second.compute_content_digest()

    def test_ignores_location_and_covers_test_only_on_request(self, root, tmp_path):
        copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
        save_image(copy / "labels/test/test0.png", np.eye(48, k=3, dtype=bool))
        first, second = open_recipe_data(root), open_recipe_data(copy)
        assert first.compute_content_digest() == second.compute_content_digest()
        assert first.compute_content_digest(["test"]) != second.compute_content_digest(["test"])

    def test_hashes_no_file_again_while_unchanged(self, root, monkeypatch):
        original = open_recipe_data(root).compute_content_digest()
        monkeypatch.setattr(digest, "_hash_file", lambda path: pytest.fail(f"{path} was read"))
        assert open_recipe_data(root).compute_content_digest() == original
