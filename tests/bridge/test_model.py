import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from changebridge.bridge.compact_denoiser import CompactDenoiser
from changebridge.bridge.denoiser import Denoiser
from changebridge.bridge.model import find_bounding_window
from changebridge.errors import InputError
from changebridge.settings import BridgeSettings, load_settings
from changebridge.utils.devices import PRECISION_VARIABLE
from tests.bridge.builders import (
    ADVERSARIAL_SETTINGS,
    TEXT_SETTINGS,
    HalfTileDataset,
    create_bridge,
    randomize_weights,
)


def create_inputs(size, rows, columns):
    rng = np.random.default_rng(0)
    reference_image, composite = rng.integers(64, 192, (2, size, size, 3), dtype=np.uint8)
    inpaint_mask = np.zeros((size, size), bool)
    inpaint_mask[rows, columns] = True
    control = inpaint_mask.astype(np.uint8)
    return {
        "reference_image": reference_image,
        "composite": composite,
        "inpaint_mask": inpaint_mask,
        "control": control,
    }


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_paper_denoiser_has_published_parameter_count():
    settings = load_settings("paper", changes={"bridge.control": "layout"}).bridge
    with torch.device("meta"):
        assert count_parameters(Denoiser(settings, 3, 3, 0)) == pytest.approx(237.1e6, rel=0.01)


def test_compact_denoiser_has_documented_parameter_count():
    settings = BridgeSettings(network="compact", widths=(32, 64, 96, 128), blocks=1)
    with torch.device("meta"):
        assert count_parameters(CompactDenoiser(settings, 12, 33)) == pytest.approx(1.4e6, rel=0.03)


def test_paper_objective_is_squared_displacement_over_t(monkeypatch):
    bridge = create_bridge(objective="paper", variance=1.0, start="pre", repaint="tile")
    monkeypatch.setattr(torch, "randint", lambda *_, **__: torch.full((1, 1, 1, 1), 250))
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    ones = torch.ones(1, 48, 4, 4)
    latents = {"target": ones, "prior": 3 * ones, "reference": ones, "control": ones}
    latents |= {"inpaint_mask": ones[:, :1], "loss_weight": ones[:, :1]}
    # A new network predicts 0. At m = 1/4 the displacement is m (prior - target) + sqrt(2 m (1 - m)) noise.
    assert bridge.compute_loss(latents).item() == pytest.approx((0.5 + 0.375**0.5) ** 2 / 250)


def test_state_dict_key_spread_migrates_to_sigma_data():
    bridge = create_bridge()
    state_dict = bridge.state_dict()
    del state_dict["sigma_data"]
    bridge.load_state_dict(state_dict | {"spread": torch.tensor(0.25)})
    assert bridge.sigma_data.item() == 0.25


def test_text_attention_queries_and_keys_receive_gradients():
    bridge = randomize_weights(create_bridge(**TEXT_SETTINGS))
    dataset = HalfTileDataset(is_text=True)
    bridge.compute_loss(bridge.encode(default_collate([dataset.get_full_tile(0)]))).backward()
    (attention,) = bridge.denoiser.unet.mid_block.attentions
    for projection in (attention.to_q, attention.add_k_proj):
        assert projection.weight.grad.norm() > 1e-3 * attention.add_v_proj.weight.grad.norm()


@pytest.mark.parametrize("step_count", [1, 4])
def test_compact_bridge_gives_one_image_per_seed(step_count):
    bridge = randomize_weights(create_bridge(**ADVERSARIAL_SETTINGS))
    inputs = create_inputs(32, slice(5, 20), slice(9, 30))
    first, second, repeated = bridge.sample_images([inputs] * 3, [0, 1, 0], step_count, eta=0)
    mask = inputs["inpaint_mask"]
    np.testing.assert_array_equal(first, repeated)
    assert (first != second)[mask].mean() > 0.5
    np.testing.assert_array_equal(first[~mask], inputs["composite"][~mask])


@pytest.mark.parametrize("step_count", [1, 3])
def test_window_sampling_equals_whole_image_within_receptive_field(monkeypatch, step_count):
    monkeypatch.setenv(PRECISION_VARIABLE, "float32")
    bridge = randomize_weights(create_bridge(**ADVERSARIAL_SETTINGS))
    inputs = create_inputs(192, slice(51, 70), slice(101, 119))
    latent_sizes = set()
    bridge.denoiser.register_forward_hook(lambda _, __, output: latent_sizes.add(tuple(output.shape[2:])))
    actual = bridge.sample_images([inputs], [7], step_count, eta=1)
    monkeypatch.setattr("changebridge.bridge.model.WINDOW_MARGIN", 192)
    expected = bridge.sample_images([inputs], [7], step_count, eta=1)
    assert latent_sizes == {(44, 42), (96, 96)}
    assert np.abs(actual.astype(int) - expected).max() <= 1


def test_empty_inpaint_mask_returns_composite():
    inputs = create_inputs(32, slice(0), slice(0))
    actual = randomize_weights(create_bridge(**ADVERSARIAL_SETTINGS)).sample_images([inputs], [0], None, eta=0)
    np.testing.assert_array_equal(actual[0], inputs["composite"])


def test_bounding_window_is_padded_aligned_and_clipped():
    mask = np.zeros((64, 96), bool)
    mask[2, 45] = mask[20, 92] = True
    assert find_bounding_window(mask, margin=8, multiple=16) == (slice(0, 32), slice(32, 96))


def test_non_finite_output_raises_input_error():
    bridge = create_bridge(**ADVERSARIAL_SETTINGS)
    torch.nn.init.constant_(bridge.denoiser.output_conv.weight, torch.nan)
    with pytest.raises(InputError, match="not finite"):
        bridge.sample_images([create_inputs(32, slice(8), slice(8))], [0], 1, eta=0)
