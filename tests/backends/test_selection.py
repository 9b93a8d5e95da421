"""Which backend runs, and what the others say for themselves."""

import functools
import re
import subprocess
import sys
import types
import warnings

import jax
import numpy as np
import pytest

import sparsejax as sj
from pallas_kernels.pallas import probe
from sparsejax._core import jax_compat
from sparsejax.backends import _registry
from sparsejax.backends._backend import Call
from sparsejax.backends.gpu import _compilers, _devices
from support.lowering import lower_for_gpu


def lowered(function, *args, platform="cpu"):
    return function.trace(*args).lower(lowering_platforms=(platform,)).as_text()


def machine(monkeypatch, **lowerings):
    """Makes each GPU lowering one that "works", is "missing", or "fails" its probe."""
    modules = {"jax.experimental.pallas.triton": "pallas", "jax_triton": "triton", "triton": "triton"}
    monkeypatch.setattr(_compilers, "_is_installed", lambda module: lowerings[modules[module]] != "missing")
    monkeypatch.setattr(_compilers, "probe", lambda compiler: "no" if lowerings[compiler.__name__] == "fails" else None)
    _registry._warn_once.cache_clear()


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
    assert re.fullmatch(
        r"NVIDIA GPU, sm_\d+" if status["pallas"].available else "JAX finds no NVIDIA GPU", status["pallas"].detail
    )


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        (None, sj.BackendStatus(False, "JAX finds no NVIDIA GPU")),
        (75, sj.BackendStatus(False, "it needs a GPU of sm_80 or later, not sm_75")),
        (90, sj.BackendStatus(True, "NVIDIA GPU, sm_90")),
    ],
)
def test_status_follows_the_gpu(monkeypatch, capability, expected):
    monkeypatch.setattr(_devices, "compute_capability", lambda: capability)
    machine(monkeypatch, pallas="works", triton="works")
    assert sj.backend_status()["pallas"] == sj.backend_status()["triton"] == expected


@pytest.mark.parametrize(
    ("pallas", "triton", "expected"),
    [
        ("works", "works", "pallas"),
        ("works", "missing", "pallas"),
        ("missing", "works", "triton"),
        ("fails", "works", "triton"),
    ],
)
def test_a_gpu_gets_the_first_lowering_that_works_and_no_warning(monkeypatch, pallas, triton, expected):
    machine(monkeypatch, pallas=pallas, triton=triton)
    with warnings.catch_warnings(action="error"):
        assert _registry._default_for(Call("cuda", False, np.dtype("f"), None, (), None)).name == expected


@pytest.mark.parametrize(
    ("capability", "pallas", "reason"),
    [
        (75, "works", "needs a GPU of sm_80 or later, not sm_75$"),
        (87, "fails", "'pallas' cannot run: no; .*`pip install jax-triton triton`"),
        (90, "missing", "no longer has the lowering.*`pip install jax-triton triton`"),
    ],
)
def test_a_gpu_with_no_lowering_gets_xla_and_one_warning(monkeypatch, capability, pallas, reason):
    def gradient(coords, x):
        plan = sj.submanifold_plan(sj.make_grid(coords), 3)
        return jax.grad(lambda x: sj.conv(x, np.ones((3, 2, 2), "f"), plan).sum())(x)

    monkeypatch.setattr(_devices, "compute_capability", lambda: capability)
    machine(monkeypatch, pallas=pallas, triton="missing")
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = lower_for_gpu(gradient, np.ones((2, 1), np.int32), np.ones((2, 2), "f"), gpu=f"a GPU of sm_{capability}")
    (warning,) = caught
    assert re.search(f"uses the slower backend 'xla', since .*{reason}", str(warning.message))
    assert "dot_general" in text and "custom_call" not in text


def test_naming_triton_where_it_is_missing_gives_the_command(monkeypatch, plans):
    machine(monkeypatch, pallas="works", triton="missing")
    arguments = np.ones((181, 1), "f"), np.ones((1, 2, 2, 1, 1), "f"), plans["small"]
    with pytest.raises(ValueError, match=r"backend='triton' cannot run: .*pip install jax-triton triton"):
        lower_for_gpu(functools.partial(sj.conv, backend="triton"), *arguments)


