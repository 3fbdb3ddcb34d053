"""A detector with five input channels and three classes, under a user's Trainer."""

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import edgekit
from edgekit import Detector, EdgekitError, Sample
from edgekit.matched import MatchEDHead
from edgekit.metrics import BoundaryScore
from edgekit.training import AttachHead, DetectorModule, collate

SIZE = 32
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class MultiBandDetector(Detector):
    in_channels, num_classes = 5, 3

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(5, 3, 3, padding=1, padding_mode="replicate")

    def forward(self, images):
        return self.conv(images)


def make_pairs(count, seed):
    """Class k is a blurred line in band k + 2. The first two bands are noise."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.zeros(count, 3, SIZE, SIZE)
    for label in labels.flatten(0, 1):
        label[:, torch.randint(3, SIZE - 3, (), generator=generator)] = 1
    profile = torch.tensor([0.4, 0.8, 1, 0.8, 0.4]).expand(3, 1, 1, 5)
    noise = torch.rand(count, 2, SIZE, SIZE, generator=generator)
    images = torch.cat([noise, F.conv2d(labels, profile, padding=(0, 2), groups=3)], 1)
    return list(zip(images, labels.bool(), strict=True))


def test_head_trains_and_each_class_is_scored_and_predicted(tmp_path):
    torch.manual_seed(0)
    head = MatchEDHead((8, 8), (1, 1))
    module = DetectorModule(
        MultiBandDetector(), head, tolerance="1px", optimizer={"lr": 0.05}, matched={"lr": 0.05}
    )
    training_loader, test_pairs = DataLoader(make_pairs(32, 0), batch_size=4), make_pairs(4, 1)
    trainer = Trainer(max_epochs=16, callbacks=[AttachHead(0.25)], **QUIET)
    trainer.fit(module, training_loader)
    (scores,) = trainer.test(module, DataLoader(test_pairs, batch_size=3))
    assert scores["test/crisp/ods"] > 0.97
    # Suppression attenuates the border, so even a label's AC is below 1.
    test_labels = torch.stack([labels for _, labels in test_pairs])
    metric = BoundaryScore(protocol="crisp", num_classes=3)
    label_ac = metric(test_labels.float(), test_labels)["ac"].item()
    assert scores["test/crisp/ac"] == pytest.approx(label_ac, abs=0.005)

    swapped_pairs = [(image, labels.roll(1, 0)) for image, labels in test_pairs]
    assert trainer.test(module, DataLoader(swapped_pairs))[0]["test/crisp/ods"] < 0.5

    module.save(tmp_path / "model.ckpt")
    model = edgekit.load(tmp_path / "model.ckpt")
    assert (model.config.in_channels, len(model.class_names)) == (5, 3)
    image, labels = test_pairs[0]
    maps = model(image)
    assert maps.shape == (3, SIZE, SIZE)
    assert (maps.argmax(-1) - labels.byte().argmax(-1)).abs().max() <= 1
    torch.testing.assert_close(
        maps, trainer.predict(module, DataLoader([image]))[0][0], atol=1e-4, rtol=0
    )


def test_samples_with_classes_and_annotators_collate_and_train():
    samples = [
        Sample((255 * image).byte().permute(1, 2, 0).numpy(), np.stack([labels] * count, 1))
        for count, (image, labels) in enumerate(make_pairs(2, 0), 1)
    ]
    assert collate(samples)["labels"].shape == (2, 3, 2, SIZE, SIZE)
    module = DetectorModule(MultiBandDetector(), MatchEDHead((4,), (1,)))
    initial_weight = module.model.head.layers[0].weight.clone()
    loader = DataLoader(samples, batch_size=2, collate_fn=collate)
    Trainer(max_epochs=2, callbacks=[AttachHead(0)], **QUIET).fit(module, loader, loader)
    assert not torch.equal(module.model.head.layers[0].weight, initial_weight)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda image, labels: (image[:3], labels), r"\(B, 5, H, W\)"),
        (lambda image, labels: (image, labels[:2]), r"\(B, 3, H, W\)"),
        (lambda image, labels: (image, labels[0]), r"\(B, 3, H, W\)"),
    ],
)
def test_wrong_channel_or_class_count_is_refused(convert, message):
    loader = DataLoader([convert(*pair) for pair in make_pairs(2, 0)], batch_size=2)
    with pytest.raises(EdgekitError, match=message):
        Trainer(max_epochs=1, **QUIET).fit(DetectorModule(MultiBandDetector()), loader)
