import math

import pytest
import torch
from edgekit_diffusion import process
from edgekit_diffusion.codecs import UnshuffleCodec
from edgekit_diffusion.layers import FourierFilter
from edgekit_diffusion.losses import build_target_map, compute_pixel_loss, to_logits
from torch.testing import assert_close

from edgekit import Batch


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_perfect_denoiser_inverts_forward_process(steps):
    clean = torch.randn(1, 4, 100, 100)
    times = []

    def predict_exact_components(noisy, time):
        noise = (noisy - (1 - time) * clean) / time.sqrt()
        assert noise.std() == pytest.approx(1, abs=0.02)
        assert abs((noise * clean).mean()) < 0.02
        times.append(time.item())
        return process.Estimate(-clean, noise, clean)

    assert_close(
        process.sample_latent(predict_exact_components, lambda: torch.randn_like(clean), steps),
        clean,
    )
    assert times == pytest.approx([1 - step / steps for step in range(steps)])


def test_estimates_are_exact_at_times_zero_and_one():
    clean, noise, drift, raw_noise = torch.randn(4, 2, 3, 8, 8)
    start, end = torch.full((2, 1, 1, 1), 1e-8), torch.ones(2, 1, 1, 1)
    start_estimate = process.compute_estimate(
        process.add_noise(clean, noise, start), start, drift, raw_noise
    )
    assert_close(start_estimate.drift, -clean, atol=1e-3, rtol=0)
    end_estimate = process.compute_estimate(
        process.add_noise(clean, noise, end), end, drift, raw_noise
    )
    assert_close(end_estimate.noise, noise)
    assert_close(end_estimate.clean, -drift / math.sqrt(2))


def test_latent_loss_matches_worked_example():
    zero = torch.zeros(1, 1, 1, 1)
    estimate = process.Estimate(drift=zero + 2, noise=zero - 1, clean=zero + 4)
    expected = 1.25 / 0.5 * 3 + math.sqrt(1.75 / 0.7501) * 1 + 0.75**2 * 4
    assert process.compute_latent_loss(estimate, zero, zero, zero + 0.25).item() == pytest.approx(
        expected
    )


def test_pixel_loss_excludes_low_agreement_and_ignored_pixels():
    labels = torch.zeros(1, 4, 1, 5, dtype=torch.bool)
    labels[0, :2, 0, 0] = labels[0, 0, 0, 1] = True
    valid = torch.tensor([True, True, True, True, False]).view(1, 1, 1, 5)
    batch = Batch(torch.zeros(1, 3, 1, 5), labels, torch.tensor([4]), valid)
    assert build_target_map(batch).flatten().tolist() == [1, 0.25, 0, 0, 0]
    logits = torch.tensor([0.0, 9, 0, 0, 9]).view(1, 1, 1, 5)
    expected = (2 / 3 + 2 * 1.1 / 3) * math.log(2) / 5
    assert compute_pixel_loss(logits, batch).item() == pytest.approx(expected)


def test_out_of_range_pixels_have_gradient():
    decoded = torch.tensor([-3, 0, 0.3, 1, 3], requires_grad=True)
    logits = to_logits(decoded)
    logits.sum().backward()
    assert torch.sigmoid(logits[2]).item() == pytest.approx(0.3)
    assert ((decoded.grad > 4) & (decoded.grad < 22)).all()


def test_unshuffle_codec_is_lossless():
    edges, codec = torch.rand(2, 1, 8, 12), UnshuffleCodec(4)
    assert codec.encode(edges).shape == (2, codec.channels, 2, 3)
    assert_close(codec.decode(codec.encode(edges)), edges)


@pytest.mark.parametrize("size", [16, 32, 48])
def test_low_pass_filter_is_preserved_at_any_size(size):
    layer = FourierFilter(8, size=16)
    layer.prepare = torch.nn.Identity()
    layer.gains.data.zero_()[0, :, torch.fft.fftfreq(16).abs() < 0.25] = 1
    rows = torch.arange(size).view(1, 1, -1, 1).expand(1, 8, size, size)
    low_frequency, high_frequency = (
        torch.cos(2 * math.pi * rows / 16),
        torch.cos(2 * math.pi * rows * 7 / 16),
    )
    assert_close(
        layer(low_frequency + high_frequency), 2 * low_frequency + high_frequency, atol=1e-4, rtol=0
    )
