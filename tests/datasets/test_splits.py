"""Given splits are recognized, and drawn splits keep each group on one side."""

import json
import os
from collections import Counter, defaultdict

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.datasets.factory import list_split_names
from tests.datasets.fixtures import (
    get_split_by_name,
    list_training_names,
    make_scan,
    make_tiles,
    write_flat_dataset,
    write_pair,
)
from tests.miniatures import make_texture, save_image


def list_image_paths(dataset, *splits):
    return {source.image for split in splits for source in dataset.sources(split)}


def count_groups_by_split(dataset, get_group):
    """Return how many groups each split has, after asserting that none spans two splits."""
    splits_by_group = defaultdict(set)
    for name, split in get_split_by_name(dataset).items():
        splits_by_group[get_group(name)].add(split)
    assert {len(splits) for splits in splits_by_group.values()} == {1}
    return Counter(split for (split,) in splits_by_group.values())


@pytest.mark.parametrize(
    ("train_template", "held_out_template", "split"),
    [
        ("train_set/{}", "test_set/{}", "test"),
        ("train2017/{}", "val2017/{}", "val"),
        ("MyTrainingImages/{}", "MyTestImages/{}", "test"),
        ("trainval/{}", "holdout/{}", "test"),
        ("DUTS-TR/{}", "DUTS-TE/{}", "test"),
        ("site/train/{}", "site/test/{}", "test"),
        ("train_{}", "testA_{}", "test"),
    ],
)
def test_split_names_in_paths_are_recognized(
    open_named, tmp_path, train_template, held_out_template, split
):
    train_names = [train_template.format(number) for number in range(8)]
    held_out_names = [held_out_template.format(number) for number in range(4)]
    for seed, name in enumerate([*train_names, *held_out_names]):
        write_pair(tmp_path, name, make_texture(seed))
    dataset = open_named("folder", root=tmp_path)
    expected = {tmp_path / f"images/{name}.jpg" for name in held_out_names}
    assert list_image_paths(dataset, split) == expected
    assert len(list_image_paths(dataset, "train", "val", "test") - expected) == 8
    assert not (tmp_path / "split.json").exists()


def test_wildcard_does_not_pool_split_directories(open_named, tmp_path):
    for seed, directory in enumerate(["a_train"] * 3 + ["b_test1", "b_test2"]):
        write_pair(tmp_path / directory, seed, make_texture(seed))
    patterns = {"images": "*/images/<name>.jpg", "labels": "*/labels/<name>.png"}
    assert list_split_names(open_named("folder", root=tmp_path, **patterns))["test"] == ["3", "4"]


@pytest.mark.parametrize("templates", [("main/{}", "test_set/{}"), ("img_{}", "test_{}")])
def test_partial_split_names_raise_unless_ignored(open_named, tmp_path, templates):
    for seed in range(10):
        write_pair(tmp_path, templates[seed % 2].format(seed), make_texture(seed))
    with pytest.raises(EdgekitError, match=r"data\.ignore_split_names=true"):
        open_named("folder", root=tmp_path).sources("train")
    dataset = open_named("folder", root=tmp_path, ignore_split_names=True)
    assert Counter(get_split_by_name(dataset).values()) == {"train": 8, "val": 1, "test": 1}


def test_split_word_substrings_are_not_split_names(open_named, tmp_path):
    for seed in range(10):
        write_pair(
            tmp_path, f"{('latest', 'valves', 'strain')[seed % 3]}/{seed}", make_texture(seed)
        )
    splits = get_split_by_name(open_named("folder", root=tmp_path))
    assert Counter(splits.values()) == {"train": 8, "val": 1, "test": 1}


