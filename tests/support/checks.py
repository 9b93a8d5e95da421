"""Each check runs an operation and its gradients on the default backend, and compares them with the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from sparsejax.quant import batch_conv_bias_activation, conv_bias_activation
from support import oracle
from support.oracle import assert_close, assert_equal, normal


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


def check_second_derivatives(rng, plan):
    """For `s = <dk, a> + <dx, b>`, where `dx` and `dk` are the gradients of `sum(conv(x, k) * g)`."""
    bias = np.zeros(3)
    x, b, g, k, a = normal(rng, 181, 2), normal(rng, 181, 2), normal(rng, 181, 3), *normal(rng, 2, 1, 2, 2, 2, 3)

    def score(x, k, g):
        dx, dk = jax.vjp(lambda x, k: sj.conv(x, k, plan), x, k)[1](g)
        return (dk * a).sum() + (dx * b).sum()

    with_a, with_b = oracle.conv(x, a, bias, g, plan), oracle.conv(b, k, bias, g, plan)
    expected = with_a[1], with_b[2], with_a[0] + with_b[0]
    for result, wanted in zip(jax.jit(jax.grad(score, (0, 1, 2)))(x, k, g), expected, strict=True):
        assert_close(result, wanted)


POOLS = {
    "max": sj.max_pool,
    "sum": sj.sum_pool,
    "mean": sj.avg_pool,
    "volume": lambda features, plan: sj.avg_pool(features, plan, count_inactive=True),
}


def check_pools(rng, plan, channels, dtype=np.float32, kinds=POOLS):
    # Few distinct values, so that there are ties.
    features, cotangent = (
        np.where(np.asarray(grid.mask)[:, None], rng.integers(-4, 3, (grid.capacity, channels)), np.nan).astype(dtype)
        for grid in (plan.in_grid, plan.out_grid)
    )

    @jax.jit
    def run(features, cotangent, plan):
        passes = {kind: jax.vjp(lambda x, kind=kind: POOLS[kind](x, plan), features) for kind in kinds}
        return {kind: (out, *pullback(cotangent)) for kind, (out, pullback) in passes.items()}, sj.max_pool(
            features, plan
        )

    results, undifferentiated = run(features, cotangent, plan)
    assert_equal(undifferentiated, results["max"][0])
    for kind, pair in results.items():
        for result, wanted in zip(pair, oracle.pool(features, cotangent, plan, kind), strict=True):
            assert result.dtype == dtype
            assert_close(result, wanted)


UNIT = {"in_scale": 1, "kernel_scale": 1, "out_scale": None}


def check_integers(rng, plan, inputs, outputs, groups=1, activation=None, batched=False, fill=None):
    samples = (plan.in_grid.batch_size,) * batched
    shapes = (plan.in_grid.capacity, inputs), (*samples, *plan.kernel_size, inputs // groups, outputs)
    codes, kernel = (
        rng.integers(-128, 128, shape, np.int8) if fill is None else np.full(shape, fill, np.int8) for shape in shapes
    )
    bias = rng.integers(-9999, 9999, outputs, np.int32)
    expected, scales = oracle.integer_conv(codes, kernel, plan, groups) + bias, UNIT
    if activation:  # with powers of two, float32 is exact
        steps = 2.0 ** rng.integers(-3, 1, outputs)
        scales = {"in_scale": 2**-11, "kernel_scale": steps, "out_scale": 2**-4, "activation": activation}
        expected = oracle.requantize(expected, 2**-11 * steps, 2**-4, activation)
    out = (batch_conv_bias_activation if batched else conv_bias_activation)(
        codes, kernel, bias, plan, groups=groups, **scales
    )
    assert out.dtype == (np.int8 if activation else np.int32)
    assert_equal(out, expected * np.asarray(plan.out_grid.mask)[:, None])
    return out


def random_lists(rng, inputs=23, outputs=37, taps=5, most=12, padding=9):
    """Taps repeat within an output, some outputs have no edge, and the last input and tap have none."""
    splits = np.cumsum([0, *rng.integers(0, most, outputs) * (rng.random(outputs) < 0.8)])
    index, kernel_index = (np.append(rng.integers(0, n - 1, splits[-1]), [-7] * padding) for n in (inputs, taps))
    return index, kernel_index, splits


def by_definition(lists, normalize, features, kernel, importances):
    """In plain JAX, which differentiates it."""
    index, taps, splits = lists
    index, taps, owners = (
        index[: splits[-1]],
        taps[: splits[-1]],
        np.repeat(np.arange(len(splits) - 1), np.diff(splits)),
    )
    weights = importances.get("edge_importance", jnp.ones(len(index)))[: len(index)]
    if normalize or "normalize" in importances:
        side = owners if normalize == "output" else index
        sums = importances.get("normalize", jnp.zeros(len(features) + len(splits)).at[side].add(weights))[side]
        weights = weights / jnp.where(sums == 0, 1, sums)
    for name, rows in [("in_importance", index), ("out_importance", owners)]:
        weights = weights * importances[name][rows] if name in importances else weights
    matrices = jnp.asarray(kernel, "f").reshape(-1, *kernel.shape[-2:])[taps]
    products = jnp.einsum("e,ei,eio->eo", weights, jnp.asarray(features, "f")[index], matrices)
    return jnp.zeros((len(splits) - 1, kernel.shape[-1])).at[owners].add(products)


@functools.partial(jax.jit, static_argnums=(0, 1))
def passes_by_definition(lists, normalize, importances, features, kernel, cotangent):
    define = functools.partial(by_definition, tuple(map(np.array, lists)), normalize)
    out, pullback = jax.vjp(define, features, kernel, importances)
    return out, *pullback(cotangent)


def check_lists(rng, normalize, inputs, outputs, dtype=np.float32, **sizes):
    lists = random_lists(rng, **sizes)
    with sj.default_backend(None):
        plan = sj.neighbor_plan(*lists, num_inputs=23, kernel_volume=5)
    lengths = {"edge_importance": plan.capacity, "in_importance": 23, "out_importance": plan.num_outputs}
    lengths |= {"normalize": 23} if normalize == "given" else {}
    importances = {name: rng.uniform(0.5, 2, length).astype("f") for name, length in lengths.items()}
    importances["edge_importance"][lists[2][-1] :] = importances["in_importance"][-1] = np.nan
    side = {"normalize": normalize} if normalize != "given" else {}
    features, kernel = normal(rng, 23, inputs, dtype=dtype), normal(rng, 5, inputs, outputs, dtype=dtype)
    features[-1], cotangent = np.nan, normal(rng, plan.num_outputs, outputs, dtype=dtype)

    @jax.jit
    def run(plan, features, kernel, importances):
        out, pullback = jax.vjp(
            lambda x, k, given: sj.neighbor_conv(x, k, plan, **given, **side), features, kernel, importances
        )
        return out, *pullback(cotangent), sj.neighbor_kernel_grad(features, cotangent, plan, **importances, **side)

    frozen, wide = tuple(map(tuple, lists)), (each.astype("f") for each in (features, kernel, cotangent))
    with sj.default_backend(None):  # one program serves every backend's test
        expected = passes_by_definition(frozen, side.get("normalize"), importances, *wide)
    results = run(plan, features, kernel, importances)
    assert results[0].dtype == results[-1].dtype == dtype
    jax.tree.map(assert_close, results, (*expected, expected[2]))
