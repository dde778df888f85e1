"""Label alignment: how well images agree with their masks, class maps or captions."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cd_eval.detectors.base import compute_class_loss
from cd_eval.evaluate import compute_confusion_by_block
from cd_eval.inference import TrainedDetector
from cd_eval.metrics.confusion import ConfusionMatrix, compute_class_confusion, compute_mean_iou
from changebridge.data.pair import DATES, Layers
from changebridge.data.store import PairSequence
from changebridge.data.transforms import apply_color_jitter, apply_random_crop, apply_random_d4
from changebridge.nn.backbones import Backbone
from changebridge.nn.clip import ClipEncoder
from changebridge.nn.layers import build_conv_block, resize_like
from changebridge.settings import Settings
from changebridge.training.loop import Batch, TrainingConfig, train_network
from changebridge.utils.devices import get_module_device, normalize_images, stack_to_tensor
from changebridge.utils.output_directory import lock_output_directory

DECODER_CHANNELS = 128
CROP_SIZE = 96
BATCH_SIZE = 8
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.01
CLIP_BATCH_SIZE = 32


class Segmenter(nn.Module):
    """A SegFormer-style network that predicts the land-cover classes of one image.

    Args:
        class_count: The number of classes, including class 0 ("unchanged"), which is never predicted.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        # PVTv2-B0 has the architecture of SegFormer's MiT-B0.
        self.encoder = Backbone("pvt_v2_b0", False, (0, 1, 2, 3))
        self.project = nn.ModuleList(
            nn.Conv2d(channels, DECODER_CHANNELS, 1) for channels in self.encoder.feature_channels
        )
        self.classify = nn.Sequential(
            build_conv_block(4 * DECODER_CHANNELS, DECODER_CHANNELS, 1),
            nn.Conv2d(DECODER_CHANNELS, class_count - 1, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Map images of shape (B, 3, H, W), in [-1, 1], to float32 logits of shape (B, class_count - 1, H, W)."""
        feature_maps = self.encoder(images)
        projections = [
            resize_like(project(feature_map), feature_maps[0])
            for project, feature_map in zip(self.project, feature_maps, strict=True)
        ]
        return resize_like(self.classify(torch.cat(projections, dim=1)).float(), images)


def train_segmenter(
    training_pairs: PairSequence, settings: Settings, checkpoint_directory: Path, device: torch.device
) -> Segmenter:
    """Train a `Segmenter` on both dates of the changed pixels of `training_pairs`, which must have class maps."""
    changed_pairs = training_pairs.filter_changed()
    torch.manual_seed(settings.seed)
    segmenter = Segmenter(len(training_pairs.store.classes)).to(device)

    def sample_example(rng: np.random.Generator) -> Layers:
        layers = changed_pairs.sample_pair(rng).layers
        date = rng.choice(DATES)
        example = {"pre": layers[date], "classes": layers[f"{date}_classes"], "mask": layers["mask"]}
        example = apply_random_crop(example, CROP_SIZE, rng, near_change=True)
        return apply_color_jitter(apply_random_d4(example, rng), rng)

    def compute_loss(batch: Batch) -> Tensor:
        return compute_class_loss(segmenter(normalize_images(batch["pre"])), batch["classes"])

    config = TrainingConfig(settings.quality.segmenter_steps, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, settings.seed)
    with lock_output_directory(checkpoint_directory, "segmenter", {}):
        train_network(segmenter, compute_loss, sample_example, config, checkpoint_directory)
    return segmenter


@torch.inference_mode()
def compute_post_miou(segmenter: Segmenter, pairs: PairSequence) -> float:
    """Compute the mean IoU, in percent, of the classes of the changed pixels in the post images."""
    class_count = len(pairs.store.classes)
    confusion = np.zeros((class_count, class_count), int)
    for batch in pairs.filter_changed().iterate_batches(BATCH_SIZE):
        images = normalize_images(
            stack_to_tensor([pair.layers["post"] for pair in batch], get_module_device(segmenter))
        )
        prediction = segmenter(images).argmax(1).cpu().numpy() + 1
        ground_truth = np.stack([pair.layers["post_classes"] for pair in batch])
        confusion += compute_class_confusion(prediction, ground_truth, ground_truth > 0, class_count)
    return compute_mean_iou(confusion)


def compute_change_iou(detector: TrainedDetector, pairs: PairSequence) -> float:
    """Compute the IoU, in percent, of the detector's predictions with the masks of `pairs`."""
    return ConfusionMatrix.from_sum(compute_confusion_by_block(detector, pairs).values()).compute_metrics()["iou"]


def compute_clip_similarity(clip: ClipEncoder, pairs: PairSequence) -> float:
    """Compute the mean cosine between each post image and its first caption, which is a synthetic pair's prompt."""
    cosines = []
    for batch in pairs.iterate_batches(CLIP_BATCH_SIZE):
        image_embeddings = clip.encode_images([pair.layers["post"] for pair in batch])
        text_embeddings = clip.encode_text([pair.metadata["captions"][0] for pair in batch])
        cosines.append((image_embeddings * text_embeddings).sum(axis=1))
    return float(np.concatenate(cosines).mean())
