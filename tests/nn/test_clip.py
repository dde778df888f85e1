import numpy as np

from changebridge.nn.clip import ClipEncoder
from changebridge.utils.devices import resolve_device

CAPTIONS = ["a house appears", "a road appears"]


def test_token_embeddings_follow_the_pooled_embedding(tiny_clip):
    clip = ClipEncoder(tiny_clip, resolve_device())
    pooled, actual = clip.encode_text(CAPTIONS), clip.encode_text(CAPTIONS, token_count=6)
    assert (actual.shape, actual.dtype) == ((2, 7, 16), np.float16)
    np.testing.assert_allclose(np.linalg.norm(actual, axis=2), 1, atol=2e-3)
    # CLIP pools at the end-of-text token, which follows the start token and three words.
    for row_index in (0, 5):
        np.testing.assert_allclose(actual[:, row_index], pooled, atol=1e-3)


def test_cache_separates_token_counts(tiny_clip):
    clip = ClipEncoder(tiny_clip, resolve_device())
    for token_count in (0, 4):
        actual = clip.encode_text_cached(CAPTIONS * 2, token_count)
        np.testing.assert_array_equal(
            [actual[caption] for caption in CAPTIONS], clip.encode_text(CAPTIONS, token_count)
        )
