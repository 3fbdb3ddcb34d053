import numpy as np
import pytest
import torch

from edgekit.batch import Batch
from edgekit.config.recipe import AugmentConfig
from edgekit.data.augmentation import Augmenter
from edgekit.datasets import Sample
from edgekit.registry import LOSSES
from edgekit.training import collate


@pytest.mark.parametrize("name", [entry.name for entry in LOSSES.list_entries()])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_padding_and_ignored_pixels_do_not_affect_loss(name, device):
    rng = np.random.default_rng(0)

    def make_crop(annotators, *size):
        ignore = np.zeros(size, bool)
        ignore[:3] = True
        labels = rng.random((annotators, *size)) < 0.2
        sample = Sample(np.zeros((*size, 3), np.uint8), labels, ignore)
        return Augmenter(16, AugmentConfig(), thin=True)(sample, 0)

    fields = collate([make_crop(1, 9, 14), make_crop(3, 16, 11)])
    batch = Batch(**{key: value.to(device) for key, value in fields.items()})
    assert batch.valid.sum((1, 2, 3)).tolist() == [6 * 14, 13 * 11]

    loss = LOSSES.load(name)()
    logits = torch.tensor(rng.normal(size=(2, 1, 16, 16)), device=device).float()
    (gradient,) = torch.autograd.grad(loss(logits.requires_grad_(), batch), logits)
    assert gradient[batch.valid].any()
    assert not gradient[~batch.valid].any()
    torch.testing.assert_close(loss(logits.where(batch.valid, 9), batch), loss(logits, batch))
