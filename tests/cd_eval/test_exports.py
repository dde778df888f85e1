import inspect
import pickle
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

import cd_eval
from tests.builders import write_image


def test_importing_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, cd_eval; sys.exit('torch' in sys.modules)"], check=True)


@pytest.mark.parametrize("name", cd_eval.__all__)
def test_export_is_callable(name):
    assert callable(getattr(cd_eval, name))
    assert name in dir(cd_eval)


def test_stage_is_both_function_and_module(tmp_path):
    expected = import_module("cd_eval.score").score
    mask_path = str(write_image(tmp_path / "mask.png", np.eye(8, dtype=bool)))
    assert cd_eval.score(mask_path, labels=mask_path)["f1"] == 100
    assert cd_eval.score.score is expected
    assert inspect.signature(cd_eval.score) == inspect.signature(expected)
    assert pickle.loads(pickle.dumps(cd_eval.score)) is cd_eval.score
