"""Run directories, `hf://` and `wandb://`, with the real clients and servers on loopback."""

import socket
from pathlib import Path

import numpy as np
import pytest
import wandb
from huggingface_hub import ModelCard, constants

import edgekit
from edgekit import EdgekitError
from edgekit.io.yaml import parse_yaml
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.remote.reference import Reference
from edgekit.models.sources import resolve_model
from edgekit.recipe import load_recipe
from edgekit.training.sweep import plan_trials
from tests.inference.toys import make_image
from tests.models.servers import HUB_TOKEN, HubServer, WandbServer
from tests.training.runs import FaultInjector, run_command, train_tiny

SHORT_RUN = "trainer.max_epochs=1", "data.val=1", "data.test=1"


@pytest.fixture(autouse=True)
def _allow_only_loopback(monkeypatch, tmp_path):
    """Fail before a client can look up any other host, and give each test empty caches."""
    resolve_host = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"A client tried to reach {host}.")
        return resolve_host(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("EDGEKIT_CACHE_DIR", str(tmp_path / "cache"))
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "*")


@pytest.fixture
def hub_server(monkeypatch, tmp_path):
    with HubServer() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", HUB_TOKEN)
        yield server


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    wandb.teardown()  # A running service would keep its earlier settings.
    with WandbServer() as server:
        variables = {"BASE_URL": server.url, "API_KEY": "0" * 40, "ERROR_REPORTING": "false"}
        variables |= dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), tmp_path)
        for name, value in (variables | {"MODE": "online"}).items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        yield server
        wandb.teardown()


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("secret-run"), *SHORT_RUN).folder


@pytest.fixture(scope="module")
def versions(run_directory):
    """Two model files with different weights."""
    first = Checkpoint.open(run_directory)
    weights = {key: 0.5 * x if x.dtype.kind == "f" else x for key, x in first.weights.items()}
    return first.to_bytes(), Checkpoint(first.config, weights, first.recipe).to_bytes()


def read_model(source):
    return resolve_model(source).read_bytes()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hf://lab/model", ("hf", "lab/model", "main")),
        (Path("hf://lab/model.v2/"), ("hf", "lab/model.v2", "main")),
        ("hf://lab/model@refs/pr/1/a/b.ckpt", ("hf", "lab/model", "refs/pr/1", "a/b.ckpt")),
        ("hf://lab/model@fix%2Fhead", ("hf", "lab/model", "fix/head")),
        ("wandb://lab/my edges/model", ("wandb", "lab/my edges/model", "latest")),
        ("wandb://lab/edges/m:v1/a.ckpt#best", ("wandb", "lab/edges/m", "v1", "a.ckpt", "best")),
    ],
)
def test_reference_round_trips(text, expected):
    assert Reference.parse(text) == Reference(*expected)
    assert Reference.parse(str(Reference(*expected))) == Reference(*expected)


@pytest.mark.parametrize(
    "text", ["hf://lab", "hf://lab/model@", "hf://lab/model/../a", "wandb://lab/model", "s3://a/b"]
)
def test_invalid_reference_shows_syntax(text):
    with pytest.raises(EdgekitError, match=r"hf://OWNER/NAME|wandb://ENTITY/PROJECT"):
        edgekit.load(text)


def test_commands_and_recipes_take_directories(run_directory, tmp_path):
    assert run_command("info", run_directory) == run_command("info", run_directory / "best.ckpt")
    scores = run_command("test", run_directory, "--json")
    assert scores == (run_directory / "scores.json").read_text()
    assert load_recipe("quickstart", [f"init={run_directory}"]).detector.to_dict()["schedule"]
    run_command("push", run_directory, tmp_path / "public")
    assert resolve_model(tmp_path / "public") == tmp_path / "public/model.ckpt"
    with pytest.raises(EdgekitError, match=r"directory without best\.ckpt"):
        edgekit.load(tmp_path)
    (tmp_path / "last.ckpt").touch()
    with pytest.raises(EdgekitError, match=r"no best\.ckpt yet"):
        edgekit.load(tmp_path)


def test_pushed_model_is_private_and_loads_by_name(hub_server, run_directory, monkeypatch):
    run_command("push", run_directory, "hf://lab/model")
    repository = hub_server.repositories["lab/model"]
    assert repository.private
    assert not any(b"secret" in body for *_, body in hub_server.requests)
    card = ModelCard(repository.files["README.md"].decode())
    assert card.data.library_name == "edgekit"
    assert 'edgekit.load("hf://lab/model")' in card.text
    scores = parse_yaml(card.text.partition("of the run")[2].partition("##")[0], "card")
    expected = parse_yaml((run_directory / "scores.json").read_text(), "scores")
    assert scores["crisp"]["ods"] == pytest.approx(expected["crisp"]["ods"], abs=1e-4)

    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_other")
        with pytest.raises(EdgekitError, match="does not exist, or is private"):
            edgekit.load("hf://lab/model")
        with pytest.raises(EdgekitError, match="hf auth login"):
            run_command("push", run_directory, "hf://lab/other")
    maps = [edgekit.load(source)(make_image()) for source in ("hf://lab/model", run_directory)]
    np.testing.assert_array_equal(*maps)


