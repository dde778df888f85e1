import errno
from pathlib import Path

import pytest

from changebridge.errors import InputError
from changebridge.utils.output_directory import lock_output_directory
from changebridge.utils.outputs import (
    BACKUP_DIRECTORY_NAME,
    remove_output,
    validate_output_file,
    write_output,
    write_output_bytes,
)


@pytest.fixture(params=["standalone", "locked directory", "unlocked directory"])
def report_path(request, tmp_path):
    """A destination under each of the three ways in which checksums are recorded."""
    if request.param != "standalone":
        with lock_output_directory(tmp_path, "augment run", {}):
            if request.param == "locked directory":
                yield tmp_path / "report.html"
                return
    yield tmp_path / "report.html"


def test_write_output_replaces_and_removes_unedited_file(report_path):
    for content in ("first", "second", "third"):
        write_output_bytes(report_path, content)
        assert report_path.read_text() == content
    validate_output_file(report_path, replace=True)
    remove_output(report_path)
    assert not report_path.exists()
    assert not (report_path.parent / BACKUP_DIRECTORY_NAME).exists()


@pytest.mark.parametrize(("is_ours", "expected_message"), [(True, "was edited"), (False, "did not write")])
def test_edited_or_foreign_file_is_kept(report_path, is_ours, expected_message):
    if is_ours:
        write_output_bytes(report_path, "ours")
    report_path.write_text("the user's")
    with pytest.raises(InputError, match=expected_message):
        write_output_bytes(report_path, "new")
    with pytest.raises(InputError, match=expected_message):
        remove_output(report_path)
    with pytest.raises(InputError, match=expected_message):
        validate_output_file(report_path, replace=True)
    assert report_path.read_text() == "the user's"


def test_write_output_backs_up_unrecorded_file_on_request(report_path):
    report_path.write_text("unrecorded")
    write_output_bytes(report_path, "new", backup=True)
    assert report_path.read_text() == "new"
    assert [path.read_text() for path in (report_path.parent / BACKUP_DIRECTORY_NAME).iterdir()] == ["unrecorded"]


def test_full_disk_names_file_and_keeps_previous_version(report_path):
    def write_until_disk_is_full():
        with write_output(report_path) as temporary_path:
            temporary_path.write_text("trunc")
            raise OSError(errno.ENOSPC, "No space left on device")

    write_output_bytes(report_path, "complete")
    with pytest.raises(OSError, match=r"report\.html"):
        write_until_disk_is_full()
    assert report_path.read_text() == "complete"
    assert not list(report_path.parent.rglob("*.partial"))


def test_write_output_keeps_symbolic_link_and_its_target(tmp_path):
    (tmp_path / "original").write_text("the user's")
    for name, target in (("link", "original"), ("dangling", "missing")):
        (tmp_path / name).symlink_to(target)
        with pytest.raises(InputError, match="exists"):
            write_output_bytes(tmp_path / name, "new")
        assert (tmp_path / name).is_symlink()
    assert (tmp_path / "original").read_text() == "the user's"


def test_validate_output_file_refuses_own_input(tmp_path):
    write_output_bytes(tmp_path / "mask.png", "ours")
    (tmp_path / "link.png").symlink_to("mask.png")
    with pytest.raises(InputError, match="both an input and the output"):
        validate_output_file(tmp_path / "mask.png", [None, tmp_path / "link.png"], replace=True)


@pytest.mark.parametrize("url", ["s3://bucket/run", "https://example.org/run", "/vsis3/bucket/run"])
def test_url_is_refused_before_anything_is_created(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for path in (Path(url), Path(url).absolute()):
        with pytest.raises(InputError, match="found a URL"):
            validate_output_file(path)
    with pytest.raises(InputError, match="found a URL"), lock_output_directory(Path(url), "export", {}):
        pass
    assert not list(tmp_path.iterdir())


def test_path_with_colons_is_not_a_url(tmp_path):
    write_output_bytes(tmp_path / "2024-01-01T10:30" / "a:b.png", "content")
    assert (tmp_path / "2024-01-01T10:30" / "a:b.png").read_text() == "content"
