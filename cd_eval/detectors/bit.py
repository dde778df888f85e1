"""BIT (Chen, Qi and Shi, 2021): a transformer encodes a few tokens per date, and decodes them back to pixels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cd_eval.detectors.base import Detector
from cd_eval.detectors.layers import compute_absolute_difference
from changebridge.nn.backbones import RESNET, Backbone
from changebridge.nn.layers import build_segmentation_head, resize_like
from changebridge.nn.losses import Labels, compute_bce_loss
from changebridge.nn.winograd import WinogradMode

EMBEDDING_DIM = 32
HIDDEN_DIM = 64
HEAD_COUNT = 8
TOKENS_PER_DATE = 4
DECODER_DEPTH = 8


class TokenAttention(nn.Module):
    """Multi-head attention from many queries to a few tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(EMBEDDING_DIM, HIDDEN_DIM, bias=False) for _ in range(3))
        self.out = nn.Linear(HIDDEN_DIM, EMBEDDING_DIM)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Attend from `queries`, (B, N, C), to `tokens`, (B, T, C), and return (B, N, C)."""
        # The query and output projections are folded into the tokens, so the N queries are never split into heads.
        key = self.key(tokens).unflatten(2, (HEAD_COUNT, -1))
        value = self.value(tokens).unflatten(2, (HEAD_COUNT, -1))
        query_weight = self.query.weight.unflatten(0, (HEAD_COUNT, -1))
        out_weight = self.out.weight.unflatten(1, (HEAD_COUNT, -1))
        folded_key = torch.einsum("bthd,hdc->bthc", key, query_weight) * EMBEDDING_DIM**-0.5
        folded_value = torch.einsum("bthd,chd->bthc", value, out_weight)
        scores = (folded_key.flatten(1, 2) @ queries.mT).unflatten(1, (-1, HEAD_COUNT))
        attention = scores.softmax(dim=1).flatten(1, 2)
        return torch.baddbmm(self.out.bias, attention.mT, folded_value.flatten(1, 2))


class _TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(EMBEDDING_DIM)
        self.attend = TokenAttention()
        self.mlp = nn.Sequential(
            nn.LayerNorm(EMBEDDING_DIM),
            nn.Linear(EMBEDDING_DIM, HIDDEN_DIM),
            nn.GELU(),
            nn.Linear(HIDDEN_DIM, EMBEDDING_DIM),
        )

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        queries = queries + self.attend(self.norm(queries), self.norm(tokens))
        return queries + self.mlp(queries)


class BIT(Detector):
    """The bitemporal image transformer, on three stages of ResNet-18."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.encoder = Backbone(RESNET, pretrained, (3,), output_stride=8)
        self.reduce = nn.Conv2d(self.encoder.feature_channels[0], EMBEDDING_DIM, 3, padding=1)
        self.tokenize = nn.Linear(EMBEDDING_DIM, TOKENS_PER_DATE, bias=False)
        self.position_embedding = nn.Parameter(torch.randn(2 * TOKENS_PER_DATE, EMBEDDING_DIM))
        self.relate = _TransformerLayer()
        self.refine = nn.ModuleList(_TransformerLayer() for _ in range(DECODER_DEPTH))
        self.classify = build_segmentation_head(EMBEDDING_DIM)

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        [features] = self.encoder(torch.cat([pre, post]))
        features = self.reduce(F.interpolate(features, scale_factor=2, mode="bilinear"))
        pixels = features.flatten(2).mT
        tokens = self.tokenize(pixels).mT.softmax(dim=2) @ pixels
        tokens = torch.cat(tokens.chunk(2), dim=1) + self.position_embedding
        tokens = torch.cat(self.relate(tokens, tokens).chunk(2, dim=1))
        for layer in self.refine:
            pixels = layer(pixels, tokens)
        difference = compute_absolute_difference(pixels).mT.unflatten(2, features.shape[2:])
        # The head and the upsampling are both linear, so they commute; this order classifies 1/16 of the pixels.
        return resize_like(self.classify(difference).float(), pre)[:, 0]

    def compute_loss(self, pre: Tensor, post: Tensor, labels: Labels) -> Tensor:
        with WinogradMode():
            return compute_bce_loss(self(pre, post), labels)
