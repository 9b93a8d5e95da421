"""The suite that every backend passes, against the NumPy oracle."""

import importlib.metadata
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close, assert_equal, normal, random_sites

import sparsejax as sj

pytestmark = pytest.mark.usefixtures("strict")

PLANS = {
    "submanifold": lambda grid: sj.submanifold_plan(grid, 3),
    "uneven": lambda grid: sj.submanifold_plan(grid, (2, 1, 4), dilation=(2, 1, 2)),
    "large": lambda grid: sj.submanifold_plan(grid, 7),
    "strided": lambda grid: sj.conv_plan(grid, 3, stride=2, padding=1, capacity=300),
    "transposed": lambda grid: sj.conv_transpose_plan(grid, 2, stride=(2, 1, 3), padding=(1, 0, 0), capacity=1300),
    "inverse": lambda grid: sj.conv_plan(grid, 3, stride=2, padding=1, capacity=300).inverse(),
}


@pytest.fixture(scope="module")
def plans():
    rng = np.random.default_rng(1)
    coords, batch = random_sites(rng, 170, (7, 8, 9), 2)
    grid = sj.make_grid(coords - 3, batch, batch_size=2, mask=rng.random(170) < 0.9, capacity=181)
    return {name: build(grid) for name, build in PLANS.items()} | {"small": sj.submanifold_plan(grid, (1, 2, 2))}


def check_against_oracle(rng, plan, inputs, outputs, groups=1, dtype=np.float32):
    features, cotangent = (
        np.where(np.asarray(grid.mask)[:, None], normal(rng, grid.capacity, channels), np.nan).astype(dtype)
        for grid, channels in ((plan.in_grid, inputs), (plan.out_grid, outputs))
    )
    kernel = normal(rng, *plan.kernel_size, inputs // groups, outputs, dtype=dtype)
    bias = normal(rng, outputs, dtype=dtype)

    @jax.jit
    def run(features, kernel, bias, cotangent, plan):
        out, pullback = jax.vjp(lambda x, w, b: sj.conv(x, w, plan, bias=b, groups=groups), features, kernel, bias)
        return out, *pullback(cotangent), sj.conv_kernel_grad(features, cotangent, plan, groups=groups)

    results = run(features, kernel, bias, cotangent, plan)
    expected = oracle.conv(features, kernel, bias, cotangent, plan, groups)
    for result, wanted in zip(results, [*expected, expected[2]], strict=True):
        assert result.dtype == dtype
        assert_close(result, wanted)
    assert not np.asarray(results[0])[~np.asarray(plan.out_grid.mask)].any()
    assert not np.asarray(results[1])[~np.asarray(plan.in_grid.mask)].any()


@pytest.mark.parametrize("kind", PLANS)
def test_each_kind_of_plan(backend, rng, plans, kind):
    check_against_oracle(rng, plans[kind], 3, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(1, 1, 1), (48, 83, 1), (6, 51, 3), (19, 19, 19), (3, 6, 3), (6, 3, 3)]
)
def test_channels_and_groups(backend, rng, plans, inputs, outputs, groups):
    check_against_oracle(rng, plans["small"], inputs, outputs, groups)


@pytest.mark.parametrize(("dtype", "groups"), [(jnp.bfloat16, 1), (jnp.float16, 1), (jnp.bfloat16, 18)])
def test_half_precision_rounds_once(backend, rng, plans, dtype, groups):
    check_against_oracle(rng, plans["small"], 18, 18, groups, dtype)


def test_float64(backend, rng, plans):
    with jax.enable_x64(), sj.default_backend(None if backend in ("pallas", "triton") else backend):
        check_against_oracle(rng, plans["strided"], 3, 9, dtype=np.float64)


@pytest.mark.slow
def test_many_tiles_and_blocks(backend, rng):
    grid = sj.make_grid(random_sites(rng, 9000, (150, 150))[0], capacity=9100)
    check_against_oracle(rng, sj.submanifold_plan(grid, (2, 3)), 4, 4)


@pytest.mark.slow
def test_second_derivatives(backend, rng, plans):
    """For `s = <dk, a> + <dx, b>`, where `dx` and `dk` are the gradients of `sum(conv(x, k) * g)`."""
    plan, bias = plans["small"], np.zeros(3)
    x, b, g, k, a = normal(rng, 181, 2), normal(rng, 181, 2), normal(rng, 181, 3), *normal(rng, 2, 1, 2, 2, 2, 3)

    def score(x, k, g):
        dx, dk = jax.vjp(lambda x, k: sj.conv(x, k, plan), x, k)[1](g)
        return (dk * a).sum() + (dx * b).sum()

    with_a, with_b = oracle.conv(x, a, bias, g, plan), oracle.conv(b, k, bias, g, plan)
    expected = with_a[1], with_b[2], with_a[0] + with_b[0]
    for result, wanted in zip(jax.jit(jax.grad(score, (0, 1, 2)))(x, k, g), expected, strict=True):
        assert_close(result, wanted)


def test_dtypes_promote(plans):
    def dtype(features, kernel):
        x, k = jnp.ones((181, 1), features), jnp.ones((1, 2, 2, 1, 1), kernel)
        return jax.eval_shape(lambda: sj.conv(x, k, plans["small"], bias=np.ones(1, np.float32))).dtype

    assert dtype(jnp.bfloat16, jnp.bfloat16) == jnp.bfloat16
    assert dtype(jnp.bfloat16, jnp.float32) == dtype(jnp.float16, jnp.bfloat16) == jnp.float32


def test_reference_has_forward_mode(rng, plans):
    plan, x, k = plans["small"], normal(rng, 181, 2), normal(rng, 1, 2, 2, 2, 3)
    _, tangent = jax.jvp(lambda x: sj.conv(x, k, plan, backend="reference"), (0 * x,), (x,))
    assert_close(tangent, oracle.conv(x, k, np.zeros(3), np.zeros((181, 3)), plan)[0])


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


@pytest.mark.parametrize("name", ["native", "xla"])
def test_scratch_memory_is_bounded_by_the_features(name):
    rows, channels = 100_000, 16
    plan = jax.eval_shape(lambda c: sj.submanifold_plan(sj.make_grid(c), 3), jax.ShapeDtypeStruct((rows, 3), np.int32))
    x, k = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(rows, channels), (3, 3, 3, channels, channels)])

    def both_passes(x, k, g, plan):
        out, pullback = jax.vjp(lambda x, k: sj.conv(x, k, plan, backend=name), x, k)
        return out, pullback(g)

    with jax.default_device(jax.devices("cpu")[0]):
        scratch = jax.jit(both_passes).lower(x, k, x, plan).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 3 * (2 * rows * channels * 4)


def test_the_backward_pass_saves_only_its_arguments(plans):
    plan, x, k = plans["submanifold"], jnp.ones((181, 7)), jnp.ones((3, 3, 3, 7, 5))
    _, pullback = jax.vjp(lambda x, k: sj.conv(x, k, plan), x, k)
    saved = [leaf.size for leaf in jax.tree.leaves(pullback) if leaf.dtype == np.float32]
    assert_equal(sorted(saved), sorted([x.size, k.size]))
