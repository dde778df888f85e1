"""The Brownian bridge from a prior, at normalized time m = t / T = 1, to the target, at m = 0.

Equation numbers refer to the ChangeBridge paper.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class BrownianBridgeScheduler:
    """The forward process and its sampler. `sample`, `target`, `prior` and `noise` share one shape.

    Attributes:
        timestep_count: T, the number of timesteps in training.
        variance: v in Eq. 3. Training passes a scalar tensor, to avoid a host synchronization.
        prior_variance: The variance at m = 1. With 1 and a prior of zeros, this is noise-to-image diffusion.
    """

    timestep_count: int
    variance: float | Tensor
    prior_variance: float = 0.0

    def compute_variance(self, m: float | Tensor) -> Any:
        """Compute the variance of the sample at time `m` (Eq. 3): a tensor if `m` or `variance` is one, or a float."""
        return 2 * self.variance * m * (1 - m) + self.prior_variance * m * m

    def add_noise(self, target: Tensor, prior: Tensor, m: float | Tensor, noise: Tensor) -> Tensor:
        """Compute the sample at time `m` from standard normal `noise` (Eq. 4)."""
        return (1 - m) * target + m * prior + self.compute_variance(m) ** 0.5 * noise

    def step(
        self,
        sample: Tensor,
        target: Tensor,
        prior: Tensor,
        t: float,
        s: float,
        eta: float,
        sample_noise: Callable[[], Tensor],
    ) -> Tensor:
        """Move `sample` from time `t` to an earlier time `s`, given an estimate of `target`.

        This is the step of DBIM, which preserves the marginals for any `eta`. The paper's Eq. 11 is 0/0 at t = 1.

        Args:
            eta: From 0 for a deterministic step to 1 for the posterior of the bridge.
            sample_noise: Returns standard normal noise. It is called only if the step is stochastic.
        """
        if s == 0:
            return target
        variance_t, variance_s = self.compute_variance(t), self.compute_variance(s)
        if variance_t == 0:
            return self.add_noise(target, prior, s, sample_noise())
        posterior_variance = variance_s * (1 - ((1 - t) / (1 - s)) ** 2 * variance_s / variance_t)
        rho = eta * math.sqrt(max(posterior_variance, 0))
        residual_scale = math.sqrt(max(variance_s - rho**2, 0) / variance_t)
        residual = sample - (1 - t) * target - t * prior
        mean = (1 - s) * target + s * prior + residual_scale * residual
        return mean + rho * sample_noise() if eta else mean

    def get_timesteps(self, step_count: int) -> list[float]:
        """Return `min(step_count, T) + 1` normalized times from 1 to 0, on the grid that training uses."""
        timesteps = np.linspace(self.timestep_count, 0, min(step_count, self.timestep_count) + 1).round()
        return (timesteps / self.timestep_count).tolist()

    def sample(
        self,
        predict_target: Callable[[Tensor, float], Tensor],
        prior: Tensor,
        step_count: int,
        eta: float,
        sample_noise: Callable[[], Tensor],
    ) -> Tensor:
        """Sample a target, calling `predict_target(sample, m)` once in each step."""
        sample = prior
        # With several steps the first draw is made even at zero variance: the images of a given seed depend on it.
        if self.prior_variance or step_count > 1:
            sample = self.add_noise(prior, prior, 1.0, sample_noise())
        for t, s in pairwise(self.get_timesteps(step_count)):
            sample = self.step(sample, predict_target(sample, t), prior, t, s, eta, sample_noise)
        return sample

    def compute_preconditioning(self, m: Tensor, sigma_data: float | Tensor) -> tuple[Tensor, Tensor]:
        """Compute the coefficients of `target = prior + c_skip * (sample - prior) + c_out * model_output`.

        Args:
            m: Normalized time in [0, 1], shape (B, 1, 1, 1), float32.
            sigma_data: Standard deviation of `target - prior`.

        Returns:
            The least-squares coefficient `c_skip`, and `c_out`, the standard deviation of the remaining error.
            Both have the shape and dtype of `m`.
        """
        m = m.clamp(max=1 - 1e-6)  # At m = 1 the quotients below are 0/0.
        noise_variance = self.compute_variance(m)
        total_variance = (1 - m) ** 2 * sigma_data**2 + noise_variance
        c_skip = (1 - m) * sigma_data**2 / total_variance
        c_out = sigma_data * (noise_variance / total_variance).sqrt()
        return c_skip, c_out