def test_text_lists_block_draw_and_can_define_split(open_named, tmp_path):
    names = write_flat_dataset(tmp_path, 6)
    (tmp_path / "sets").mkdir()
    (tmp_path / "sets/train.txt").write_text("\n".join(names[:3]))
    (tmp_path / "sets/val.txt").write_text(f"# comment\r\n{names[3]}\r\n")
    rows = (f"/images/{name}.jpg /labels/{name}.png\n" for name in names[4:])
    (tmp_path / "sets/test.txt").write_text("".join(rows))
    with pytest.raises(EdgekitError, match=r"'data\.split_file=sets/<split>\.txt'"):
        open_named("folder", root=tmp_path).sources("train")
    dataset = open_named("folder", root=tmp_path, split_file="sets/<split>.txt")
    assert list_split_names(dataset) == {"train": names[:3], "val": names[3:4], "test": names[4:]}


@pytest.mark.parametrize("spelling", ["{}", "{}.jpg", "images/{}.jpg", ".\\images\\{}.JPG", " {} "])
def test_split_file_entries_match_names_and_path_tails(open_named, tmp_path, spelling):
    names = write_flat_dataset(tmp_path)
    expected = {"Train": names[:10], "validation": names[10:12], "test": names[12:]}
    entries = {split: list(map(spelling.format, members)) for split, members in expected.items()}
    (tmp_path / "custom.json").write_text(json.dumps(entries))
    actual = list_split_names(open_named("folder", root=tmp_path, split_file="custom.json"))
    assert list(actual.values()) == list(expected.values())


@pytest.mark.parametrize("file_name", ["custom.json", "split.json"])
def test_unmatched_split_file_entry_raises(open_named, tmp_path, file_name):
    names = write_flat_dataset(tmp_path, 5)
    (tmp_path / file_name).write_text(json.dumps({"train": names[:4], "test": ["p4"]}))
    options = {"split_file": tmp_path / file_name} if file_name == "custom.json" else {}
    with pytest.raises(EdgekitError, match=r"do not exist.*\n  p4"):
        open_named("folder", root=tmp_path, **options).sources("train")


def test_split_file_contradicting_directories_raises(open_miniature, tmp_path):
    dataset = open_miniature("folder")
    (tmp_path / "split.json").write_text('{"test": ["1"]}')
    with pytest.raises(EdgekitError, match="disagrees"):
        dataset.sources("train")


def test_edited_split_file_is_obeyed_and_never_rewritten(open_named, tmp_path):
    write_flat_dataset(tmp_path, 10)
    names_by_split = list_split_names(open_named("folder", root=tmp_path))
    names_by_split["test"].append(moved_name := names_by_split["train"].pop())
    (tmp_path / "split.json").write_text(edited_text := json.dumps(names_by_split))
    write_flat_dataset(tmp_path, 20)
    splits = get_split_by_name(open_named("folder", root=tmp_path))
    assert (len(splits), splits[moved_name]) == (20, "test")
    assert (tmp_path / "split.json").read_text() == edited_text


def test_latin_1_names_round_trip_through_split_file(open_named, tmp_path):
    for seed in range(4):
        write_pair(tmp_path, os.fsdecode(b"caf\xe9") + str(seed), make_texture(seed))
    drawn = list_split_names(open_named("folder", root=tmp_path))
    assert list_split_names(open_named("folder", root=tmp_path, split_file="split.json")) == drawn


def test_overlapping_tiles_with_random_names_are_split_by_scan(open_named, tmp_path):
    numbers, scan_by_name = iter(np.random.default_rng(0).permutation(100)), {}
    for scan in range(5):
        for tile in make_tiles(make_scan(scan), 96, 72).values():
            write_pair(tmp_path, name := str(next(numbers)), tile)
            scan_by_name[name] = scan
    counts = count_groups_by_split(open_named("folder", root=tmp_path), scan_by_name.get)
    assert counts == {"train": 3, "val": 1, "test": 1}
    assert len(list_training_names(tmp_path)) == 27


