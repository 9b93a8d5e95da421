"""Installs with no compiler. `.ci/run` covers the wheel and the git URL, with one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PROGRAM = """
import sys
sys.modules["flax"] = None
import numpy as np, sparsejax as sj
arguments = np.float32([[1], [2]]), np.ones((3, 1, 1), "f"), sj.submanifold_plan(sj.make_grid([[0], [1]]), 3)
print(sj.conv(*arguments).tolist(), "native" in sj.available_backends(), sj.backend_status()["native"].detail)
assert sj.quant.conv_bias_activation and sj.interop.import_kernel and sj.lidar.simulate_scene(0, 5)
needing_flax = lambda: sj.nn, lambda: sj.models, lambda: sj.quant.quantize, lambda: sj.interop.load_state_dict
for attempt in (lambda: sj.conv(*arguments, backend="native"), *needing_flax):
    try:
        attempt()
    except (ValueError, ImportError) as error:
        print(error)
"""


@pytest.mark.slow
def test_without_a_compiler_or_flax(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "out", "tests"))
    environment = os.environ | {"CC": "no-compiler", "CXX": "no-compiler", "JAX_PLATFORMS": "cpu"}
    install = ["pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", target, source]
    subprocess.run([sys.executable, "-m", *install], env=environment, check=True)
    assert (target / "sparsejax/py.typed").exists()

    # Without site hooks, an editable install cannot lend this copy its compiled library.
    environment["PYTHONPATH"] = os.pathsep.join([str(target), *(path for path in sys.path if "-packages" in path)])
    output = subprocess.check_output([sys.executable, "-S", "-c", PROGRAM], env=environment, cwd=tmp_path, text=True)
    result, refusal, *no_flax = output.splitlines()
    assert result.startswith("[[3.0], [3.0]] False its C++ library was not built")
    assert refusal.startswith("backend='native' cannot run: its C++ library was not built")
    assert ["extra `flax`" in line for line in no_flax] == [True] * 4
