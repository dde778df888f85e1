import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from changebridge import InputError, PairDataModule, PairDataset, Store, generate, ingest
from tests import builders
from tests.builders import TINY_SETTINGS

COPY_PASTE_SETTINGS = TINY_SETTINGS.with_overrides({"method": "copy-paste"})


@pytest.fixture(scope="module")
def copy_paste_store(real_store, tmp_path_factory):
    return generate(real_store, tmp_path_factory.mktemp("copy-paste"), COPY_PASTE_SETTINGS, count=24)


def test_items_are_real_pairs_then_synthetic_pairs(real_store, copy_paste_store):
    dataset = PairDataset(str(real_store), synthetic=str(copy_paste_store), ratio=1.5)
    expected_pairs = [
        *Store(real_store).get_split("train"),
        *Store(copy_paste_store).get_split("train").select_first(18),
    ]
    assert len(dataset) == 12 + 18
    for sample, pair in zip(dataset, expected_pairs, strict=True):
        actual_types = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in sample.items()}
        assert actual_types == {
            "pre": ((3, 64, 64), torch.float32),
            "post": ((3, 64, 64), torch.float32),
            "mask": ((64, 64), torch.int64),
            "valid": ((64, 64), torch.bool),
        }
        for date in ("pre", "post"):
            np.testing.assert_allclose(sample[date].permute(1, 2, 0).numpy(), pair.layers[date] / 255, atol=1e-6)
        np.testing.assert_array_equal(sample["mask"].numpy(), pair.layers["mask"])
    assert len(PairDataset(real_store, copy_paste_store)) == 12 + 24
    assert len(PairDataset(real_store, copy_paste_store, ratio=0)) == 12


def test_padding_is_invalid(tmp_path):
    store = ingest(builders.write_binary_dataset(tmp_path / "source", size=48), tmp_path / "store", TINY_SETTINGS)
    assert PairDataset(store, split="val")[0]["valid"].sum() == 48 * 48


def test_class_maps_are_included(semantic_store):
    dataset = PairDataset(semantic_store)
    expected = Store(semantic_store).get_split("train")[0].layers["post_classes"]
    np.testing.assert_array_equal(dataset[0]["post_classes"].numpy(), expected)
    assert dataset.classes == Store(semantic_store).classes


def test_in_place_transform_does_not_alter_later_items(real_store):
    dataset = PairDataset(real_store, transform=lambda sample: {"valid": sample["valid"].logical_not_()})
    assert not dataset[0]["valid"].any()
    assert not dataset[0]["valid"].any()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_yield_same_batches_as_main_process(real_store, copy_paste_store):
    dataset = PairDataset(real_store, copy_paste_store, ratio=1)
    torch.testing.assert_close(list(DataLoader(dataset, 5, num_workers=2)), list(DataLoader(dataset, 5)))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"ratio": 3}, "has 24 pairs, but ratio 3 needs 36"),
        ({"ratio": -1}, "at least 0"),
        ({"split": "test"}, "training only"),
        ({"split": "pool", "synthetic": None}, "expected one of"),
        ({"ratio": 1, "synthetic": None}, "no synthetic store"),
    ],
)
def test_invalid_arguments_are_refused(real_store, copy_paste_store, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        PairDataset(real_store, **{"synthetic": copy_paste_store} | options)


def test_synthetic_pairs_from_held_out_scenes_are_refused(tmp_path):
    source = builders.write_binary_dataset(tmp_path / "source")
    real = ingest(source, tmp_path / "real", TINY_SETTINGS)
    synthetic = generate(real, tmp_path / "synthetic", COPY_PASTE_SETTINGS, count=3)
    for old_name, new_name in (("train", "swap"), ("test", "train"), ("swap", "test")):
        (source / old_name).rename(source / new_name)
    ingest(source, real, TINY_SETTINGS, replace_stale=True)
    with pytest.raises(InputError, match="synthetic"):
        PairDataset(real, synthetic)


class PairCounter(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.pair_counts = {"train": 0, "val": 0, "test": 0}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.pair_counts["train"] += len(batch["pre"])
        return self.weight * batch["pre"].mean()

    def validation_step(self, batch):
        self.pair_counts["val"] += len(batch["pre"])

    def test_step(self, batch):
        self.pair_counts["test"] += len(batch["pre"])


@pytest.mark.filterwarnings("ignore")
def test_data_module_feeds_each_split_to_lightning(real_store, copy_paste_store):
    module, data_module = PairCounter(), PairDataModule(real_store, copy_paste_store, ratio=1, batch_size=5)
    trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(module, data_module)
    trainer.test(module, data_module)
    assert module.pair_counts == {"train": 24, "val": 8, "test": 8}
