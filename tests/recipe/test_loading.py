"""Finding, merging and validating recipes."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgekit import EdgekitError
from edgekit.io.yaml import dump_yaml, parse_yaml
from edgekit.recipe import list_recipe_files, load_recipe
from edgekit.registry import DATASETS


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, *overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(path, overrides)

    return write_and_load


def test_precedence_is_parent_then_child_then_overrides(load):
    recipe = load("extends: bsds500/pidinet\nseed: 1\ndata: {crop: 64}", "seed=2", "matched=null")
    assert (recipe.seed, recipe.data.crop, recipe.data.name) == (2, 64, "bsds500")
    assert recipe.matched is None


def test_parent_path_is_relative_to_child(load, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/team.yaml").write_text("extends: quickstart\nseed: 7")
    assert load(r"extends: base\team.yaml").seed == 7


def test_changing_component_name_drops_inherited_options():
    changes = ["detector.pretrained=false", "detector.name=outline", "data.name=shapes"]
    recipe = load_recipe("bsds500/pidinet", [*changes, "optimizer.name=sgd"])
    assert recipe.detector.options == {"pretrained": False}
    assert (recipe.data.options, recipe.data.train_on_val, recipe.data.repeat) == ({}, False, 1)
    assert recipe.data.crop == 320
    assert recipe.optimizer.weight_decay == 0


def test_crlf_and_byte_order_mark_are_accepted(load):
    text = "extends: quickstart\noptimizer:\n  lr: 1e-4\n"
    assert load(text.replace("\n", "\r\n").encode("utf-8-sig")) == load(text)
    assert load(text).optimizer.lr == 0.0001


@pytest.mark.parametrize("text", ["~/my images #2/é", r"~\my images #2\é"])
def test_paths_accept_tilde_backslashes_and_special_characters(text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    class Reader:
        def __init__(self, root: Path):
            self.root = root

    monkeypatch.setattr(type(DATASETS), "load", lambda *_: Reader)
    data = load_recipe("bsds500/pidinet", [f"data.root={text}"]).data
    assert data.build(DATASETS).root == tmp_path / "my images #2" / "é"


@pytest.mark.parametrize("text", ["2024", "007", "2027_01", "2027-01-02"])
def test_numeric_looking_name_is_preserved(text):
    recipe = load_recipe("bsds500/pidinet", [f"data.root={text}", f"wandb.name={text}"])
    assert str(recipe.data.options["root"]) == recipe.wandb.name == text


EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", r"line 2.*duplicate key \"seed\""),
        ("extends: mine.yaml", "circular"),
        ("extends: quickstart\nmached: null", "Unknown key 'mached'. Did you mean 'matched'"),
        ("extends: quickstart\ndata: {augment: {flop: 1}}", "Did you mean 'flip'"),
        ("extends: quickstart\noptimizer: {lr: fast}", "optimizer.lr is 'fast'"),
        ("extends: quickstart\noptimizer: {lr: .nan}", "finite"),
        ("extends: quickstart\nmatched: {dilations: [1]}", "same length"),
        ("extends: quickstart\ndetector: pidinet", "should be a mapping"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "must contain a YAML mapping"),
        ("seed: 1".encode("utf-16"), "not UTF-8"),
        pytest.param("seed: " + "[" * 50_000, "over the limit", id="deep"),
        pytest.param("#" * 300_000, "over the limit", id="long"),
        pytest.param(EXPONENTIAL_ALIASES, "over the limit", id="aliases"),
        ("seed: &self [*self]", "over the limit"),
    ],
)
def test_invalid_recipe_is_rejected_with_cause(load, text, message):
    with pytest.raises(EdgekitError, match=message):
        load(text)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.text("seed:-[]{}&*!?|'\"#,. \n\t01", max_size=25))
def test_arbitrary_override_is_valid_or_names_key(text):
    try:
        assert load_recipe("quickstart", [f"seed={text}"]).seed >= 0
    except EdgekitError as error:
        assert "seed" in str(error)  # noqa: PT017


@pytest.mark.parametrize("name", [name for name in list_recipe_files() if "/" not in name])
def test_resolved_recipe_round_trips_through_yaml(name):
    data = load_recipe(name).to_dict()
    assert parse_yaml(dump_yaml(data), name) == data
