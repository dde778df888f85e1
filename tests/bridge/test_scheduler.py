"""The scheduler against closed forms."""

import math

import pytest
import torch

from changebridge.bridge.scheduler import BrownianBridgeScheduler

SAMPLE_COUNT = 200_000
TARGET = torch.full((SAMPLE_COUNT,), 2.0, dtype=torch.float64)
PRIOR = torch.full((SAMPLE_COUNT,), -1.0, dtype=torch.float64)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def sample_noise():
    return torch.randn(SAMPLE_COUNT, dtype=torch.float64)


def test_add_noise_is_exact_at_both_ends():
    scheduler = BrownianBridgeScheduler(1000, 1)
    assert torch.equal(scheduler.add_noise(TARGET, PRIOR, 0.0, sample_noise()), TARGET)
    assert torch.equal(scheduler.add_noise(TARGET, PRIOR, 1.0, sample_noise()), PRIOR)


@pytest.mark.parametrize("eta", [0, 0.5, 1])
@pytest.mark.parametrize(("t", "s", "v"), [(1.0, 0.6, 1), (0.9, 0.5, 1), (0.5, 0.499, 0.3), (0.3, 0.01, 2)])
def test_step_preserves_marginal(t, s, v, eta):
    scheduler = BrownianBridgeScheduler(1000, v)
    sample = scheduler.add_noise(TARGET, PRIOR, t, sample_noise())
    actual = scheduler.step(sample, TARGET, PRIOR, t, s, eta, sample_noise)
    assert actual.mean().item() == pytest.approx((1 - s) * 2 - s, abs=0.01)
    assert actual.var().item() == pytest.approx(2 * v * s * (1 - s), rel=0.02)


@pytest.mark.parametrize(("t", "s"), [(1.0, 0.995), (0.7, 0.2), (0.001, 0.0)])
def test_step_at_eta_1_is_posterior(t, s):
    scheduler, noise = BrownianBridgeScheduler(1000, 0.7), sample_noise()
    sample = scheduler.add_noise(TARGET, PRIOR, t, sample_noise())
    expected = s / t * sample + (1 - s / t) * TARGET + math.sqrt(2 * 0.7 * s * (t - s) / t) * noise
    torch.testing.assert_close(scheduler.step(sample, TARGET, PRIOR, t, s, 1, lambda: noise), expected)


@pytest.mark.parametrize("step_count", [1, 2, 7, 200, 5000])
@pytest.mark.parametrize(("eta", "prior_variance"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_sample_recovers_target_from_oracle(step_count, eta, prior_variance):
    target, times = torch.randn(50), []

    def predict_target(sample, m):
        times.append(m)
        return target

    scheduler = BrownianBridgeScheduler(1000, 1, prior_variance)
    actual = scheduler.sample(predict_target, torch.randn(50), step_count, eta, lambda: torch.randn(50))
    torch.testing.assert_close(actual, target)
    assert len(set(times)) == len(times) == min(step_count, 1000)


@pytest.mark.parametrize(
    ("step_count", "eta", "prior_variance", "expected_count"),
    [(1, 1, 0, 0), (50, 0, 0, 2), (50, 0, 1, 1), (50, 1, 0, 50)],
)
def test_sample_skips_noise_in_deterministic_steps(step_count, eta, prior_variance, expected_count):
    draws = []

    def record_noise():
        draws.append(torch.randn(3))
        return draws[-1]

    scheduler = BrownianBridgeScheduler(1000, 1, prior_variance)
    scheduler.sample(lambda sample, _: sample, torch.zeros(3), step_count, eta, record_noise)
    assert len(draws) == expected_count


@pytest.mark.parametrize(("eta", "prior_variance"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_optimal_denoiser_of_gaussian_samples_that_gaussian(eta, prior_variance):
    scheduler = BrownianBridgeScheduler(1000, 1, prior_variance)

    def predict_target(sample, m):
        c_skip, _ = scheduler.compute_preconditioning(torch.tensor(m), 0.8)
        return c_skip * sample

    samples = scheduler.sample(predict_target, torch.zeros(20_000), 500, eta, lambda: torch.randn(20_000))
    assert samples.std().item() == pytest.approx(0.8, rel=0.03)


@pytest.mark.parametrize("m", [0.1, 0.6, 1.0])
def test_c_out_is_standard_deviation_of_linear_estimate_error(m):
    scheduler, target = BrownianBridgeScheduler(1000, 0.1), 0.3 * sample_noise()
    c_skip, c_out = scheduler.compute_preconditioning(torch.tensor(m), 0.3)
    sample = scheduler.add_noise(target, torch.zeros_like(target), m, sample_noise())
    assert (target - c_skip * sample).std().item() == pytest.approx(c_out.item(), rel=0.01)


@pytest.mark.parametrize("m", [0.2, 1.0])
def test_unit_prior_variance_gives_variance_preserving_diffusion(m):
    scheduler = BrownianBridgeScheduler(1000, 1, prior_variance=1)
    sample = scheduler.add_noise(sample_noise(), torch.zeros_like(PRIOR), m, sample_noise())
    assert sample.var().item() == pytest.approx(1, rel=0.02)
