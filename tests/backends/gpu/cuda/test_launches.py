"""Our launches are those that jax-triton writes itself, however the program around them is transformed."""

import functools
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import sparsejax as sj
from benchmarks import offline
from pallas_kernels.pallas import probe
from sparsejax.backends.gpu import _compilers
from sparsejax.backends.gpu.triton import _compiling, _kernel, _worker
from support.launches import triton_launches
from support.lowering import lower_for_gpu, stand_in_for_triton


def lowered_copy(size):
    return lower_for_gpu(lambda vector: probe.copy(vector, _compilers.triton()), np.ones(size, np.int32))


def test_a_launch_is_what_jax_triton_would_write_for_its_grid_and_arguments(monkeypatch):
    with stand_in_for_triton() as kernels:
        lowered_copy(5000)
    monkeypatch.setattr(_worker, "marks", lambda arguments: [313, 1, 1, 5000])
    theirs = _worker.lowered_launch(*kernels).as_text()
    ours = lowered_copy(5000)
    (launch,), (expected,) = map(triton_launches, (ours, theirs))
    assert (launch.grid, launch.arguments) == ([313, 1, 1], [5000])
    assert launch._replace(ptx="") == expected._replace(ptx="")  # theirs has line numbers
    calls = [re.search(r"custom_call (.*) : ", re.sub(r'"x[^"]*"', "", text))[1] for text in (ours, theirs)]
    assert calls[0] == calls[1]


def test_tritons_own_error_comes_through():
    source = "import triton\n@triton.jit\ndef sparsejax_bad(out):\n    nonsense\n"
    with pytest.raises(RuntimeError, match=r"(?s)could not compile sparsejax_bad for sm_90: .*nonsense"):
        _compiling.compiled(_kernel.Kernel("sparsejax_bad", source, "", 0, "int32", 4, 1, 90))


def layer(coords, x, kernel):
    plan = sj.submanifold_plan(sj.make_grid(coords), 3)
    return jax.grad(lambda kernel: sj.conv(x, kernel, plan).sum())(kernel)


@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        lambda function: lambda *arrays: jax.lax.map(lambda each: jax.checkpoint(function)(*each), arrays),
    ],
    ids=["vmap", "scan and checkpoint"],
)
def test_no_blank_is_left_inside_loops_and_calls(transform):
    arrays = np.ones((2, 64, 1), np.int32), np.ones((2, 64, 16), "f"), np.ones((2, 3, 16, 16), "f")
    with sj.default_backend("triton"):
        program = offline.lower(offline.GPUS[90], 90, transform(layer), *arrays).compile().as_text()
    assert "triton_kernel_call" in program and "uncompiled" not in program


@pytest.mark.parametrize("sharded", ["by XLA", "by shard_map"])
def test_a_program_for_two_gpus(monkeypatch, sharded):
    """XLA asks for each device's kernels while it compiles, long after JAX has lowered the rest."""
    gpus = offline.devices(offline.GPUS[90], 90, count=2)
    monkeypatch.setattr(jax, "devices", lambda backend=None: gpus)
    mesh = jax.sharding.Mesh(gpus, ("samples",))
    split = jax.NamedSharding(mesh, jax.P("samples"))
    shapes = [((2, 64, 1), np.int32), ((2, 64, 16), np.float32), ((2, 3, 16, 16), np.float32)]
    function = jax.vmap(layer)
    if sharded == "by shard_map":
        function = functools.partial(jax.shard_map, mesh=mesh, in_specs=split.spec, out_specs=split.spec)(function)
    with sj.default_backend("triton"):
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(*each, sharding=split) for each in shapes))
        program = lowered.compile().as_text()
    assert "triton_kernel_call" in program and "uncompiled" not in program


def test_a_script_with_no_main_guard_compiles_once_and_never_imports_triton(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, zlib, numpy as np, sparsejax as sj\n"
        "from sparsejax.backends.gpu.triton import _compiling\n"
        "from support.lowering import lower_for_gpu\n"
        "with sj.default_backend('triton'):\n"
        "    text = lower_for_gpu(lambda coords: sj.make_grid(coords).ok, np.ones((int(sys.argv[1]), 1), 'i'))\n"
        "print('triton_kernel_call' in text, 'triton' in sys.modules, _compiling._workers.cache_info().currsize)\n"
    )
    environment = os.environ | {"SPARSEJAX_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"TRITON_INTERPRET": "1"}  # which is not meant for our compilers
    runs = [
        subprocess.check_output([sys.executable, tmp_path / "script.py", rows], env=environment, text=True)
        for rows in ("70", "5001")
    ]
    assert runs == ["True False 1\n", "True False 0\n"]
