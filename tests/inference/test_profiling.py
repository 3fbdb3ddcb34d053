import json

from torch import nn

from edgekit import Detector
from edgekit.inference.profiling import profile_checkpoint
from edgekit.models.checkpoint import Checkpoint
from tests.inference.toys import build_model_with_head
from tests.training.runs import run_command


class TwoLayerDetector(Detector):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 50, 3, padding=1), nn.Conv2d(50, 1, 1))

    def forward(self, images):
        return self.layers(images)


def test_parameter_and_flop_counts_match_closed_form():
    model, pixel_count = build_model_with_head(TwoLayerDetector()), 20 * 30
    costs = profile_checkpoint(Checkpoint(model.get_config(), model.state_dict()), (20, 30), "cpu")
    detector, head, total = costs.values()
    assert detector.parameters == 27 * 50 + 50 + 50 + 1
    assert detector.flops == 2 * pixel_count * (27 * 50 + 50)
    assert head.flops == 2 * 24 * 34 * 9 * (4 + 16 + 4)  # The size includes the margin.
    assert total.flops == detector.flops + head.flops
    assert 50 <= detector.peak_bytes / (4 * pixel_count) <= 60  # The 50 channels, and a few more.


def test_profile_command_reports_total_detector_and_head():
    report = json.loads(run_command("profile", "default", "--size", "32x48", "--json"))
    assert report["parameters"] == report["detector"]["parameters"] + report["head"]["parameters"]
    assert report["flops"] == report["detector"]["flops"] + report["head"]["flops"]
    assert report["size"] == [32, 48]
