import numpy as np
import pytest
import torch

from changebridge.errors import InputError
from changebridge.utils.devices import (
    DEVICE_VARIABLE,
    PRECISION_VARIABLE,
    autocast,
    denormalize_images,
    normalize_images,
    resolve_device,
)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("name", "expected"), [("", "cuda:0"), ("auto", "cuda:0"), ("cuda", "cuda:0"), ("cuda:1", "cuda:1"), ("cpu", "cpu")]
)
def test_default_device_follows_variable_and_has_index(monkeypatch, two_gpus, name, expected):
    monkeypatch.setenv(DEVICE_VARIABLE, name)
    assert str(resolve_device()) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda:2", "finds 2 CUDA devices"),
        ("mps", "no Apple GPU"),
        ("gpu", "expected auto"),
        ("cuda:-1", "expected auto"),
    ],
)
def test_unusable_device_raises_input_error(monkeypatch, two_gpus, name, message):
    monkeypatch.setenv(DEVICE_VARIABLE, name)
    with pytest.raises(InputError, match=message):
        resolve_device()


@pytest.mark.parametrize(
    ("name", "has_bfloat16", "expected"),
    [
        ("auto", True, torch.bfloat16),
        ("auto", False, torch.float32),
        ("float32", True, torch.float32),
        ("bfloat16", False, torch.bfloat16),
    ],
)
def test_autocast_follows_precision(monkeypatch, name, has_bfloat16, expected):
    monkeypatch.setenv(PRECISION_VARIABLE, name)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    with autocast(torch.device("cpu")):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == expected


def test_unknown_precision_raises_input_error(monkeypatch):
    monkeypatch.setenv(PRECISION_VARIABLE, "fp16")
    with pytest.raises(InputError, match="precision is 'fp16', expected auto, float32 or bfloat16"):
        autocast(torch.device("cpu"))


def test_normalization_round_trips_every_pixel_value():
    expected = np.arange(768).astype(np.uint8).reshape(1, 16, 16, 3)
    normalized = normalize_images(torch.from_numpy(expected))
    assert (normalized.min(), normalized.max()) == (-1, 1)
    np.testing.assert_array_equal(denormalize_images(normalized), expected)
