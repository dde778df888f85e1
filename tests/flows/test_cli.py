import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from changebridge.settings import Settings, flatten_keys, load_settings
from changebridge_flows.cli import app, main
from changebridge_flows.commands import jobs, launching
from tests import builders
from tests.builders import TINY_SETTINGS
from tests.flows.processes import find_free_port, write_settings_option

ROOT_DIRECTORY = Path(__file__).parents[2]
COMMAND_NAMES = [name for name in app if not name.startswith("-")]
LATIN_1_NAME = os.fsdecode(b"M\xfcnchen")


def list_imported_modules(code):
    script = f"import sys\n{code}\nprint('\\nMODULES', *sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    return set(output.split("MODULES")[1].split())


def test_stage_commands_run_in_sequence(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    builders.write_binary_dataset(Path("x"))
    write_settings_option(tmp_path, TINY_SETTINGS)

    def run_command(command_line):
        assert main(command_line.split()) == 0
        return capsys.readouterr().out

    run_command("ingest x --out real --settings settings.yaml --pool=")
    run_command("train real --out model --steps 2 --settings settings.yaml")
    run_command("generate real --model model --out synthetic --ratio 2 --seed 5")
    run_command(
        "train-detector real --synthetic synthetic --ratio 1 --out detector --settings settings.yaml"
        " --set detector.mix=union"
    )
    run_command("simulate x/val/A/s3.png --model model --layout x/val/label/s3.png --out future.png")
    run_command("train-detector real --from detector --out tuned --steps 2 --set detector.crop=32")
    run_command("detect x/val/A x/val/B --model tuned --out masks")
    run_command("export synthetic --out exported")

    mask_scores = json.loads(run_command("score masks x/val/label --json"))
    store_scores = json.loads(run_command("evaluate real --model tuned --json"))
    for metric in ("precision", "recall", "f1", "iou", "oa"):
        assert mask_scores[metric] == store_scores[metric]
    assert re.match(r"step\tval_f1\n\d+\t", Path("tuned/dvclive/plots/metrics/val_f1.tsv").read_text())
    assert json.loads(run_command("inspect synthetic --json"))["splits"]["train"]["pairs"] == 6
    assert "changed_pixels: 576" in run_command("inspect real")
    assert run_command("verify synthetic") == "synthetic: 2 shard(s) intact\n"
    assert json.loads(Path("synthetic/manifest.json").read_text())["seed"] == 5
    assert json.loads(Path("detector/config.json").read_text())["detector"]["mix"] == "union"
    assert len(list(Path("exported/train/B").iterdir())) == 6


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("ingest absent --out new", "absent: no such"),
        ("augment absent --out new", "absent: no such file or directory"),
        ("augment x --out new --labeled-area absent.gpkg", "absent.gpkg: no such file or directory"),
        ("augment x --out user", "user: contains files that changebridge did not write"),
        ("demo --out user/notes.txt", "found a file"),
        ("augment x --out s3://bucket/run", "s3://bucket/run: expected a local path, found a URL"),
        ("ingest gs://bucket/scenes --out new", "gs://bucket/scenes: expected a local path"),
        ("augment x --out new --settings s3://bucket/params.yaml", "expected a local path"),
        pytest.param(f"augment x --out {LATIN_1_NAME}", "M\\xfcnchen: not valid UTF-8", id="non-utf8"),
        ("augment x --out new --workers 0", "--workers is 0, expected at least 1"),
        ("augment x --out new --workers 2 --scheduler tcp://127.0.0.1:1", "mutually exclusive"),
        ("augment x --out new --device gpu", "Expected auto, cpu, cuda, cuda:N or mps"),
        ("augment x --out new --detector resnet", "unknown detector 'resnet'"),
        ("augment user --out new", "found no pairs"),
        ("augment x --out new --labeled-area user/notes.txt", "requires three files"),
        ("serve --port 70000", "--port"),
        ("scenes --out new --seed=-1", "--seed"),
        ("ingest user --out new", "found no pairs"),
        ("ingest x x --out new", "three files"),
        ("ingest x --out new --dataset MNIST", "unknown dataset 'MNIST'"),
        ("augment x --out new --set detector.stepz=3", "unknown setting 'detector.stepz'"),
        ("augment x --out new --set seed.a.b=3", "unknown setting"),
        ("augment x --out new --set detector.steps=-3", "setting detector.steps"),
        ("augment x --out new --ratio 0", "setting ratios"),
        ("augment x --out new --recipe slow", "unknown recipe 'slow'"),
        ("augment x --out new --settings absent.yaml", "absent.yaml: No such file"),
        ("augment x --out new --settings user/notes.txt", "no `settings` section"),
        ("augment x --out new --colour red", "--colour"),
        ("inspect user", "not a complete store"),
    ],
)
def test_invalid_input_prints_one_line_before_prefect_starts(
    tmp_path, monkeypatch, capsys, command_line, expected_message
):
    monkeypatch.chdir(tmp_path)
    for module in (jobs, launching):
        monkeypatch.setattr(module, "prepare_prefect", lambda: pytest.fail("Prefect was started"))
    builders.write_binary_dataset(Path("x"), sizes={"train": 1})
    Path("user").mkdir()
    Path("user/notes.txt").write_text("user data")
    expected_paths = set(tmp_path.rglob("*"))

    assert main(command_line.split()) == 1

    (error_line,) = capsys.readouterr().err.splitlines()
    assert expected_message in error_line
    assert set(tmp_path.rglob("*")) == expected_paths


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
def test_augment_refuses_non_utf8_scene_before_prefect_starts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "prepare_prefect", lambda: pytest.fail("Prefect was started"))
    source = builders.write_binary_dataset(tmp_path / "x")
    shutil.copy(source / "val/A/s3.png", source / f"val/A/{LATIN_1_NAME}.png")
    assert main(["augment", str(source), "--out", str(tmp_path / "run")]) == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert "UTF-8" in error_line


