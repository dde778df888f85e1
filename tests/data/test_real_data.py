"""Ingests the first scenes of each split of every real sample, and compares counts with Pillow's."""

import shutil

import numpy as np
import pytest
from PIL import Image

from changebridge.data.ingest import ingest
from changebridge.data.store import Store
from tests.builders import REAL_DATA_DIRECTORY, needs_real_data

pytestmark = needs_real_data

FILES_PER_DIRECTORY = 4


def copy_first_files(dataset, destination):
    def list_excess_files(directory, names):
        filenames = sorted(name for name in names if "." in name)
        return filenames[1 if "LEVIR-CD" in directory else FILES_PER_DIRECTORY :]

    return shutil.copytree(REAL_DATA_DIRECTORY / dataset, destination / dataset, ignore=list_excess_files)


@pytest.mark.parametrize(
    ("dataset", "expected_name", "label_pattern", "is_changed"),
    [
        ("LEVIR-CD", "LEVIR-CD", "*/label/*", lambda gray: gray > 127),
        ("LEVIR-MCI", "LEVIR-CC", "images/*/label/*", lambda gray: gray > 0),
        ("EGY-BCD", "folders", "*/label/*", lambda gray: gray > 0),
        ("WHU-CD", "WHU-CD", "*/label/*", lambda gray: gray > 0),
        ("SECOND", "SECOND", "label1/*", lambda gray: gray < 255),
        ("DSIFN-CD", "DSIFN-CD", "label/*", lambda gray: gray > 0),
        ("CDD-official", "CDD", "*/OUT/*", lambda gray: gray > 127),
        ("CDD", "CDD", "*/OUT/*", lambda gray: gray > 0),
        ("OSCD", "OSCD", "*/*-cm.tif", lambda gray: gray == 2),
    ],
)
def test_ingest_counts_match_pillow(tmp_path, dataset, expected_name, label_pattern, is_changed):
    source = copy_first_files(dataset, tmp_path)
    masks = [is_changed(np.array(Image.open(path).convert("L"))) for path in source.glob(label_pattern)]
    store = Store(ingest(source, tmp_path / "store"))
    assert store.manifest.dataset == expected_name
    assert len(store.index) == sum(np.ceil(np.divide(mask.shape, 256)).prod() for mask in masks)
    assert store.index["valid_pixels"].sum() == sum(mask.size for mask in masks)
    assert store.index["changed_pixels"].sum() == sum(mask.sum() for mask in masks)
