"""Schedules of the learning rate and of the EMA decay. Each is a pure function of the step."""

import math

from changebridge.settings.base import Schedule


def compute_learning_rate_factor(schedule: Schedule, step: int, step_count: int, warmup_fraction: float) -> float:
    """Compute the factor in [0, 1] that multiplies the base learning rate.

    Args:
        schedule: `cosine` and `linear` warm up linearly and decay to 0. `constant` does neither.
        step: Zero-based index of the step.
        step_count: Total number of steps.
        warmup_fraction: Fraction of `step_count` that the warmup takes, in [0, 1).
    """
    if schedule == "constant":
        return 1.0
    warmup_factor = (step + 1) / max(warmup_fraction * step_count, step + 1)
    progress = step / step_count
    if schedule == "linear":
        return min(warmup_factor, (1 - progress) / (1 - warmup_fraction))
    return warmup_factor * (1 + math.cos(math.pi * progress)) / 2


def compute_ema_decay(max_decay: float, completed_steps: int) -> float:
    """Ramp the decay up to `max_decay`, so that the random initialization does not dominate a short run's average."""
    return min(max_decay, completed_steps / (completed_steps + 9))