def test_push_never_changes_visibility_or_replaces_edited_card(hub_server, run_directory):
    private = hub_server.create_repository("lab/private", {}, private=True)
    with pytest.raises(EdgekitError, match="is private"):
        run_command("push", run_directory, "hf://lab/private", "--public")
    run_command("push", run_directory, "hf://lab/public", "--public")
    public = hub_server.repositories["lab/public"]
    with pytest.raises(EdgekitError, match="Pass --public"):
        run_command("push", run_directory, "hf://lab/public")
    assert (private.files, public.private, len(public.commits)) == ({}, False, 2)

    run_command("push", run_directory, "hf://lab/public", "--public")
    card = public.files["README.md"]
    public.add_commit({"README.md": card.replace(b"An edgekit model", b"Cracks")})
    with pytest.raises(EdgekitError, match="--overwrite"):
        run_command("push", run_directory, "hf://lab/public", "--public")
    assert len(public.commits) == 4
    run_command("push", run_directory, "hf://lab/public", "--public", "--overwrite")
    assert public.files["README.md"] == card


def test_hub_revisions_and_files_are_cached(hub_server, versions, monkeypatch):
    repository = hub_server.create_repository("lab/model", {"model.ckpt": versions[0]})
    pinned = f"hf://lab/model@{repository.branches['main']}"
    assert read_model("hf://lab/model") == versions[0]
    repository.add_commit({"model.ckpt": versions[1]})
    repository.add_commit({"old/best.ckpt": versions[0]}, "dev")
    assert read_model("hf://lab/model") == versions[1]
    recipe = load_recipe("quickstart", ["init=hf://lab/model@dev/old/best.ckpt"])
    assert recipe.init == f"hf://lab/model@{repository.branches['dev']}/old/best.ckpt#dev"
    for source, message in ("@dev", "no file model.ckpt"), ("@other", "no such branch"):
        with pytest.raises(EdgekitError, match=message):
            edgekit.load(f"hf://lab/model{source}")

    hub_server.is_available, hub_server.requests = False, []
    assert (read_model(pinned), hub_server.requests) == (versions[0], [])
    assert read_model("hf://lab/model") == versions[1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(EdgekitError, match="is not cached"):
        edgekit.load("hf://lab/other")


def test_wandb_aliases_and_files_are_cached(wandb_server, versions, monkeypatch, caplog):
    source = "wandb://lab/edges/model"
    wandb_server.add_version({"best.ckpt": versions[0], "other.ckpt": versions[1]}, "best")
    assert read_model(f"{source}:best") == versions[0]
    assert read_model(f"{source}:best/other.ckpt") == versions[1]
    wandb_server.add_version({"renamed.ckpt": versions[1], "notes.txt": b"text"}, "best")
    assert run_command("info", f"{source}:best")
    assert read_model(source) == versions[1]
    for suffix, message in (":other", "not found"), (":v1/a.ckpt", r"(?s)no a\.ckpt.*notes\.txt"):
        with pytest.raises(EdgekitError, match=message):
            edgekit.load(source + suffix)

    wandb_server.is_available, wandb_server.requests = False, []
    assert (read_model(f"{source}:v0"), wandb_server.requests) == (versions[0], [])
    monkeypatch.setattr("edgekit.models.remote.wandb._REFRESH_TIMEOUT_SECONDS", 1)
    assert read_model(f"{source}:best") == versions[1]
    assert "is the cached v1" in caplog.text


def test_resumed_run_and_sweep_keep_revisions_after_aliases_move(
    hub_server, wandb_server, versions, tmp_path
):
    repository = hub_server.create_repository("lab/model", {"model.ckpt": versions[0]})
    wandb_server.add_version({"best.ckpt": versions[0]}, "best")
    settings = [*SHORT_RUN, "init=hf://lab/model", "distill.teacher=wandb://lab/edges/model:best"]
    expected = f"hf://lab/model@{repository.branches['main']}#main"
    expected = expected, "wandb://lab/edges/model:v0#best"
    out = tmp_path / "sweep/setting/seed-0"
    with pytest.raises(SystemExit):
        train_tiny(out, *settings, callbacks=[FaultInjector(out, "SIGTERM:1")])

    repository.add_commit({"model.ckpt": versions[1]})
    wandb_server.add_version({"best.ckpt": versions[1]}, "best")
    hub_server.requests, wandb_server.requests = [], []
    assert train_tiny(out, *settings, resume=True).result
    trials = plan_trials("quickstart", settings, {}, 2, tmp_path / "sweep")
    for recipe in load_recipe(out / "recipe.yaml"), *(trial.recipe for trial in trials):
        assert (recipe.init, recipe.distill.teacher) == expected
    assert hub_server.requests == wandb_server.requests == []
    with pytest.raises(EdgekitError, match=r"distill\.teacher was .*v0#best"):
        train_tiny(out, *settings, "distill.teacher=wandb://lab/edges/model:v1", resume=True)
