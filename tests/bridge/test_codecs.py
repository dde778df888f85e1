import pytest
import torch

from changebridge.bridge.codecs import load_codec
from changebridge.errors import InputError
from changebridge.utils.devices import resolve_device
from tests.bridge.builders import save_autoencoder


@pytest.mark.parametrize(("patch_size", "expected_shape"), [(1, (3, 8, 8)), (2, (12, 4, 4)), (4, (48, 2, 2))])
def test_pixel_codec_is_lossless(patch_size, expected_shape):
    codec, images = load_codec("pixels", patch_size), torch.randn(2, 3, 8, 8)
    latents = codec.encode(images)
    assert latents.shape[1:] == expected_shape
    assert codec.channels == expected_shape[0]
    assert torch.equal(codec.decode(latents), images)


def test_vq_codec_quantizes_when_decoding_only(tmp_path):
    codec = load_codec(save_autoencoder("VQModel", tmp_path), device=resolve_device())
    latents = codec.encode(torch.randn(1, 3, 32, 32, device=resolve_device()))
    quantized = codec.model.quantize(latents)[0]
    assert not torch.allclose(latents, quantized)
    torch.testing.assert_close(codec.decode(latents), codec.decode(quantized))


@pytest.mark.parametrize("name", ["missing", "./missing", "/missing/codec"])
def test_missing_codec_directory_is_named(name):
    with pytest.raises(InputError, match=f"{name}: no such directory"):
        load_codec(name)
