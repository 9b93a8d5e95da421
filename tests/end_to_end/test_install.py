"""Installs that lack a compiler or a working Flax. `.ci/run` covers the wheel and the git URL, with both."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import sparsejax as sj
from sparsejax.cli._segment.command import _EXTRA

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


BESIDE_A_BROKEN_FLAX = """
import sparsejax as sj
from sparsejax import cli
grid = sj.auto_jit(lambda sites: sj.coarsen(sj.make_grid(sites), 2))(sj.make_grid([[0], [1]]).coords)
sj.check(grid)
assert sj.quant.conv_bias_activation and sj.interop.import_kernel and sj.data.pack and sj.lidar.simulate_scene(0, 5)
for attempt in "nn", "linen", "models", "quant.quantize", "interop.to_onnx", "check(grid, model=object())":
    try:
        eval(f"sj.{attempt}")
    except ImportError as error:
        print(error)
cli.main(["segment"])
"""


@pytest.mark.slow
def test_a_flax_that_fails_to_import_is_explained_and_stops_nothing_else(tmp_path):
    for name in _EXTRA:
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    (tmp_path / "flax/nnx.py").write_text("from jax import gone")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(sj.__file__).parents[1])])}
    run = subprocess.run([sys.executable, "-c", BESIDE_A_BROKEN_FLAX], env=environment, capture_output=True, text=True)
    message, *others = run.stdout.splitlines()
    assert others == [message] * 5 and run.stderr.endswith(f"error: {message}\n") and "Traceback" not in run.stderr
    assert "cannot import name 'gone'" in message and 'pip install ".[flax]"' in message


def test_only_the_extra_flax_asks_for_flax_or_holds_jax_back():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "flax" for each in listed]
    for each in map(Requirement, project["dependencies"] + extras):
        assert each.name != "flax"
        assert each.name not in ("jax", "jaxlib") or all(bound.operator == ">=" for bound in each.specifier)
