"""The interface of every detector."""

from collections.abc import Iterator
from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F

from changebridge.errors import InputError
from changebridge.nn.losses import Labels, compute_bce_dice_loss, compute_masked_mean
from changebridge.settings import DetectorSettings


class Detector(nn.Module):
    """The base class of change detectors. A subclass must implement `forward`; the other methods have defaults.

    Attributes:
        pretrained: Whether the backbone was initialized from pretrained weights. Models and verdicts record it.
        predicts_classes: Whether the detector also predicts class maps, when the training store has them. The layer
            whose shape depends on the class count must be named `semantic_head`.
        is_fully_convolutional: Whether each output pixel depends only on nearby pixels, whatever the size of the input.
            Large images are then predicted in larger windows with less overlap, and on a CPU in several threads.
    """

    pretrained = False
    predicts_classes = False
    is_fully_convolutional = False

    @classmethod
    def from_settings(cls, settings: DetectorSettings, class_count: int) -> Self:
        """Build the detector. Override this if the constructor takes arguments.

        Args:
            settings: `settings.pretrained` is false when saved weights are about to be loaded.
            class_count: The number of classes, including class 0; 0 unless `predicts_classes` is set.
        """
        return cls()

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        """Predict change.

        Args:
            pre: The earlier images, (B, 3, H, W) float32 RGB in [-1, 1].
            post: The later images, in the same format.

        Returns:
            Logits, (B, H, W). A positive logit means that the pixel changed.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward(pre, post)")

    def predict_logits(self, pre: Tensor, post: Tensor) -> Tensor:
        """Return logits, (B, C, H, W): change; then, with `predicts_classes`, classes 1 and up of pre and of post."""
        logits = self(pre, post)
        expected_shape = (len(pre), *pre.shape[2:])
        if logits.shape != expected_shape:
            raise InputError(
                f"{type(self).__name__}.forward returned shape {tuple(logits.shape)}, "
                f"expected (batch, height, width) = {expected_shape}"
            )
        return logits[:, None]

    def compute_loss(self, pre: Tensor, post: Tensor, labels: Labels) -> Tensor:
        """Return the scalar training loss. It must not depend on labels where `labels.valid` is false."""
        return compute_bce_dice_loss(self.predict_logits(pre, post)[:, 0], labels)

    def iterate_training_phases(self) -> Iterator[float]:
        """Prepare the network for each training phase, and yield the fraction of all steps completed at its end."""
        yield 1.0


def compute_class_loss(logits: Tensor, class_map: Tensor) -> Tensor:
    """Compute the cross-entropy over labeled pixels.

    Args:
        logits: Logits of classes 1 to K, (B, K, H, W).
        class_map: Integer class indices in [0, K], (B, H, W). Class 0 is unlabeled.
    """
    pixel_losses = F.cross_entropy(logits.float(), class_map.long() - 1, ignore_index=-1, reduction="none")
    return compute_masked_mean(pixel_losses, class_map > 0)
