"""Digests of a run's inputs, so that resuming and sweeps compare content and not file names."""

from collections.abc import Mapping

from edgekit.data.module import DataModule
from edgekit.models.checkpoint import Checkpoint

TEST_DIGEST_KEY = "test images and labels"


def compute_training_digests(data: DataModule, include_init: bool) -> dict[str, str]:
    """Return digests of the train and val data, of any teacher, and optionally of `init`."""
    digests = dict(data.content_digests)
    if include_init and data.recipe.init:
        digests["initial weights"] = Checkpoint.open(data.recipe.init).compute_digest()
    return digests


def describe_content_changes(saved: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Describe each digest that both mappings have, with different values."""
    changed = (name for name, digest in saved.items() if current.get(name, digest) != digest)
    return [f"the content of the {name} has changed" for name in changed]
