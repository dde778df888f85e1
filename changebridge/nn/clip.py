"""CLIP, which embeds captions for text control and scores images against them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from changebridge.utils.cache import load_or_compute_array
from changebridge.utils.devices import normalize_images, stack_to_tensor
from changebridge.utils.executors import create_progress_bar
from changebridge.utils.filesystem import hash_file
from changebridge.utils.serialization import translate_download_errors

BATCH_SIZE = 64
DOWNLOAD_HINT = "connect to the network once, or pass --set bridge.text_encoder=DIRECTORY"


class ClipEncoder:
    """An open_clip model that is loaded on first use.

    Attributes:
        name: "<architecture>/<weights>" in open_clip's names, or a directory in open_clip's format.
        is_local: Whether `name` is a directory.
        cache_key: What identifies the weights: the name, or the checksums of the directory's files.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.is_local = Path(name).is_dir()
        self.cache_key: str | list[str] = name
        if self.is_local:
            self.cache_key = [hash_file(path) for path in sorted(Path(name).iterdir()) if path.is_file()]

    @cached_property
    def _model_and_tokenizer(self) -> tuple[Any, Any]:
        import open_clip

        if self.is_local:
            architecture, weights = f"local-dir:{self.name}", ""
        else:
            architecture, _, weights = self.name.partition("/")
        with translate_download_errors(self.name, DOWNLOAD_HINT):
            model = open_clip.create_model(architecture, weights or None, require_pretrained=True, device=self.device)
            return model.eval(), open_clip.get_tokenizer(architecture)

    def _encode_tokens(self, tokens: Tensor, token_count: int) -> Tensor:
        model, _ = self._model_and_tokenizer
        if not token_count:
            return model.encode_text(tokens, normalize=True)
        outputs = model.forward_intermediates(text=tokens, text_indices=1, normalize_intermediates=True)
        token_embeddings = outputs["text_intermediates"][-1][:, :token_count] @ model.text_projection
        embeddings = torch.cat([outputs["text_features"][:, None], token_embeddings], dim=1)
        return F.normalize(embeddings, dim=-1).half()

    @torch.inference_mode()
    def encode_text(self, captions: Sequence[str], token_count: int = 0) -> np.ndarray:
        """Embed N `captions` as unit vectors.

        Args:
            captions: The texts.
            token_count: The number of leading token positions to embed too, padding included. At most the model's
                context length.

        Returns:
            If `token_count` is 0, the pooled embeddings: (N, D) float32. Otherwise each pooled embedding followed by
            those of its tokens: (N, 1 + token_count, D) float16.
        """
        _, tokenizer = self._model_and_tokenizer
        embeddings = []
        with create_progress_bar("embedding captions", len(captions)) as progress:
            for batch in batched(captions, BATCH_SIZE, strict=False):
                tokens = tokenizer(list(batch)).to(self.device)
                embeddings.append(self._encode_tokens(tokens, token_count).cpu().numpy())
                progress.update(len(batch))
        return np.concatenate(embeddings)

    def encode_text_cached(self, captions: Sequence[str], token_count: int = 0) -> dict[str, np.ndarray]:
        """Map each distinct caption to its row of `encode_text`, as a read-only view of the disk cache."""
        distinct_captions = sorted(set(captions))

        def write_embeddings(path: Path) -> None:
            with path.open("wb") as file:
                np.save(file, self.encode_text(distinct_captions, token_count))

        cache_key = [self.cache_key, distinct_captions, token_count]
        embeddings = load_or_compute_array("captions", cache_key, write_embeddings)
        return dict(zip(distinct_captions, np.asarray(embeddings), strict=True))

    @torch.inference_mode()
    def encode_images(self, images: list[np.ndarray]) -> np.ndarray:
        """Embed N RGB `images`, each (H, W, 3) uint8, as unit vectors: shape (N, D), float32."""
        model, _ = self._model_and_tokenizer
        config = model.visual.preprocess_cfg
        batch = (normalize_images(stack_to_tensor(images, self.device)) + 1) / 2
        batch = F.interpolate(batch, config["size"], mode="bicubic", antialias=True)
        mean = batch.new_tensor(config["mean"]).view(3, 1, 1)
        std = batch.new_tensor(config["std"]).view(3, 1, 1)
        return model.encode_image((batch - mean) / std, normalize=True).cpu().numpy()