def test_the_probe_runs_on_a_gpu_that_is_here(monkeypatch):
    """The CPU stands in for one, with the interpreter."""
    monkeypatch.setattr(_devices, "present_gpu", lambda: jax.devices("cpu")[1])
    mesh = jax.make_mesh((2,), ("samples",))
    for context in (jax.transfer_guard("disallow"), jax.disable_jit(), jax.ensure_compile_time_eval()):
        with jax.set_mesh(mesh), context:
            assert _compilers.probe(lambda: _compilers.interpreter()) is None
    monkeypatch.setattr(probe, "copy", lambda vector, compiler: vector[::-1])
    assert "wrong numbers" in _compilers.probe(lambda: _compilers.interpreter())


def test_the_probe_runs_inside_a_named_axis(monkeypatch):
    monkeypatch.setattr(_devices, "present_gpu", lambda: jax.devices("cpu")[1])
    problems = []

    def probed(vector):
        problems.append(_compilers.probe(lambda: _compilers.interpreter()))
        return vector

    mesh = jax.make_mesh((2,), ("samples",))
    for mapped in (
        jax.vmap(probed, axis_name="samples"),
        jax.shard_map(probed, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()),
    ):
        jax.eval_shape(mapped, np.ones(2, "f"))
    assert problems == [None, None]


def test_a_gpu_that_is_here_is_not_judged_by_its_name(monkeypatch):
    card = types.SimpleNamespace(device_kind="NVIDIA RTX 5000 Ada Generation", compute_capability="8.9")
    monkeypatch.setattr(_devices, "_own_gpu", lambda: card)
    for name, capability in [(None, 89), (card.device_kind, 89), ("NVIDIA H100", 90)]:
        monkeypatch.setattr(jax_compat, "abstract_device_kind", lambda name=name: name)
        assert _devices.compute_capability() == capability


def test_a_pallas_program_runs_under_compile_time_evaluation():
    plan = sj.submanifold_plan(sj.make_grid([[0], [1]]), 3)
    with jax.ensure_compile_time_eval():
        out = sj.conv(np.float32([[1], [2]]), np.ones((3, 1, 1), "f"), plan, backend="pallas-interpret")
    assert out.tolist() == [[3], [3]]


def test_a_refusal_under_another_default_device_is_not_remembered(monkeypatch):
    monkeypatch.setattr(jax_compat, "abstract_device_kind", lambda: "a GPU of this test")
    with jax.default_device(jax.devices("cpu")[1]):
        monkeypatch.setattr(probe, "copy", lambda vector, compiler: 1 / 0)
        assert "division by zero" in _compilers.probe(_compilers.interpreter)
    monkeypatch.setattr(probe, "copy", lambda vector, compiler: vector)
    assert _compilers.probe(_compilers.interpreter) is None


