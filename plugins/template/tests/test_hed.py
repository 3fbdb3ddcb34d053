import json

import pytest

from edgekit.testing import check_detector
from edgekit.training import train


@pytest.mark.parametrize("shape_options", [{}, {"in_channels": 5, "num_classes": 3}])
def test_detector_passes_interface_checks(shape_options):
    check_detector("hed", backbone="resnet10t", levels=3, **shape_options)


def test_quickstart_recipe_learns_edges(tmp_path):
    train("quickstart/hed", ["trainer.max_steps=80", "data.test=8"], tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text())["standard"]["ods"] > 0.6
