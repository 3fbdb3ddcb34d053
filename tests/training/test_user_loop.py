"""The head, the callback and the Metric, in a user's own training code."""

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from edgekit import EdgekitError
from edgekit.matched import MatchEDHead, matching_loss
from edgekit.metrics import BoundaryScore
from edgekit.training import AttachHead

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def make_blurred_lines():
    labels = torch.zeros(8, 1, 32, 32)
    for index, label in enumerate(labels):
        label[:, :, 8 + 2 * index] = 1
    ridge = torch.tensor([0.3, 0.7, 0.72, 0.7, 0.3]).view(1, 1, 1, 5)
    return F.conv2d(labels, ridge, padding=(0, 2)), labels.bool()


def test_plain_loop_makes_thick_lines_crisp():
    torch.manual_seed(0)
    thick, labels = make_blurred_lines()
    head = MatchEDHead(widths=(8, 8), dilations=(1, 1))
    optimizer = torch.optim.Adam(head.parameters(), 2e-2)
    for _ in range(80):
        optimizer.zero_grad()
        matching_loss(head(thick), labels).backward()
        optimizer.step()
    crisp = head.eval()(thick).sigmoid().detach()
    assert BoundaryScore(protocol="crisp", tolerance=0.05)(crisp, labels)["ods"] > 0.95
    assert (crisp > 0.5).sum() == pytest.approx(8 * 32, rel=0.1)


class UserModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Conv2d(1, 1, 3, padding=1)
        self.head = MatchEDHead()
        self.score = BoundaryScore(protocol="crisp")
        self.attached = []

    def training_step(self, batch):
        images, labels = batch
        logits = self.net(images)
        loss = F.binary_cross_entropy_with_logits(logits, labels.float())
        self.attached.append(self.head.attached)
        if self.head.attached:
            loss = loss + matching_loss(self.head(logits.sigmoid()), labels)
        return loss

    def validation_step(self, batch):
        self.score.update(self.head(self.net(batch[0]).sigmoid()).sigmoid(), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.score.compute())
        self.score.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_steps": 8}])
def test_callback_attaches_head_of_any_module(limit):
    loader = DataLoader(list(zip(*make_blurred_lines(), strict=True)), batch_size=4)
    module = UserModule()
    trainer = lightning.Trainer(callbacks=[AttachHead()], accelerator="cpu", **limit, **QUIET)
    trainer.fit(module, loader, loader)
    assert module.attached == [False] * 4 + [True] * 4
    thick, labels = make_blurred_lines()
    crisp = module.eval().head(module.net(thick).sigmoid()).sigmoid().detach()
    expected = BoundaryScore(protocol="crisp")(crisp, labels)["ods"]
    assert trainer.callback_metrics["ods"] == pytest.approx(expected.item(), abs=1e-4)

    restored = UserModule()
    restored.load_state_dict(module.state_dict())
    assert restored.head.attached


def test_unbounded_run_is_refused():
    trainer = lightning.Trainer(callbacks=[AttachHead()], max_epochs=-1, **QUIET)
    with pytest.raises(EdgekitError, match="max_epochs"):
        trainer.fit(UserModule(), DataLoader(list(zip(*make_blurred_lines(), strict=True))))