@pytest.mark.parametrize("template", ["scan{0}/{1}_{2}", "scan{0}/{0}_{1}_{2}"])
def test_scan_directory_includes_blank_tiles(open_named, tmp_path, template):
    for scan in range(4):
        tiles = make_tiles(make_scan(scan, 192), 96, 48)
        tiles |= {(999, x): np.zeros((96, 96), np.uint8) for x in range(4)}
        if scan == 3:  # Content links none of this scan's tiles.
            tiles = {offsets: make_texture(offsets, 96) for offsets in tiles}
        for offsets, tile in tiles.items():
            write_pair(tmp_path, template.format(scan, *offsets), tile)
    counts = count_groups_by_split(open_named("folder", root=tmp_path), lambda name: name[:5])
    assert counts == {"train": 2, "val": 1, "test": 1}


def test_single_scan_cannot_be_split_unless_overlaps_are_allowed(open_named, tmp_path):
    for (y, x), tile in make_tiles(make_scan(0, 192), 96, 48).items():
        write_pair(tmp_path, f"{y}_{x}", tile)
    with pytest.raises(EdgekitError, match=r"All 9 images.*data\.detect_overlaps=false"):
        open_named("folder", root=tmp_path).sources("train")
    assert len(list_training_names(tmp_path, detect_overlaps=False)) == 7


def test_majority_group_is_always_trained_on(open_named, tmp_path):
    for index, prefix in enumerate("abcdef"):
        root = tmp_path / prefix
        for seed, group in enumerate([prefix] * 3 + ["y", "z"]):
            write_pair(root, f"{group}_{seed}", make_texture([index, seed]))
        train = list_split_names(open_named("folder", root=root, group_by="<group>_*"))["train"]
        assert train == [f"{prefix}_{seed}" for seed in range(3)]


@pytest.mark.parametrize(
    ("pattern", "template"),
    [("<group>_y*_x*", "scan_{}_y{}_x0"), ("<group>_*.png", "s{}_{}_0"), ("<group>/*", "s{}/{}")],
)
def test_group_by_keeps_equal_groups_in_one_split(open_named, tmp_path, pattern, template):
    scan_by_name = {template.format(scan, row): scan for scan in range(5) for row in range(6)}
    for seed, name in enumerate(scan_by_name):
        write_pair(tmp_path, name, make_texture(seed))
    dataset = open_named("folder", root=tmp_path, group_by=pattern)
    assert count_groups_by_split(dataset, scan_by_name.get) == {"train": 3, "val": 1, "test": 1}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("*_y*", "must contain <group> once"), ("<group>_y*", r"does not match 3 .*\n  p00")],
)
def test_invalid_or_unmatched_group_by_raises(open_named, tmp_path, pattern, message):
    write_flat_dataset(tmp_path, 3)
    with pytest.raises(EdgekitError, match=message):
        open_named("folder", root=tmp_path, group_by=pattern).sources("train")


def test_scene_directories_stay_in_one_split(open_named, tmp_path):
    for scene in range(20):
        for index, view in enumerate(("left", "right")):
            write_pair(tmp_path, f"scene{scene}/{view}", make_texture([scene, index]))
    counts = count_groups_by_split(open_named("folder", root=tmp_path), os.path.dirname)
    assert counts == {"train": 16, "val": 2, "test": 2}


def test_added_copies_join_split_of_original(open_named, tmp_path):
    names = write_flat_dataset(tmp_path)
    (tmp_path / "split.json").write_text(
        json.dumps({"train": names[:8], "val": names[8:10], "test": names[10:]})
    )
    for seed, name in enumerate(names):
        write_pair(tmp_path, f"cropped/{name}", make_texture(seed)[9:, 9:])
        write_pair(tmp_path, f"{seed} (copy)", np.fliplr(make_texture(seed)))
    splits = get_split_by_name(open_named("folder", root=tmp_path))
    for seed, name in enumerate(names):
        assert splits[name] == splits[f"cropped/{name}"] == splits[f"{seed} (copy)"]


def test_all_blank_training_labels_raise(tmp_path):
    for name in write_flat_dataset(tmp_path, 5):
        save_image(tmp_path / f"labels/{name}.png", np.zeros((48, 48), bool))
    with pytest.raises(EdgekitError, match="Every training label is blank"):
        list_training_names(tmp_path)
