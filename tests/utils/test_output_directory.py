import shutil
from typing import ClassVar

import pytest

from changebridge.errors import InputError, StaleOutputError
from changebridge.settings import SettingsModel
from changebridge.utils.cache_key import list_differences
from changebridge.utils.filesystem import write_json
from changebridge.utils.output_directory import (
    PROVENANCE_FILENAME,
    lock_output_directory,
    remove_output_directory,
    validate_output_directory,
)
from changebridge.utils.outputs import BACKUP_DIRECTORY_NAME, write_missing_output, write_output_bytes


class ExampleSettings(SettingsModel):
    previous_defaults: ClassVar = {"steps": 700, "augment": False}

    steps: int = 1000
    augment: bool = True
    added_option: tuple[int, int] = (1, 2)


def write_masks(directory, cache_key, names=("a.png", "classes/b.png"), replace_stale=False, **options):
    with lock_output_directory(directory, "set of masks", cache_key, replace_stale, **options) as output:
        for name in names:
            write_missing_output(directory / name, f"{name} {cache_key}")
    return output


def list_visible_files(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith(".changebridge"))


def test_replace_stale_deletes_only_recorded_files(tmp_path):
    write_masks(tmp_path, {"seed": 0})
    (tmp_path / "review.png").write_text("the user's")
    write_masks(tmp_path / "nested", {"seed": 0}, ["n.png"])
    with pytest.raises(StaleOutputError, match=r"other settings or inputs \(seed\)"):
        write_masks(tmp_path, {"seed": 1})
    write_masks(tmp_path, {"seed": 1}, ["c.png"], replace_stale=True)
    assert [name for name in list_visible_files(tmp_path) if "/." not in name] == [
        "c.png",
        "nested/n.png",
        "review.png",
    ]
    assert not (tmp_path / "classes").exists()


def test_replace_stale_deletes_nothing_if_one_file_is_edited(tmp_path):
    write_masks(tmp_path, {"seed": 0})
    (tmp_path / "classes/b.png").write_text("corrected")
    write_masks(tmp_path, {"seed": 0})
    with pytest.raises(InputError, match=r"b\.png: was edited"):
        write_masks(tmp_path, {"seed": 1}, replace_stale=True)
    assert list_visible_files(tmp_path) == ["a.png", "classes/b.png"]
    assert (tmp_path / "classes/b.png").read_text() == "corrected"


def interrupt_writing(directory, cache_key, **options):
    def write_then_fail():
        with lock_output_directory(directory, "set of masks", cache_key, **options):
            write_output_bytes(directory / "partial.png", "content")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_then_fail()


def test_files_of_interrupted_run_are_recorded(tmp_path):
    interrupt_writing(tmp_path, {"seed": 0})
    write_masks(tmp_path, {"seed": 1}, ["c.png"], replace_stale=True)
    assert list_visible_files(tmp_path) == ["c.png"]


def test_other_algorithm_version_is_kept_only_if_complete(tmp_path):
    write_masks(tmp_path / "complete", {})
    assert write_masks(tmp_path / "complete", {}, [], replace_stale=True, algorithm_version=2).is_outdated
    assert list_visible_files(tmp_path / "complete") == ["a.png", "classes/b.png"]

    interrupt_writing(tmp_path / "incomplete", {})
    with pytest.raises(StaleOutputError, match="cannot be resumed"):
        write_masks(tmp_path / "incomplete", {}, algorithm_version=2)
    assert not write_masks(tmp_path / "incomplete", {}, ["c.png"], replace_stale=True, algorithm_version=2).is_outdated
    assert list_visible_files(tmp_path / "incomplete") == ["c.png"]


def test_previous_default_is_accepted_only_in_output_of_previous_release(tmp_path):
    write_json(tmp_path / PROVENANCE_FILENAME, {"kind": "set of masks", "identity": {"example": {"steps": 700}}})
    assert write_masks(tmp_path, {"example": ExampleSettings()}, []).is_outdated

    write_masks(tmp_path / "explicit", {"example": ExampleSettings(steps=700)})
    with pytest.raises(StaleOutputError, match=r"example\.steps"):
        write_masks(tmp_path / "explicit", {"example": ExampleSettings()})


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        ({"steps": 700}, {}, []),
        ({"steps": 700}, {"steps": 700, "augment": False}, []),
        ({"steps": 700, "removed_option": 1}, {}, []),
        ({"steps": 500}, {"steps": 500}, []),
        ({"steps": 500}, {}, ["example.steps"]),
        ({"steps": 700}, {"steps": 900}, ["example.steps"]),
        ({"steps": 700}, {"added_option": (2, 3)}, ["example.added_option"]),
        ({"steps": "many"}, {}, ["example"]),
    ],
)
def test_list_differences_parses_stored_settings(stored, overrides, expected):
    current = {"example": ExampleSettings(**overrides)}
    assert list_differences({"example": stored}, current, allow_previous_defaults=True) == expected


def test_files_without_recorded_checksum_are_backed_up(tmp_path):
    write_json(tmp_path / PROVENANCE_FILENAME, {"kind": "set of masks", "identity": {"seed": 0}})
    (tmp_path / "old.png").write_text("perhaps edited")
    (tmp_path / "notes.txt").write_text("the user's")
    write_masks(tmp_path, {"seed": 1}, ["c.png"], replace_stale=True)
    assert list_visible_files(tmp_path) == ["c.png", "notes.txt"]
    assert [path.read_text() for path in (tmp_path / BACKUP_DIRECTORY_NAME).iterdir()] == ["perhaps edited"]


def test_remove_output_directory_keeps_foreign_files(tmp_path):
    for name in ("clean", "annotated"):
        write_masks(tmp_path / name, {})
    (tmp_path / "annotated/notes.txt").write_text("the user's")
    for name in ("clean", "annotated"):
        remove_output_directory(tmp_path / name)
    assert not (tmp_path / "clean").exists()
    assert list_visible_files(tmp_path / "annotated") == ["notes.txt"]


def test_own_input_is_refused(tmp_path):
    write_masks(tmp_path, {})
    for input_path in (tmp_path, tmp_path / "classes", tmp_path / "a.png"):
        with pytest.raises(InputError, match="input"):
            validate_output_directory(tmp_path, "set of masks", [input_path])
    shutil.copytree(tmp_path / "classes", tmp_path / "copy")
    validate_output_directory(tmp_path, "set of masks", [tmp_path / "copy", None])


def test_foreign_mistyped_and_locked_directories_are_refused(tmp_path):
    write_masks(tmp_path / "masks", {})
    with pytest.raises(InputError, match="did not write, such as 'masks'"):
        write_masks(tmp_path, {}, replace_stale=True)
    with pytest.raises(InputError, match="output type is 'set of masks', expected 'export'"):
        validate_output_directory(tmp_path / "masks", "export")
    with pytest.raises(InputError, match="found a file"):
        write_masks(tmp_path / "masks/a.png", {})
    with lock_output_directory(tmp_path / "masks", "set of masks", {}), pytest.raises(InputError, match="in use"):
        write_masks(tmp_path / "masks", {})
