import pytest
import torch
from torch import nn

from changebridge.nn.winograd import WinogradMode


def compute_gradients(convolution, images):
    """Return the output after an in-place activation, and the gradients of its input and trainable parameters."""
    images = images.clone().requires_grad_()
    output = convolution(images).tanh_()
    inputs = [images, *(parameter for parameter in convolution.parameters() if parameter.requires_grad)]
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]


def uses_winograd(convolution, images):
    """The direct kernels are deterministic, so any difference in rounding shows another algorithm."""
    with WinogradMode():
        output = convolution(images)
    return not torch.equal(output, convolution(images))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    ("shape", "dilation"),
    [((16, 6, 6), 1), ((7, 24, 24), 1), ((3, 13, 30), 1), ((60, 1, 2), 1), ((3, 14, 24), 2)],
    ids=str,
)
def test_outputs_and_gradients_match_float64_direct_convolution(shape, dilation, is_frozen):
    torch.manual_seed(0)
    convolution, images = (
        nn.Conv2d(96, 104, 3, padding=dilation, dilation=dilation),
        torch.randn(shape[0], 96, *shape[1:]),
    )
    convolution.requires_grad_(not is_frozen)
    with WinogradMode():
        actual = compute_gradients(convolution, images)
    assert uses_winograd(convolution, images)
    expected = compute_gradients(convolution.double(), images.double())
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert (actual_values - expected_values).norm() < 1e-5 * expected_values.norm()


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 5}, {"out_channels": 8}],
    ids=str,
)
def test_other_convolutions_are_direct(options):
    arguments = {"in_channels": 192, "out_channels": 192, "kernel_size": 3, "padding": 1} | options
    assert not uses_winograd(nn.Conv2d(**arguments), torch.randn(1, 192, 32, 32))


def test_bfloat16_convolution_is_direct():
    with torch.autocast("cpu", torch.bfloat16):
        assert not uses_winograd(nn.Conv2d(96, 96, 3, padding=1), torch.randn(1, 96, 32, 32))
