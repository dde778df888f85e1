import json

import pytest

from changebridge.data.sources.annotations import read_captions
from changebridge.data.sources.discovery import find_source
from changebridge.errors import InputError
from tests.builders import CAPTIONS, REAL_DATA_DIRECTORY, create_empty_pairs, needs_real_data, write_levir_cc_dataset


def get_splits(directory):
    source = find_source(directory)
    assert source.errors == []
    return {scene.name: scene.split for scene in source.scenes}


@pytest.mark.parametrize(
    "line", ["s{}.png\n", "s{}\r\n\r\n", " S{}.PNG \n", "A/s{}.png\r", "C:\\data\\A\\s{}.png\n", '"s{}.png"\n', "s{},"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_list_files_assign_splits(tmp_path, line, encoding):
    create_empty_pairs(tmp_path, "s0", "s1", "s2", "s3", "unlisted")
    (tmp_path / "list").mkdir()
    for split, indices in {"train": (0, 1), "val": (2,), "test": (3,)}.items():
        (tmp_path / "list" / f"{split}.txt").write_bytes("".join(map(line.format, indices)).encode(encoding))
    assert get_splits(tmp_path) == {"s0": "train", "s1": "train", "s2": "val", "s3": "test"}
    assert f"Skipped 1 file(s) in {tmp_path / 'A'} (in no list file): unlisted.png" in find_source(tmp_path).messages


def test_list_entries_identify_scenes_in_subdirectories(tmp_path):
    create_empty_pairs(tmp_path, "north/1", "south/1", "south/2")
    (tmp_path / "train.txt").write_text("A/north/1.png\n2\n")
    (tmp_path / "val.txt").write_text("south/1\n")
    assert get_splits(tmp_path) == {"north/1": "train", "south/1": "val", "south/2": "train"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"north/1\nabsent.png\n", "line 2 names 'absent.png', which is not a complete pair"),
        (b"1.png\n", "line 1 names '1.png', which matches both north/1 and south/1"),
        ("north/1".encode("utf-16"), "not UTF-8 text; save it as UTF-8"),
    ],
)
def test_invalid_list_file_is_an_error(tmp_path, content, expected):
    create_empty_pairs(tmp_path, "north/1", "south/1")
    (tmp_path / "train.txt").write_bytes(content)
    assert find_source(tmp_path).errors == [f"{tmp_path / 'train.txt'}: {expected}"]


@pytest.mark.parametrize(
    "expected",
    [
        {"train_1": "train", "val_1": "val", "test_1": "test"},
        {"train_1": "train", "Val-1": "val", "test1": "test", "extra": "train", "valley": "train"},
        {"train_station": None, "test_site": None, "harbor": None, "airport": None},
    ],
)
def test_name_prefixes_assign_splits(tmp_path, expected):
    assert get_splits(create_empty_pairs(tmp_path, *expected)) == expected


def test_captions_are_attached_to_scenes(tmp_path):
    scenes = find_source(write_levir_cc_dataset(tmp_path, sizes={"train": 2})).scenes
    assert [scene.metadata for scene in scenes] == [{"captions": [text] * 5, "changeflag": 1} for text in CAPTIONS]


@pytest.mark.parametrize("replacement", [("train_000000", "other"), (CAPTIONS[0], "")])
def test_scene_without_caption_is_an_error(tmp_path, replacement):
    path = write_levir_cc_dataset(tmp_path, sizes={"train": 1}) / "LevirCCcaptions.json"
    path.write_text(path.read_text().replace(*replacement))
    expected = f"{tmp_path}/images/train/A/train_000000.png: has no caption in LevirCCcaptions.json"
    assert find_source(tmp_path).errors == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "caption schema"),
        ('{"images": [{"filename": "1.png", "split": "val", "changeflag": Infinity}]}', "images.0.changeflag"),
    ],
)
def test_read_captions_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "captions.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_captions(tmp_path / "captions.json")


@needs_real_data
def test_read_captions_reads_every_real_entry():
    path = REAL_DATA_DIRECTORY / "LEVIR-CC" / "LevirCCcaptions.json"
    entries, captions = json.loads(path.read_text())["images"], read_captions(path)
    assert len(captions) == len(entries) == 633
    assert sum(value["changeflag"] for value in captions.values()) == sum(entry["changeflag"] for entry in entries)
