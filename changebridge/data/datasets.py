"""PyTorch loaders, for training any network on real and synthetic pairs."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from changebridge.data.leakage.checks import check_synthetic_leakage
from changebridge.data.pair import CLASS_MAPS, DATES, get_valid_mask
from changebridge.data.store import HELD_OUT_SPLITS, PairSequence, Store, read_pair
from changebridge.errors import InputError

type Sample = dict[str, Tensor]
type Transform = Callable[[Sample], Sample]

LABELED_SPLITS = ("train", *HELD_OUT_SPLITS)


class PairDataset(Dataset[Sample]):
    """The pairs of one real split, followed by synthetic pairs. It holds no open file, so workers can share it.

    Each item is a dict of tensors:

    - `pre`, `post`: (3, H, W) float32 RGB in [0, 1].
    - `mask`: (H, W) int64, 1 where changed and 0 elsewhere.
    - `valid`: (H, W) bool, false at the pixels to exclude from losses and scores.
    - `pre_classes`, `post_classes`: (H, W) int64 indices into `classes`, 0 where unchanged or unknown. Present only
      if the real store has classes.

    Args:
        real: The directory of the real store.
        synthetic: The directory of a synthetic store. Allowed only for the training split.
        ratio: The number of synthetic pairs for each real pair. Default: all synthetic pairs.
        split: "train", "val" or "test".
        transform: Applied to each item.

    Raises:
        InputError: An argument is invalid, a shard is damaged, or `synthetic` derives from held-out imagery.
    """

    def __init__(
        self,
        real: Path | str,
        synthetic: Path | str | None = None,
        ratio: float | None = None,
        split: str = "train",
        transform: Transform | None = None,
    ) -> None:
        if split not in LABELED_SPLITS:
            raise InputError(f"split is {split!r}, expected one of {', '.join(LABELED_SPLITS)}")
        if synthetic and split != "train":
            raise InputError(f"split is {split!r}, but synthetic pairs are for training only; omit synthetic")
        if ratio is not None and not 0 <= ratio < float("inf"):
            raise InputError(f"ratio is {ratio}, expected a finite number of at least 0")
        if ratio and not synthetic:
            raise InputError(f"ratio is {ratio}, but there is no synthetic store; pass synthetic")
        store = Store(Path(real).absolute())
        store.validate_has_masks()
        real_pairs = store.get_split(split)
        sources = [real_pairs]
        if synthetic:
            sources.append(_select_synthetic_pairs(Store(Path(synthetic).absolute()), real_pairs, ratio))
        self.classes = store.classes if "classes" in store.label_types else []
        self.transform = transform
        # This verifies each shard once, instead of once in every worker.
        self._locations = [pairs.get_location(index) for pairs in sources for index in range(len(pairs))]

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: int) -> Sample:
        layers = read_pair(self._locations[index]).layers
        sample = {date: torch.from_numpy(layers[date]).permute(2, 0, 1).contiguous() / 255 for date in DATES}
        sample["mask"] = torch.from_numpy(layers["mask"]).long()
        sample["valid"] = torch.from_numpy(get_valid_mask(layers))
        if self.classes:
            for name in CLASS_MAPS:
                sample[name] = torch.from_numpy(layers.get(name, np.zeros_like(layers["mask"]))).long()
        return self.transform(sample) if self.transform else sample


def _select_synthetic_pairs(store: Store, real_pairs: PairSequence, ratio: float | None) -> PairSequence:
    real_store = real_pairs.store
    store.validate_has_masks()
    if store.tile_size != real_store.tile_size:
        raise InputError(
            f"{store.directory}: has {store.tile_size} px tiles, but {real_store.directory} has "
            f"{real_store.tile_size} px tiles"
        )
    if store.classes and real_store.classes and store.classes != real_store.classes:
        raise InputError(f"{store.directory}: has the classes {store.classes}, expected {real_store.classes}")
    check_synthetic_leakage(store, real_store)
    pairs = store.get_split("train")
    if ratio is None:
        return pairs
    pair_count = round(ratio * len(real_pairs))
    if pair_count > len(pairs):
        raise InputError(f"{store.directory}: has {len(pairs)} pairs, but ratio {ratio} needs {pair_count}")
    return pairs.select_first(pair_count)


class PairDataModule(LightningDataModule):
    """Shuffled real and synthetic pairs for training, and real pairs for validation and testing.

    Args:
        real: The directory of the real store.
        synthetic: The directory of a synthetic store.
        ratio: The number of synthetic pairs for each real training pair. Default: all synthetic pairs.
        batch_size: The number of pairs in a batch.
        num_workers: The number of worker processes of each loader.
        transform: Applied to each training item.
    """

    def __init__(
        self,
        real: Path | str,
        synthetic: Path | str | None = None,
        ratio: float | None = None,
        *,
        batch_size: int = 8,
        num_workers: int = 0,
        transform: Transform | None = None,
    ) -> None:
        super().__init__()
        self.real = real
        self.synthetic = synthetic
        self.ratio = ratio
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.transform = transform

    def train_dataloader(self) -> DataLoader[Sample]:
        dataset = PairDataset(self.real, self.synthetic, self.ratio, transform=self.transform)
        return self._create_loader(dataset, shuffle=True)

    def val_dataloader(self) -> DataLoader[Sample] | list[DataLoader[Sample]]:
        """Return no loader if the store has no validation split, so that Lightning skips validation."""
        if not Store(self.real).has_split("val"):
            return []
        return self._create_loader(PairDataset(self.real, split="val"), shuffle=False)

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._create_loader(PairDataset(self.real, split="test"), shuffle=False)

    def _create_loader(self, dataset: PairDataset, shuffle: bool) -> DataLoader[Sample]:
        return DataLoader(
            dataset, self.batch_size, shuffle, num_workers=self.num_workers, persistent_workers=self.num_workers > 0
        )
