"""Trains wide 3 x 3 convolutions on a CPU with Winograd's algorithm (Lavin and Gray, 2016).

F(4 x 4, 3 x 3) needs a quarter of the multiplications of PyTorch's direct kernels. In float32, its outputs and
gradients differ from theirs by a few parts in a million. Its transforms are bound by memory, so it pays only in
networks with many wide layers: the default detector and the compact bridge gain nothing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# With fewer channels or tiles, the transforms cost more than they save.
MIN_CHANNEL_COUNT = 96
MIN_TILE_COUNT = 48
TILE_SIZES = (4, 3)
CONV2D_ARGUMENT_COUNT = 7
# The tiles that are transformed at once, so that they stay in the CPU's cache.
CHUNK_TILE_COUNT = 192
# These points, and infinity, give a low rounding error.
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)


class Transforms(NamedTuple):
    """The Toom-Cook matrices for flattened 2D tiles. With t outputs a side, a tile has P = (t + 2) ** 2 points."""

    input: Tensor  # (P, P)
    weight: Tensor  # (P, 9)
    output: Tensor  # (t * t, P)


@cache
def _build_transforms(tile_size: int) -> Transforms:
    def build_vandermonde(column_count: int) -> np.ndarray:
        finite_rows = np.vander(INTERPOLATION_POINTS[: tile_size + 1], column_count, increasing=True)
        return np.vstack([finite_rows, np.eye(column_count)[-1]])

    matrices = np.linalg.inv(build_vandermonde(tile_size + 2)).T, build_vandermonde(3), build_vandermonde(tile_size).T
    return Transforms(*(torch.from_numpy(np.kron(matrix, matrix)).float() for matrix in matrices))


def _count_tiles(images: Tensor, tile_size: int) -> int:
    return ceil(images.shape[2] / tile_size) * ceil(images.shape[3] / tile_size)


def _select_tile_size(images: Tensor) -> int:
    return min(TILE_SIZES, key=lambda tile_size: _count_tiles(images, tile_size) * (tile_size + 2) ** 2)


def _split_batch(images: Tensor, tile_size: int) -> Sequence[Tensor]:
    return images.split(max(CHUNK_TILE_COUNT // _count_tiles(images, tile_size), 1))


def _create_images(reference: Tensor, channel_count: int) -> Tensor:
    shape = (len(reference), channel_count, *reference.shape[2:])
    return torch.empty(shape, dtype=reference.dtype, memory_format=torch.channels_last)


def _transform_tiles(matrix: Tensor, images: Tensor, tile_size: int, overlap: int) -> Tensor:
    """Apply `matrix` to the T tiles of (B, C, H, W) `images`, each extended by `overlap`. Return (P, T, C)."""
    _, channel_count, height, width = images.shape
    padding = (0, 0, overlap, overlap + -width % tile_size, overlap, overlap + -height % tile_size)
    size = tile_size + 2 * overlap
    pixels = F.pad(images.permute(0, 2, 3, 1), padding) if any(padding) else images.permute(0, 2, 3, 1)
    tiles = pixels.unfold(1, size, tile_size).unfold(2, size, tile_size)
    return (matrix @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(size**2, -1)).view(len(matrix), -1, channel_count)


def _merge_tiles(matrix: Tensor, points: Tensor, images: Tensor, tile_size: int, overlap: int) -> None:
    """Write to (B, C, H, W) `images` the adjoint of `_transform_tiles`, applied to (P, T, C) `points`."""
    batch_size, channel_count, height, width = images.shape
    row_count, column_count, size = ceil(height / tile_size), ceil(width / tile_size), tile_size + 2 * overlap
    tiles = (matrix.T @ points.flatten(1)).view(size, size, batch_size, row_count, column_count, channel_count)
    tiles = tiles.permute(2, 3, 0, 4, 1, 5)
    if overlap:
        # The last rows and columns of a tile are the first of the next one.
        grid = points.new_zeros(batch_size, row_count + 1, tile_size, column_count + 1, tile_size, channel_count)
        for row, strip in enumerate(tiles.split(tile_size, dim=2)):
            for column, part in enumerate(strip.split(tile_size, dim=4)):
                grid[:, row:, : part.shape[2], column:, : part.shape[4]][:, :row_count, :, :column_count] += part
        tiles = grid
    padded_images = tiles.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    images.copy_(padded_images[..., overlap : overlap + height, overlap : overlap + width])


class _WinogradConvolution(torch.autograd.Function):
    """`F.conv2d(images, weight, padding=1)`, in the channels-last layout."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        tile_size = _select_tile_size(images)
        transforms = _build_transforms(tile_size)
        kernels = (transforms.weight @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, *weight.shape[:2])
        output = _create_images(images, len(weight))
        saved_points = []
        for chunk, destination in zip(_split_batch(images, tile_size), _split_batch(output, tile_size), strict=True):
            points = _transform_tiles(transforms.input, chunk, tile_size, overlap=1)
            _merge_tiles(transforms.output.T, points @ kernels.mT, destination, tile_size, overlap=0)
            if context.needs_input_grad[1]:
                saved_points.append(points)
        context.save_for_backward(kernels, *saved_points)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        kernels, *saved_points = context.saved_tensors
        tile_size = _select_tile_size(gradient)
        transforms = _build_transforms(tile_size)
        image_gradient, kernel_gradient = _create_images(gradient, kernels.shape[2]), torch.empty_like(kernels)
        chunks = zip(_split_batch(gradient, tile_size), _split_batch(image_gradient, tile_size), strict=True)
        for index, (chunk, destination) in enumerate(chunks):
            points = _transform_tiles(transforms.output.T, chunk, tile_size, overlap=0)
            _merge_tiles(transforms.input, points @ kernels, destination, tile_size, overlap=1)
            if saved_points:
                kernel_gradient.baddbmm_(points.mT, saved_points[index], beta=min(index, 1))
        if not saved_points:
            return image_gradient, None
        weight_gradient = transforms.weight.T @ kernel_gradient.flatten(1)
        return image_gradient, weight_gradient.view(3, 3, *kernels.shape[1:]).permute(2, 3, 0, 1)


