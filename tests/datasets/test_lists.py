import json

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.datasets.factory import get_validated_sources, list_split_names
from edgekit.datasets.lists import read_rows
from tests.miniatures import make_texture, save_image


@pytest.fixture
def read_list(open_named, tmp_path):
    for name in ("im/a.jpg", "im/b é.1.jpg", "flip/a.jpg", "gt/a.png", "gt/b é.1.png"):
        save_image(tmp_path / name, np.eye(8, dtype=bool))
    (tmp_path / "lists").mkdir()

    def read_sources(text, **options):
        (tmp_path / "lists/test.lst").write_bytes(text.encode())
        dataset = open_named("pairs", root=tmp_path, test="lists/test.lst", **options)
        return get_validated_sources(dataset, "test")

    return read_sources


@pytest.mark.parametrize(
    "text",
    [
        "im/a.jpg gt/a.png\nim/b é.1.jpg gt/b é.1.png\n",
        "\ufeffim\\a.jpg   gt\\a.png \r\n\r\n# note\r\nim\\b é.1.jpg\tgt\\b é.1.png",
        'im/a.jpg,gt/a.png\n"im/b é.1.jpg";"gt/b é.1.png"\n,,\n',
        "im/a.jpg gt/a.png 1.00\nim/a.jpg gt/a.png 0.75\nim/b é.1.jpg gt/b é.1.png 0.50",
        "../im/a.jpg ../gt/a.png\n./im/b é.1.jpg ./gt/b é.1.png",
        "/home/xy/im/a.jpg /home/xy/gt/a.png\nD:\\set\\im\\b é.1.jpg D:\\set\\gt\\b é.1.png",
        json.dumps([["im/a.jpg", "gt/a.png"], ["im/b é.1.jpg", "gt/b é.1.png"]], indent=1),
    ],
)
def test_list_formats_yield_same_pairs(read_list, tmp_path, text):
    sources = read_list(text)
    assert [source.name for source in sources] == ["im/a", "im/b é.1"]
    labels = [path.resolve() for source in sources for path in source.labels]
    assert labels == [tmp_path / "gt/a.png", tmp_path / "gt/b é.1.png"]


def test_tilde_expands_only_as_directory(read_list, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "im"))
    save_image(tmp_path / "~old.png", np.eye(8, dtype=bool))
    (source,) = read_list("~/a.jpg ~old.png")
    assert (source.image, *source.labels) == (tmp_path / "im/a.jpg", tmp_path / "~old.png")


def test_columns_resolve_against_separate_roots(read_list):
    assert read_list("a.jpg a.png", photo_root="im", label_root="gt")[0].name == "im/a"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("im/a.jpg gt/a.png\nphoto label", "line 2: expected"),
        ("im/a.jpg gt/a.png gt/a.png", "line 1: the row has three paths"),
        ('[["im/a.jpg", "gt/a.png", "gt/b.png"]]', "entry 1: the row has three paths"),
        ("\n", "is an empty list"),
        ("im/a.jpg", "line 1 names no label"),
        ("im/a.jpg im/a.jpg", "line 1 names no label"),
        ("\naug/a.jpg gt/a.png", r"line 2: aug/a\.jpg is not in"),
        ("im/a.jpg gt/a.png\nflip/a.jpg gt/a.png", "line 2: .* shares its label"),
        ('[["im/a.jpg", "gt/a.png"], 7]', "entry 2"),
        ('[["im/a.jpg", ', "must be a JSON list"),
        ("[" * 100_000, "must be a JSON list"),
        ("a.jpg" * 100_000, "line 1: expected"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_row_error_gives_location(read_list, text, cause):
    with pytest.raises(EdgekitError, match=cause):
        read_list(text)


def test_random_names_round_trip_with_any_separator(tmp_path):
    rng = np.random.default_rng(0)

    def make_name():
        inner = "".join(rng.choice(list("ab1 ,;.'()-é#"), rng.integers(8)))
        return f"x{inner}{rng.choice(['.jpg', '.PNG', '.tiff', '.mat'])}"

    rows = [[make_name(), make_name()] for _ in range(300)]
    lines = (str(rng.choice([" ", "  ", "\t", ",", ", "])).join(row) for row in rows)
    (tmp_path / "a.lst").write_text("\n".join(lines), encoding="utf-8")
    assert [list(map(str, row.paths)) for row in read_rows(tmp_path / "a.lst")] == rows


def test_equal_base_names_stay_in_one_split(open_named, tmp_path):
    rows = [(f"im/{angle}/{n}.png", f"gt/{angle}/{n}.png") for angle in range(4) for n in range(30)]
    for seed, (image, label) in enumerate(rows):
        save_image(tmp_path / image, make_texture(seed))
        save_image(tmp_path / label, np.eye(48, dtype=bool))
    (tmp_path / "train.lst").write_text(json.dumps(rows))
    names_by_split = list_split_names(open_named("pairs", root=tmp_path, train="train.lst"))
    train, val = (
        {name.split("/")[-1] for name in names_by_split[split]} for split in ("train", "val")
    )
    assert val
    assert not train & val


def test_published_biped_list_is_read(open_named, shared_data):
    roots = {"photo_root": "imgs/test", "label_root": "edge_maps/test"}
    dataset = open_named("pairs", root=shared_data / "biped/edges", test="test_rgb.lst", **roots)
    assert len(get_validated_sources(dataset, "test")) == 50
