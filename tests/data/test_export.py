import numpy as np
import pytest
from PIL import Image

from changebridge.data.export import export
from changebridge.data.ingest import ingest
from changebridge.data.store import Store
from changebridge.errors import InputError
from tests.builders import TINY_SETTINGS, read_all_pairs


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("fixture_name", ["real_store", "directional_store", "semantic_store", "caption_store"])
def test_export_round_trips_through_ingest(request, tmp_path, fixture_name, flat):
    store = request.getfixturevalue(fixture_name)
    restored_store = ingest(export(store, tmp_path / "export", flat=flat), tmp_path / "store", TINY_SETTINGS)
    assert Store(restored_store).label_types == Store(store).label_types
    restored_pairs = {pair.metadata["scene"]: pair for pair in read_all_pairs(restored_store)}
    for expected in read_all_pairs(store):
        actual = restored_pairs[expected.key]
        np.testing.assert_equal(actual.layers, expected.layers)
        for name in ("split", "captions", "changeflag"):
            assert actual.metadata.get(name) == expected.metadata.get(name)


@pytest.mark.parametrize(("flat", "subdirectory"), [(False, "val"), (True, ".")])
def test_export_writes_standard_layout(real_store, tmp_path, flat, subdirectory):
    root = export(str(real_store), str(tmp_path), flat=flat) / subdirectory
    filenames = (tmp_path / "list/val.txt").read_text().split()
    assert len(filenames) == 8
    assert {np.array(Image.open(root / date / name)).shape for date in "AB" for name in filenames} == {(64, 64, 3)}
    assert set(np.unique([np.array(Image.open(root / "label" / name)) for name in filenames])) == {0, 255}


def test_export_keeps_corrected_label(real_store, tmp_path):
    corrected_path, deleted_path, *_ = (export(real_store, tmp_path) / "train/label").iterdir()
    corrected_path.write_text("corrected")
    deleted_path.unlink()
    export(real_store, tmp_path)
    assert deleted_path.exists()
    with pytest.raises(InputError, match="was edited"):
        export(real_store, tmp_path, flat=True, replace_stale=True)
    assert corrected_path.read_text() == "corrected"


def test_export_refuses_its_store_as_output(real_store):
    with pytest.raises(InputError, match="both an input and the output"):
        export(real_store, real_store, replace_stale=True)
