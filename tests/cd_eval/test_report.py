import re
import shutil

import pytest

from cd_eval.compare import compare
from cd_eval.report import report
from cd_eval.verdict import read_verdict
from changebridge.data.ingest import ingest
from changebridge.errors import InputError
from changebridge.synthesis.generate import generate
from changebridge.utils.filesystem import read_json, write_json
from tests import builders

SETTINGS = builders.TINY_SETTINGS.with_overrides({"method": "copy-paste", "ratios": [1], "verdict.seeds": 2})


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The real store, the synthetic store and the comparison of a dataset with HTML in a scene name."""
    directory = tmp_path_factory.mktemp("report")
    source = builders.write_binary_dataset(directory / "source")
    for path in list(source.glob("train/*/s0.png")):
        path.rename(path.with_stem("<img src=x>"))
    real = ingest(source, directory / "real", SETTINGS)
    synthetic = generate(real, directory / "synthetic", SETTINGS)
    return real, synthetic, compare(real, synthetic, directory / "comparison", SETTINGS)


def test_report_is_self_contained_and_escapes_names(inputs, tmp_path):
    page = report(*inputs, tmp_path / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page
    assert "test-s" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    sections = ["<h1>", "What to do next", "<svg", "90% interval</th>", "95% interval</th>", "Detector errors"]
    offsets = [page.index(section) for section in sections]
    assert offsets == sorted(offsets)
    assert read_verdict(inputs[2]).format_headline() in page


@pytest.mark.parametrize(("f1", "has_command"), [(80, True), (1, False)])
def test_report_gives_the_detect_command_for_a_detector_that_learned(inputs, tmp_path, f1, has_command):
    real, synthetic, comparison = inputs
    comparison = shutil.copytree(comparison, tmp_path / "comparison")
    document = read_json(comparison / "verdict.json")
    for scores in document["val"].values():
        scores["f1"] = f1
    write_json(comparison / "verdict.json", document)
    page = report(real, synthetic, comparison, tmp_path / "report.html", model="run").read_text()
    assert ("changebridge detect pre.tif post.tif --model run " in page) == has_command
    assert ("did not learn" in page) != has_command


def test_report_replaces_only_an_unedited_report(inputs, tmp_path):
    path = report(*map(str, inputs), str(tmp_path / "report.html"))
    original = path.read_bytes()
    assert report(*inputs, path).read_bytes() == original
    path.write_bytes(original + b"<p>Reviewed</p>")
    with pytest.raises(InputError, match="was edited"):
        report(*inputs, path)
    assert path.read_bytes().endswith(b"<p>Reviewed</p>")


def test_report_backs_up_a_report_without_a_recorded_checksum(inputs, tmp_path):
    content = b'<meta name="generator" content="changebridge">Possibly edited'
    (tmp_path / "report.html").write_bytes(content)
    report(*inputs, tmp_path / "report.html")
    assert [path.read_bytes() for path in tmp_path.glob(".changebridge-backup/*")] == [content]


def test_report_refuses_to_overwrite_other_files(inputs, tmp_path):
    notes = tmp_path / "notes.html"
    notes.write_text("keep")
    with pytest.raises(InputError, match="is not a changebridge report"):
        report(*inputs, notes)
    with pytest.raises(InputError, match="already exists"):
        report(*inputs, tmp_path / "report.html", notes)
    with pytest.raises(InputError, match="is both --out and --scores"):
        report(*inputs, tmp_path / "report.html", tmp_path / "report.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["keep"]


def test_report_writes_the_scores_as_json(inputs, tmp_path):
    report(*inputs, tmp_path / "report.html", tmp_path / "scores.json")
    document = read_json(inputs[2] / "verdict.json")
    assert read_json(tmp_path / "scores.json") == {name: document[name] for name in ("ratio", "val", "test")}


def test_report_refuses_other_pairs_even_without_the_detectors(inputs, tmp_path):
    real, _, comparison = inputs
    other_synthetic = generate(real, tmp_path / "other", SETTINGS.with_overrides({"seed": 1}))
    comparison = shutil.copytree(comparison, tmp_path / "comparison", ignore=shutil.ignore_patterns("r*-seed*"))
    with pytest.raises(InputError, match=f"is a comparison of other pairs than those in {other_synthetic}"):
        report(real, other_synthetic, comparison, tmp_path / "report.html")
