"""`Model` with any number of channels and classes."""

import pytest
import torch

from edgekit import Detector, EdgekitError
from edgekit.matched import MatchEDHead
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model


class ConfigurableDetector(Detector):
    size_multiple = 4

    def __init__(self, in_channels: int = 3, num_classes: int = 1):
        super().__init__()
        self.convolution = torch.nn.Conv2d(in_channels, num_classes, 3, padding=1)

    def forward(self, images):
        return self.convolution(images)


class RGBDetector(ConfigurableDetector):
    def __init__(self):
        super().__init__()


@pytest.fixture
def model():
    torch.manual_seed(0)
    head = MatchEDHead(widths=[4], dilations=[1])
    head.attached = True
    return Model(ConfigurableDetector(5, 3), head).eval().requires_grad_(False)


def test_head_is_applied_to_each_class_separately(model):
    images = torch.rand(2, 5, 13, 18)
    raw = model.predict_raw(images)
    expected = torch.cat([model.head.predict(raw[:, [index]]) for index in range(3)], dim=1)
    assert expected.shape == (2, 3, 13, 18)
    torch.testing.assert_close(model(images), expected)


def test_default_normalization_is_imagenet_average(model):
    normalized = model.preprocess(torch.ones(1, 5, 4, 4))
    torch.testing.assert_close(normalized, torch.full((1, 5, 4, 4), (1 - 0.449) / 0.226))


def test_channels_and_class_names_round_trip_and_are_stored_once(model, tmp_path):
    assert model.get_config().class_names == ("0", "1", "2")
    config = model.get_config(class_names=["road", "river", "rail"])
    assert (config.in_channels, config.detector.options) == (5, {})
    Checkpoint(config, model.state_dict()).save(tmp_path / "model.ckpt")

    restored, images = (
        Checkpoint.open(tmp_path / "model.ckpt").build_model(),
        torch.rand(1, 5, 8, 8),
    )
    assert restored.get_config() == config
    assert torch.equal(restored(images), model(images))


def test_single_class_has_no_default_name():
    assert Model(ConfigurableDetector()).get_config().class_names == ()


def test_shape_in_detector_options_takes_precedence():
    """Format 2 stored every argument of the constructor as an option."""
    config = Model(ConfigurableDetector()).get_config()
    detector = type(config.detector)(name=config.detector.name, in_channels=1, num_classes=1)
    assert Model.from_config(config.model_copy(update={"detector": detector})).in_channels == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"in_channels": 5}, "in_channels is 5"), ({"class_names": ("a", "b")}, "num_classes is 1")],
)
def test_unsupported_shape_is_rejected(changes, message):
    config = Model(RGBDetector()).get_config().model_copy(update=changes)
    with pytest.raises(EdgekitError, match=message):
        Model.from_config(config)


def test_images_with_another_channel_count_are_rejected(model):
    with pytest.raises(EdgekitError, match=r"3 channels.*in_channels is 5"):
        model(torch.rand(1, 3, 8, 8))
