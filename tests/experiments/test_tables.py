import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from cd_eval.experiments.manifest import read_manifest
from cd_eval.experiments.records import RunRecord
from cd_eval.experiments.tables import tables
from changebridge.errors import InputError

BASELINE_RECORD = "results/test/records/boxes_real_tiny_seed0.json"
ZERO_SHOT = "boxes_zero-shot_copy-paste_r1_tiny_seed0"


def remove_table_from_manifest(results_directory, name):
    manifest = read_manifest(results_directory)
    del manifest.tables[name]
    manifest.write(results_directory / "plan.json")


@pytest.mark.parametrize("name", ["README.md", "metrics.json", "tables/few-labels.csv", "tables/few-labels.svg"])
def test_edited_table_is_reported_and_kept(root, name):
    path = root / "results/test" / name
    original = path.read_bytes()
    edited = original.replace(b"0", b"1", 1)
    path.write_bytes(edited)
    with pytest.raises(InputError, match=f"^{path}: differs from the records"):
        tables(root / "results", check=True)
    with pytest.raises(InputError, match=f"^{path}: was edited"):
        tables(root / "results")
    assert path.read_bytes() == edited
    path.unlink()
    tables(str(root / "results"))
    assert path.read_bytes() == original


def test_obsolete_tables_are_removed_but_user_files_are_not(root):
    directory = root / "results/test/tables"
    (directory / "smdnet-3.csv").write_text("keep")
    (directory / "few-labels.tex").write_text("edited")
    remove_table_from_manifest(directory.parent, "few-labels")
    with pytest.raises(InputError, match=r"^\S+few-labels\.tex: was edited[^\n]*$"):
        tables(root / "results")
    assert [path.read_text() for path in directory.glob("few-labels.*")] == ["edited"]
    assert (directory / "smdnet-3.csv").read_text() == "keep"


def test_tables_without_recorded_checksums_are_backed_up_when_replaced(root):
    directory = root / "results/test"
    (directory / ".changebridge.json").unlink()
    (directory / "README.md").write_text("Possibly edited")
    tables(root / "results")
    assert [path.read_text() for path in directory.glob(".changebridge-backup/**/*.*")] == ["Possibly edited"]
    tables(root / "results", check=True)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_embedded_table_is_updated_and_the_rest_of_the_readme_is_kept(root, newline):
    readme = root / "README.md"
    head, tail = b"Caf\xe9" + newline + b"<!-- table: test/few-labels -->" + newline, b"<!-- end of table -->\nKept"
    readme.write_bytes(head + b"99" + newline + tail)
    with pytest.raises(InputError, match=f"^{readme}: differs"):
        tables(root / "results", check=True)
    tables(root / "results")
    actual = readme.read_bytes()
    assert actual.startswith(head + b"**boxes, on the test split**" + newline)
    assert actual.endswith(b"|" + newline + tail)
    assert b"| boxes-2: tiny + copy-paste |" in actual


def test_committed_tables_match_their_records():
    repository_root = Path(__file__).parents[2]
    (page_path,) = tables(repository_root / "results", ["sample"], check=True)
    assert "runs are recorded" in page_path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("format-1/sample/results", "test F1 81.1 ± 0.5, a gain of +11.4 (+0.2 to +22.6)"),
        ("format-2/results", "2 of 2"),
    ],
)
def test_released_results_render(tmp_path, directory, expected):
    (page_path,) = tables(shutil.copytree(Path(__file__).parents[1] / "released" / directory, tmp_path / "results"))
    assert expected in page_path.read_text(encoding="utf-8")


def test_page_of_partial_records_shows_what_was_run_and_separates_published_figures(root):
    for path in root.glob("results/test/records/*"):
        if "adaptation" in path.name or path.name.startswith("boxes-2"):
            path.unlink()
    (page_path,) = tables(root / "results")
    page, published = page_path.read_text(encoding="utf-8").split("\n## Published figures\n")
    assert "## Summary\n\n- **boxes: tiny + copy-paste**: test F1 " in page
    assert "- [Few labels](#few-labels): 2 of 4 rows" in page
    assert "Not run: ChangeBridge 4: adaptation." in page
    assert "not run" not in page + published
    assert "86.27" in published
    assert "86.27" not in page
    assert not (page_path.parent / "tables/changebridge-4.tex").exists()


@pytest.mark.parametrize(
    ("corrupt", "expected_cause"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: text.replace('"s5": [', '"s5": [1'), "damaged"),
        (lambda text: text.replace('"scenes": 3', '"scenes": 2'), "damaged"),
        (lambda text: "[]", "not a record"),
        (lambda text: text.replace('"format": 2', '"format": 9'), "format 9 is newer"),
    ],
)
def test_damaged_record_is_reported_and_omitted(root, corrupt, expected_cause):
    path = root / BASELINE_RECORD
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(InputError, match=f"^{path}: {expected_cause}"):
        tables(root / "results")
    statuses = pd.read_csv(root / "results/test/tables/few-labels.csv")["status"]
    assert statuses.tolist() == ["run", "run", "not run", "run"]


@pytest.mark.parametrize(
    ("section", "hash_field", "expected_name"),
    [("synthetic", "fingerprint", "boxes_copy-paste_seed0"), ("detector", "sha256", ZERO_SHOT)],
)
def test_page_names_an_output_that_was_remade_with_other_bytes(root, section, hash_field, expected_name):
    page_path, record_path = root / "results/test/README.md", root / f"results/test/records/{ZERO_SHOT}.json"
    assert "more than once" not in page_path.read_text()
    record = RunRecord.read(record_path)
    remade = getattr(record, section).model_copy(update={hash_field: "other"})
    record.model_copy(update={section: remade}).write(record_path)
    tables(root / "results")
    assert f"used different bytes: {expected_name}.\n" in page_path.read_text().replace("\\", "")


def test_page_names_the_generated_runs_of_another_release(root):
    page_path = root / "results/test/README.md"
    assert "from release" not in page_path.read_text()
    for path in (root / f"results/test/records/{ZERO_SHOT}.json", root / BASELINE_RECORD):
        record = RunRecord.read(path)
        code = record.code.model_copy(update={"version": "0.5.0"})
        time = record.time.model_copy(update={"finished": "2020-01-01T00:00:00+00:00"})
        record.model_copy(update={"code": code, "time": time}).write(path)
    tables(root / "results")
    (line,) = (line for line in page_path.read_text().splitlines() if "from release 0.5," in line)
    assert line.replace("\\", "").endswith(f": {ZERO_SHOT}.")


def test_duplicate_record_is_reported(root):
    shutil.copy(root / BASELINE_RECORD, root / "results/test/records/copy.json")
    with pytest.raises(InputError, match=r"^\S+copy\.json: duplicates boxes_real_tiny_seed0\.json$"):
        tables(root / "results", check=True)


def test_reformatted_record_gives_the_same_tables(root):
    text = json.dumps(json.loads((root / BASELINE_RECORD).read_text()), indent=4, sort_keys=True)
    (root / BASELINE_RECORD).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert tables(root / "results", check=True) == [root / "results/test/README.md"]


def test_user_text_is_escaped_in_every_format(completed_experiment):
    directory = completed_experiment / "results/test"
    page = (directory / "README.md").read_text()
    assert r"Boxes \| &lt;b&gt;procedural" in page
    assert r"=every label \| 100%" in page
    assert r"100\%" in (directory / "tables/changebridge-5.tex").read_text()
    assert pd.read_csv(directory / "tables/changebridge-5.csv")["saw"][:3].tolist() == [
        "No generator",
        "3 training scene(s) of boxes",
        "According to its author: =every label | 100%",
    ]