BUILDERS = {
    "make_grid": lambda x, **backend: sj.make_grid(x.grid.coords, **backend),
    "sparse_tensor": lambda x, **backend: sj.sparse_tensor(x.features, x.grid.coords, **backend),
    "collate": lambda x, **backend: sj.collate([(x.features, x.grid.coords)], **backend),
    "from_dense": lambda x, **backend: sj.from_dense(x.features[None], **backend),
    "voxelize": lambda x, **backend: sj.voxelize(x.features, x.features, 1, **backend),
    "submanifold_plan": lambda x, **backend: sj.submanifold_plan(x.grid, 3, **backend),
    "conv_plan": lambda x, **backend: sj.conv_plan(x.grid, 2, stride=2, **backend),
    "conv_transpose_plan": lambda x, **backend: sj.conv_transpose_plan(x.grid, 2, capacity=4, **backend),
    "coarsen": lambda x, **backend: sj.coarsen(x.grid, 2, **backend),
    "refine": lambda x, **backend: sj.refine(x.grid, 2, capacity=4, **backend),
    "reindex": lambda x, **backend: sj.reindex(x, x.coords, **backend),
    "space_to_channel": lambda x, **backend: sj.space_to_channel(x, 2, **backend),
    "channel_to_space": lambda x, **backend: sj.channel_to_space(x, 1, mask=x.coords > 0, **backend),
    "serialize": lambda x, **backend: sj.serialize(x.grid, **backend),
    "patch_groups": lambda x, **backend: sj.patch_groups(x.grid, 2, **backend),
    "window_groups": lambda x, **backend: sj.window_groups(x.grid, 2, **backend),
    "sample_groups": lambda x, **backend: sj.sample_groups(x.grid, **backend),
    "attention": lambda x, **backend: sj.attention(
        *[x.features[:, None]] * 3, sj.sample_groups(x.grid, backend="xla"), **backend
    ),
    "union_add": lambda x, **backend: sj.union_add(x, x, **backend),
    "neighbor_plan": lambda x, **backend: sj.neighbor_plan(
        x.grid.batch, x.grid.batch, [0, 2], num_inputs=1, kernel_volume=1, **backend
    ),
    "point_plan": lambda x, **backend: sj.point_plan(x.features, x.features, 1, 3, capacity=4, **backend),
    "max_pool": lambda x, **backend: sj.max_pool(x.features, x.plans["same"], **backend),
    "sum_pool": lambda x, **backend: sj.sum_pool(x.features, x.plans["same"], **backend),
    "avg_pool": lambda x, **backend: sj.avg_pool(x.features, x.plans["same"], **backend),
}


@pytest.mark.parametrize("function", BUILDERS.values(), ids=BUILDERS)
def test_every_function_that_runs_a_kernel_takes_a_backend(function):
    x = sj.sparse_tensor(np.ones((2, 1), "f"), [[0], [1]])
    x = x.with_plans({"same": sj.submanifold_plan(x.grid, 3)})
    for backend, calls_native in ((None, True), ("xla", False)):
        assert ("@sparsejax_" in lowered(jax.jit(functools.partial(function, backend=backend)), x)) == calls_native
    with pytest.raises(ValueError, match=r"backend must be.*'fast'"):
        function(x, backend="fast")


def test_a_cpu_program_imports_neither_flax_nor_pallas():
    program = """
import sys, numpy as np, sparsejax as sj
out = sj.conv(np.ones((2, 1), "f"), np.ones((3, 1, 1), "f"), sj.submanifold_plan(sj.make_grid([[0], [1]]), 3))
print(out.sum(), [name for name in ("flax", "pallas_kernels", "jax.experimental.pallas") if name in sys.modules])
"""
    program = "import jax; jax.config.update('jax_platforms', 'cpu')" + program
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "4.0 []"


@pytest.mark.parametrize(
    ("name", "dtype", "depth", "reason"),
    [("native", np.float64, 2, "float64"), ("pallas-interpret", np.float32, 129, "depth up to 128")],
)
def test_a_named_backend_says_when_it_leaves_a_call_to_xla(name, dtype, depth, reason):
    _registry._warn_once.cache_clear()
    groups = sj.sample_groups(sj.make_grid([[0], [1]]))
    with jax.enable_x64(dtype == np.float64):
        values = np.repeat(np.array([2, 4], dtype), depth).reshape(2, 1, depth)
        with warnings.catch_warnings(action="error"):
            sj.attention(0 * values, values, values, groups)
        with pytest.warns(RuntimeWarning, match=f"'xla' for a call of attend that '{name}' declines: .*{reason}"):
            np.testing.assert_allclose(sj.attention(0 * values, values, values, groups, backend=name), 3)


@pytest.mark.parametrize("norm", [sj.batch_norm, functools.partial(sj.group_norm, num_groups=1)])
def test_the_norms_take_a_backend(norm):
    x = sj.sparse_tensor(np.float32([[1], [3]]), [[0], [1]])
    for name in ("native", "xla"):
        program = lowered(jax.jit(functools.partial(norm, activation="silu", backend=name)), x)
        assert ("custom_call" in program) == (name == "native")
