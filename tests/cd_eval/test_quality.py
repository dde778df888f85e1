import numpy as np
import pytest

from cd_eval.compare import compare
from cd_eval.quality import quality
from cd_eval.report import report
from cd_eval.train import train_detector
from cd_eval.verdict import Outcome, read_verdict
from changebridge.data.store import Store
from changebridge.errors import InputError
from changebridge.nn.clip import ClipEncoder
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from changebridge.utils.devices import resolve_device
from tests.builders import TINY_SETTINGS


def test_mask_alignment_is_high_for_pasted_objects(real_store, tiny_extractor, tmp_path):
    settings = TINY_SETTINGS.with_overrides({**tiny_extractor, "detector.steps": 120, "method": "copy-paste"})
    synthetic_directory = generate(real_store, tmp_path / "synthetic", settings)
    actual = quality(str(synthetic_directory), str(real_store), settings)
    assert actual.keys() == {"extractor", "samples", "fid", "kid", "is", "diversity", "alignment"}
    assert actual["extractor"] == "timm/test_resnet (random.safetensors)"
    assert actual["samples"] == {"synthetic": 36, "real": 12}
    assert actual["diversity"] > 0
    assert actual["alignment"]["judge"] == "the tiny detector"
    assert min(actual["alignment"]["synthetic"], actual["alignment"]["real"]) > 60


def test_quality_rejects_an_evaluator_trained_on_synthetic_pairs(real_store, synthetic_store, tiny_extractor, tmp_path):
    detector_directory = train_detector(real_store, tmp_path, TINY_SETTINGS, synthetic=synthetic_store)
    with pytest.raises(InputError, match="was trained on synthetic pairs"):
        quality(synthetic_store, real_store, TINY_SETTINGS.with_overrides(tiny_extractor), detector=detector_directory)


def test_class_alignment_is_high_for_composed_pairs(semantic_store, tiny_extractor, tmp_path):
    settings = TINY_SETTINGS.with_overrides({**tiny_extractor, "quality.segmenter_steps": 60, "method": "composed"})
    alignment = quality(generate(semantic_store, tmp_path, settings), semantic_store, settings)["alignment"]
    assert alignment["measure"] == "mIoU"
    assert min(alignment["synthetic"], alignment["real"]) > 60


def test_verdict_without_masks_is_image_quality(caption_store, tiny_extractor, tiny_clip, tmp_path):
    settings = TINY_SETTINGS.with_overrides({**tiny_extractor, "bridge.text_encoder": tiny_clip})
    generator_directory = train(caption_store, tmp_path / "model", settings)
    synthetic_directory = generate(caption_store, tmp_path / "synthetic", settings, model=generator_directory)
    comparison = compare(caption_store, synthetic_directory, tmp_path / "comparison", settings)
    verdict = read_verdict(comparison)
    assert (verdict.outcome, verdict.detector) == (Outcome.IMAGE_QUALITY, None)

    clip = ClipEncoder(tiny_clip, resolve_device())
    expected_cosines = [
        clip.encode_images([pair.layers["post"]])[0] @ clip.encode_text([pair.metadata["prompt"]])[0]
        for pair in Store(synthetic_directory).get_split("train")
    ]
    assert verdict.quality.alignment.measure == "CLIP cosine"
    assert verdict.quality.alignment.synthetic == pytest.approx(np.mean(expected_cosines), abs=1e-5)
    page = report(caption_store, synthetic_directory, comparison, tmp_path / "report.html").read_text()
    assert f"KID {verdict.quality.kid:.4f}" in page
