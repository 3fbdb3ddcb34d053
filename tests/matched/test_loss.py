import pytest
import torch
from torch.nn import functional as F

from edgekit.matched import MatchEDHead, matching_loss, matching_target, weigh_feedback


def make_inputs():
    torch.manual_seed(0)
    return torch.randn(2, 1, 20, 20), torch.rand(2, 3, 20, 20) > 0.95


def test_head_has_published_parameter_count():
    for head in (MatchEDHead(), MatchEDHead(dilations=(1, 2, 4, 2, 1))):
        assert sum(parameter.numel() for parameter in head.parameters()) == 21_361
        assert head(torch.rand(2, 1, 9, 14)).shape == (2, 1, 9, 14)


@pytest.mark.parametrize("separable", [False, True])
def test_head_preserves_size_and_receptive_field_equals_context(separable):
    head = MatchEDHead((4, 4, 4), (2, 1, 3), separable=separable).eval()
    for parameter in head.parameters():  # Positive weights keep every ReLU active.
        parameter.data.abs_().add_(1e-3)
    for size in (1, 1), (6, 9), (7, 2):
        assert head.predict(torch.rand(2, 1, *size)).shape == (2, 1, *size)
    maps, centers = torch.ones(2, 1, 4, 80, requires_grad=True), torch.tensor([40, 41])
    head(maps)[torch.arange(2), 0, 2, centers].sum().backward()
    row, column = maps.grad.sum((1, 2)).nonzero().T
    assert (column - centers[row]).abs().max() == head.context


def test_loss_is_mean_over_separately_matched_annotators():
    logits, labels = make_inputs()
    losses = [
        F.binary_cross_entropy_with_logits(
            logits, matching_target(logits.sigmoid(), annotator_labels)
        )
        for annotator_labels in labels.split(1, dim=1)
    ]
    assert matching_loss(logits, labels) == pytest.approx(sum(losses) / 3)


def test_ignored_pixels_get_no_gradient():
    logits, labels = make_inputs()
    valid = torch.rand(logits.shape) > 0.5
    matching_loss(logits.requires_grad_(), labels, valid=valid).backward()
    assert torch.equal(logits.grad != 0, valid)


def test_feedback_weight_is_independent_of_detector_loss_scale():
    def compute_gradients(scale):
        logits, labels = make_inputs()
        head = MatchEDHead()
        detector_loss = scale * F.softplus(logits.requires_grad_()).mean()
        raw = logits.sigmoid()
        head_loss = matching_loss(head(raw), labels)
        weigh_feedback(raw, 2.0, detector_loss.item(), head_loss.item())
        (detector_loss + head_loss).backward()
        return logits.grad / scale, head.layers[0].weight.grad

    torch.testing.assert_close(compute_gradients(1), compute_gradients(50_000))


def test_summed_loss_equals_published_per_annotator_loss():
    torch.manual_seed(0)
    logits, labels, counts = torch.randn(2, 1, 9, 9), torch.rand(2, 3, 9, 9) < 0.1, [3, 1]
    total = sum(
        torch.nn.functional.binary_cross_entropy(
            image_logits.sigmoid(),
            matching_target(image_logits.sigmoid(), label[None, None]),
            reduction="sum",
        )
        for image_logits, image_labels, count in zip(logits[:, None], labels, counts, strict=True)
        for label in image_labels[:count]
    )
    actual = matching_loss(logits, labels, annotators=torch.tensor(counts), summed=True)
    torch.testing.assert_close(actual, total / 2)
