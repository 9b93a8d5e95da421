"""Which backend runs, and what the others say for themselves."""

import importlib.metadata
import subprocess
import sys

import jax
import numpy as np
import pytest

import sparsejax as sj


def lowered(function, *args, platform="cpu"):
    return function.trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_default_backend_is_part_of_the_jit_key_and_reaches_the_backward_pass(plans):
    x, k = np.ones((181, 1), np.float32), np.ones((1, 2, 2, 1, 1), np.float32)
    function = jax.jit(lambda x: sj.conv(x, k, plans["small"]))
    assert "@sparsejax_conv" in lowered(function, x)
    with sj.default_backend("xla"):
        assert "@sparsejax_conv" not in lowered(function, x)
        _, pullback = jax.vjp(lambda x: sj.conv(x, k, plans["small"]), x)
    assert "@sparsejax_conv" not in lowered(jax.jit(pullback), x)
    assert "@sparsejax_conv" in lowered(function, x)
    assert "custom_call" not in lowered(function, x, platform="tpu")


@pytest.mark.parametrize(
    ("name", "platform", "dtype", "reason"),
    [("pallas", "cpu", "f4", "NVIDIA GPU"), ("native", "cuda", "f4", "CPU"), ("pallas", "cuda", "f8", "float64")],
)
def test_a_named_backend_runs_or_raises(plans, name, platform, dtype, reason):
    function = jax.jit(lambda x: sj.conv(x, np.ones((1, 2, 2, 1, 1), dtype), plans["small"], backend=name))
    with jax.enable_x64(), pytest.raises(ValueError, match=f"backend='{name}' cannot run.*{reason}"):
        lowered(function, np.ones((181, 1), dtype), platform=platform)


def test_triton_names_the_versions_that_it_needs(plans, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "9.9")
    assert "but found jax 9.9, triton 9.9" in sj.backend_status()["triton"].detail
    with pytest.raises(ValueError, match=r"backend='triton' cannot run: it needs jax 0\.11\.2, triton 3\.6"):
        sj.conv(np.ones((181, 1), "f"), np.ones((1, 2, 2, 1, 1), "f"), plans["small"], backend="triton")


def test_unknown_backends_and_precisions_are_refused(plans):
    arguments = np.ones((181, 1), np.float32), np.ones((1, 2, 2, 1, 1), np.float32), plans["small"]
    with pytest.raises(ValueError, match=r"backend must be.*'cuda'"):
        sj.conv(*arguments, backend="cuda")
    with pytest.raises(ValueError, match=r"backend must be.*'fast'"), sj.default_backend("fast"):
        pass
    with pytest.raises(ValueError, match="precision='exact'"):
        sj.conv(*arguments, precision="exact")


def test_precision_reaches_the_products(plans):
    def text(**options):
        kernel = np.ones((1, 2, 2, 2, 2), np.float32)
        function = jax.jit(lambda x: sj.conv(x, kernel, plans["small"], backend="xla", **options))
        return lowered(function, np.ones((181, 2), np.float32))

    assert "HIGHEST" in text(precision="highest")
    assert "HIGHEST" not in text(precision="default")


def test_status_explains_each_backend():
    status = sj.backend_status()
    assert {"reference", "xla", "native", "pallas-interpret"} <= set(sj.available_backends())
    assert status["pallas"].available == (jax.default_backend() == "gpu")
    assert "GPU" in status["pallas"].detail


def test_a_cpu_program_imports_neither_flax_nor_pallas():
    program = """
import sys, numpy as np, sparsejax as sj
out = sj.conv(np.ones((2, 1), "f"), np.ones((3, 1, 1), "f"), sj.submanifold_plan(sj.make_grid([[0], [1]]), 3))
print(out.sum(), [name for name in ("flax", "pallas_kernels", "jax.experimental.pallas") if name in sys.modules])
"""
    program = "import jax; jax.config.update('jax_platforms', 'cpu')" + program
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "4.0 []"