def test_serve_refuses_unreachable_api_url(capsys):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    api_url = f"http://127.0.0.1:{find_free_port()}/api"
    with temporary_settings({PREFECT_API_URL: api_url}):
        assert main(["serve"]) == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert error_line.startswith(f"error: PREFECT_API_URL={api_url}: the health check failed")


def test_device_options_set_environment(monkeypatch):
    monkeypatch.setenv("CHANGEBRIDGE_DEVICE", "auto")
    monkeypatch.setenv("CHANGEBRIDGE_PRECISION", "auto")
    monkeypatch.setattr(jobs, "_run_augment_flow", lambda *args, **kwargs: None)
    assert main(["augment", "x", "--out", "run", "--device", "cuda:1", "--precision", "float32"]) == 0
    assert (os.environ["CHANGEBRIDGE_DEVICE"], os.environ["CHANGEBRIDGE_PRECISION"]) == ("cuda:1", "float32")


def test_help_imports_no_heavy_library():
    code = f"from changebridge_flows.cli import main\nfor name in {COMMAND_NAMES}: main([name, '--help'])"
    actual = list_imported_modules(f"{code}\nmain(['--help'])")
    assert not actual & {"torch", "numpy", "prefect", "pandas", "pydantic", "rasterio"}


def test_stages_import_no_orchestrator():
    assert not list_imported_modules("import cd_eval.report, changebridge.synthesis.generate") & {"prefect", "dvc"}


def test_detect_imports_no_training_library():
    assert not list_imported_modules("import cd_eval.detect") & {"lightning", "transformers", "diffusers"}


def test_explicit_steps_override_recipe_epochs():
    assert load_settings("paper").bridge.epochs == 3000
    assert load_settings("paper", assignments=["bridge.steps=1"]).bridge.epochs is None


def test_paper_recipe_uses_published_learning_rates():
    def get_learning_rates(name, *assignments):
        settings = load_settings("paper", assignments=[f"detector.name={name}", *assignments]).detector
        return settings.learning_rate * settings.encoder_rate, settings.learning_rate

    assert get_learning_rates("bit") == (1e-3, 1e-3)
    assert get_learning_rates("changeformer-b1") == pytest.approx((6e-5, 6e-4))
    assert get_learning_rates("smdnet") == (1e-4, 1e-4)
    assert get_learning_rates("smdnet", "detector.learning_rate=0.5") == (0.5, 0.5)


def test_version_matches_pyproject(capsys):
    expected = tomllib.loads((ROOT_DIRECTORY / "pyproject.toml").read_text())["project"]["version"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.strip() == expected


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_every_argument_has_help(name):
    arguments = app[name].assemble_argument_collection()
    assert [argument.name for argument in arguments if argument.show and not argument.parameter.help] == []


def test_manual_lists_every_setting():
    page = (ROOT_DIRECTORY / "docs/settings.md").read_text()
    documented_names = set(re.findall(r"^\| `([a-z_.]+)` \|", page, re.MULTILINE))
    assert set(flatten_keys(Settings().model_dump())) - documented_names == set()


def test_manual_lists_every_command():
    page = (ROOT_DIRECTORY / "docs/commands.md").read_text()
    assert [name for name in COMMAND_NAMES if f"`{name}" not in page] == []