def _convolve(images: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Return `F.conv2d(images, weight, padding=dilation, dilation=dilation)`."""
    if dilation == 1:
        return _WinogradConvolution.apply(images, weight)
    # Pixels interact only if their coordinates are congruent modulo `dilation`, so each residue is a separate image.
    batch_size, _, height, width = images.shape
    grid = images.permute(0, 2, 3, 1).unflatten(2, (-1, dilation)).unflatten(1, (-1, dilation))
    output = _WinogradConvolution.apply(grid.permute(0, 2, 4, 1, 3, 5).flatten(0, 2).permute(0, 3, 1, 2), weight)
    grid = output.unflatten(0, (batch_size, dilation, dilation)).permute(0, 4, 1, 5, 2, 3)
    return grid.reshape(batch_size, height, width, -1).permute(0, 3, 1, 2)


def _is_supported(
    images: Tensor, weight: Tensor, _: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    """Return whether Winograd's algorithm is faster for these arguments, as `nn.Conv2d` passes them to `F.conv2d`."""
    return (
        (stride, groups) == ((1, 1), 1)
        and padding == dilation
        and dilation in ((1, 1), (2, 2))
        and all(size % dilation[0] == 0 for size in images.shape[2:])
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= MIN_CHANNEL_COUNT
        and images.ndim == 4
        and len(images) * _count_tiles(images, max(TILE_SIZES)) >= MIN_TILE_COUNT
        and images.is_cpu
        and images.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


class WinogradMode(TorchFunctionMode):
    """A context in which the supported convolutions of any network use Winograd's algorithm.

    It supports neither activation checkpointing, which recomputes outside the context, nor second derivatives.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is not F.conv2d or len(args) != CONV2D_ARGUMENT_COUNT or not _is_supported(*args):
            return function(*args, **kwargs or {})
        images, weight, bias, _, _, dilation, _ = args
        output = _convolve(images, weight, dilation[0])
        return output if bias is None else output.add_(bias[:, None, None])
