import cv2
import numpy as np
import pytest

from changebridge.data.leakage.signatures import SignatureIndex, compute_signature
from tests.builders import REAL_DATA_DIRECTORY, needs_real_data


def create_texture(seed, height=256, width=256):
    """Return (H, W, 3) uint8 noise that is spatially correlated, as imagery is."""
    noise = np.random.default_rng(seed).normal(size=(height, width, 3))
    return (128 + 120 * cv2.GaussianBlur(noise, (0, 0), 1)).clip(0, 255).astype(np.uint8)


def compress_jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)


def compute_signatures(*images):
    return [compute_signature(image, np.ones(image.shape[:2], bool)) for image in images]


def is_match(query, reference):
    return bool(SignatureIndex([compute_signatures(reference)]).find_matches(compute_signatures(query)))


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_index_matches_shifted_crop_in_every_orientation(is_flipped, quarter_turns):
    mosaic = create_texture(0, 300, 400)
    crop = np.rot90(mosaic[21:277, 103:359], quarter_turns)
    index = SignatureIndex(
        [compute_signatures(create_texture(1)), compute_signatures(create_texture(2), mosaic[:256, :256])]
    )
    assert index.find_matches(compute_signatures(crop[::-1] if is_flipped else crop)) == {1: (0, 1)}


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: compress_jpeg(image, 75),
        lambda image: image.astype(np.uint16) * 13 + 7500,
        lambda image: (image / 3000).astype(np.float32),
        lambda image: (255 * (image / 255) ** 0.7).astype(np.uint8),
        lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None],
    ],
    ids=["jpeg", "uint16", "float32", "gamma", "gray"],
)
def test_index_matches_converted_copy_but_not_other_image(convert):
    assert is_match(convert(create_texture(0)), create_texture(0))
    assert not is_match(convert(create_texture(1)), create_texture(0))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("overlap", "expected"), [(20, True), (0, False)])
def test_index_matches_narrow_overlap_but_not_adjacent_tile(seed, overlap, expected):
    mosaics = [create_texture((seed, date), 256, 512 - overlap) for date in range(2)]
    index = SignatureIndex([compute_signatures(*(mosaic[:, :256] for mosaic in mosaics))])
    assert bool(index.find_matches(compute_signatures(*(mosaic[:, -256:] for mosaic in mosaics)))) == expected


def test_index_matches_exact_copy_without_texture():
    ramp = np.broadcast_to(np.arange(32, dtype=np.uint8)[:, None, None], (32, 32, 3))
    assert is_match(ramp, ramp)
    assert not is_match(ramp, ramp[::-1])


def test_index_ignores_constant_images():
    image = np.full((64, 64, 3), 90, np.uint8)
    assert not is_match(image, image)


@pytest.mark.parametrize("block_size", [4, 8])
def test_index_ignores_unrelated_upsampled_images(block_size):
    values = np.random.default_rng(0).integers(40, 120, (60, 64 // block_size, 64 // block_size, 3), np.uint8)
    tiles = [compute_signatures(image, image + 5) for image in values.repeat(block_size, 1).repeat(block_size, 2)]
    index = SignatureIndex(tiles)
    assert [list(index.find_matches(tile)) for tile in tiles] == [[tile_index] for tile_index in range(60)]


def test_index_ignores_shared_watermark():
    first, second = create_texture(0), create_texture(1)
    first[230:250, 150:250] = second[230:250, 150:250] = create_texture(2, 20, 100)
    assert not is_match(first, second)


def test_compute_signature_ignores_invalid_pixels():
    valid = np.broadcast_to(np.arange(256) < 100, (256, 256))
    image = create_texture(0).astype(np.float32)
    expected = compute_signature(image, valid)
    image[~valid] = np.nan
    np.testing.assert_array_equal(compute_signature(image, valid).keypoints, expected.keypoints)
    assert sorted(expected.outline.tolist()) == [[0, 0], [0, 255], [99, 0], [99, 255]]


@needs_real_data
def test_index_matches_only_the_original_of_real_jpeg_copies():
    paths = sorted((REAL_DATA_DIRECTORY / "EGY-BCD/val/B").iterdir())[:40]
    images = [cv2.imread(str(path)) for path in paths]
    index = SignatureIndex([compute_signatures(image) for image in images])
    actual = [list(index.find_matches(compute_signatures(compress_jpeg(image[3:, ::-1], 85)))) for image in images]
    assert actual == [[image_index] for image_index in range(len(images))]
