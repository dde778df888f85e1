import threading

import numpy as np
import pytest
import torch

from cd_eval.inference import load_detector
from changebridge.errors import InputError
from tests.cd_eval.oracles import compute_oracle_probability, create_noise_pair, write_oracle_model


@pytest.fixture
def detector(tmp_path):
    return load_detector(str(write_oracle_model(tmp_path / "model")))


@pytest.mark.parametrize("shape", [(1, 1), (64, 64), (65, 200), (170, 31)])
def test_loaded_detector_is_callable_on_arrays_of_any_size(detector, shape):
    pre, post, expected_mask = create_noise_pair(*shape)
    expected_probability = compute_oracle_probability(pre, post)
    np.testing.assert_array_equal(detector(pre, post), expected_mask, strict=True)
    np.testing.assert_array_equal(detector(pre, post, threshold=0.7), expected_probability > 0.7)
    np.testing.assert_allclose(detector.predict_probability(pre, post), expected_probability, atol=1e-5)


@pytest.mark.parametrize(("shape", "expected_sizes"), [((512, 1000), [512] * 3), ((64, 600), [64] * 13)])
def test_fully_convolutional_detector_uses_large_windows_that_fit(detector, shape, expected_sizes):
    detector.network.is_fully_convolutional = True
    window_sizes = []
    detector.network.register_forward_pre_hook(lambda _, inputs: window_sizes.extend(map(len, inputs[0][:, 0])))
    pre, post, _ = create_noise_pair(*shape)
    actual = detector.predict_probability(pre, post)
    np.testing.assert_allclose(actual, compute_oracle_probability(pre, post), atol=1e-5)
    assert window_sizes == expected_sizes


@pytest.mark.parametrize("is_fully_convolutional", [True, False])
def test_only_a_fully_convolutional_detector_runs_in_worker_threads(detector, is_fully_convolutional, request):
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(2)
    detector.network.is_fully_convolutional = is_fully_convolutional
    threads = set()
    detector.network.register_forward_pre_hook(lambda *_: threads.add(threading.current_thread()))
    pre, post, _ = create_noise_pair(600, 1500)
    actual = detector.predict_probability(pre, post)
    np.testing.assert_allclose(actual, compute_oracle_probability(pre, post), atol=1e-5)
    assert (threading.current_thread() not in threads) == is_fully_convolutional
    assert torch.get_num_threads() == 2


def test_loaded_detector_refuses_other_dtypes_shapes_and_thresholds(detector):
    pre, post, _ = create_noise_pair(8, 9)
    with pytest.raises(InputError, match=r"pre: .* dtype float64, expected \(height, width, 3\) uint8"):
        detector(pre / 255, post)
    with pytest.raises(InputError, match=r"post: has shape \(3, 8, 9\)"):
        detector(pre, post.transpose(2, 0, 1))
    with pytest.raises(InputError, match="expected that of pre"):
        detector(pre, post[:4])
    with pytest.raises(InputError, match="threshold is 50"):
        detector(pre, post, threshold=50)


def test_load_detector_finds_detector_of_run(tmp_path):
    (tmp_path / "comparison").mkdir()
    with pytest.raises(InputError, match="has no detector directory; rerun `augment`"):
        load_detector(tmp_path)
    write_oracle_model(tmp_path / "detector", seed=7)
    assert load_detector(tmp_path).config.seed == 7
