import pytest

from edgekit.config.base import ComponentConfig
from edgekit.datasets.factory import open_dataset
from tests.miniatures import write_miniature


@pytest.fixture
def open_named():
    """Return a function that opens a registered data set as a recipe does."""

    def open_section(name, task="edge", **options):
        return open_dataset(ComponentConfig(name=name, **options), task)

    return open_section


@pytest.fixture
def open_miniature(open_named, tmp_path):
    """Return a function that writes a data set's miniature under `tmp_path` and opens it."""

    def write_and_open(name, task="edge", **options):
        return open_named(name, task, **write_miniature(name, tmp_path, task) | options)

    return write_and_open
