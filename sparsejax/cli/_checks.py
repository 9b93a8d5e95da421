"""The small programs that `doctor` runs on each backend, and the layer that it times. They use no Flax."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from sparsejax.quant import conv_bias_activation

_ROWS = 600
_MANY_ROWS = 24_000  # enough for a GPU's tall tiles and radix sorts
TIMED_LAYER = f"a 3×3×3 layer of 64 channels on {_MANY_ROWS:,} rows"


class Check(NamedTuple):
    """`tolerance` is a share of each result's largest magnitude."""

    program: Callable[[sj.Plan], Any]  # from a submanifold plan
    tolerance: float
    rows: int = _ROWS


def results_of(name: str, backend: str) -> list[np.ndarray]:
    """The arrays that a check gives."""
    with sj.default_backend(backend), jax.default_device(_device_for(backend)), jax.default_matmul_precision("highest"):
        check = CHECKS[name]
        return jax.device_get(jax.tree.leaves(jax.jit(check.program)(_plan(backend, check.rows))))


def layer_seconds(backend: str) -> float:
    """The least time of `TIMED_LAYER` in float32. On a GPU it includes the schedule that a plan's layers share."""
    with sj.default_backend(backend), jax.default_device(_device_for(backend)):
        arrays = jax.device_put((_normal(_MANY_ROWS, 64), _normal(3, 3, 3, 64, 64)))
        run = functools.partial(jax.jit(sj.conv), *arrays, _plan(backend, _MANY_ROWS))

        def seconds_each(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                result = run()
            result.block_until_ready()
            return (time.perf_counter() - start) / calls

        seconds_each(1)  # compiles
        calls = min(int(0.1 / seconds_each(1)) + 1, 20)  # many for each wait, which may take longer than the layer
        return min(seconds_each(calls) for _ in range(3))


def _device_for(backend: str) -> jax.Device:
    return jax.devices("cpu" if backend in ("native", "pallas-interpret") else None)[0]


@functools.cache
def _plan(backend: str, size: int) -> sj.Plan:
    """Of two samples and some padding."""

    def build(coords: jax.Array, rows: jax.Array) -> sj.Plan:
        grid = sj.make_grid(coords, rows % 20 // 19, batch_size=2, mask=rows < size - 50, backend=backend)
        return sj.submanifold_plan(grid, 3, backend=backend)

    return jax.jit(build)(_surface(size), np.arange(size, dtype=np.int32))


def _surface(sites: int) -> np.ndarray:
    """Shuffled cells of a wavy sheet, which have about as many neighbours as those of a scan."""
    x, y = np.divmod(np.random.default_rng(0).permutation(sites), int(sites**0.5))
    return np.stack([x - 9, y, np.rint(2 * np.sin(x / 3) * np.cos(y / 4))], 1).astype(np.int32)


def _normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def _with_gradients(function: Callable[..., jax.Array], *arrays: np.ndarray) -> Any:
    out, pullback = jax.vjp(function, *arrays)
    return out, pullback(_normal(*out.shape, dtype=out.dtype))


def _plans(plan: sj.Plan) -> Any:
    return plan, sj.conv_plan(plan.in_grid, 2, stride=2)


def _layer(inputs: int, outputs: int, dtype: Any, plan: sj.Plan, groups: int = 1) -> Any:
    shapes = (plan.in_grid.capacity, inputs), (3, 3, 3, inputs // groups, outputs)
    return _with_gradients(lambda x, k: sj.conv(x, k, plan, groups=groups), *(_normal(*s, dtype=dtype) for s in shapes))


def _pool(plan: sj.Plan) -> Any:
    return _with_gradients(lambda x: sj.max_pool(x, plan), _normal(_ROWS, 24))


def _norm(plan: sj.Plan) -> Any:
    def run(x: jax.Array, scale: jax.Array, residual: jax.Array) -> jax.Array:
        return sj.batch_norm(sj.SparseTensor(x, plan.in_grid), scale=scale, residual=residual, activation="h_swish")[
            0
        ].features

    return _with_gradients(run, 3 + _normal(_ROWS, 24), _normal(24), _normal(_ROWS, 24)[::-1])


def _int8(plan: sj.Plan) -> Any:
    codes, kernel = ((20 * _normal(*shape)).astype(np.int8) for shape in [(_ROWS, 64), (3, 3, 3, 64, 32)])
    return conv_bias_activation(codes, kernel, None, plan, in_scale=1, kernel_scale=1, out_scale=256, activation="relu")


def _neighbour_list(plan: sj.Plan) -> Any:
    edges = np.arange(5 * _ROWS, dtype=np.int32)
    lists = edges * 7 % _ROWS, edges**2 % 3, np.arange(0, len(edges) + 1, 5, dtype=np.int32)
    listed = sj.neighbor_plan(*lists, num_inputs=_ROWS, kernel_volume=3)
    arrays = _normal(_ROWS, 16), _normal(3, 16, 16), _normal(len(edges))
    return _with_gradients(lambda x, k, weights: sj.neighbor_conv(x, k, listed, edge_importance=weights), *arrays)


def _attention(plan: sj.Plan) -> Any:
    attend = functools.partial(sj.attention, groups=sj.window_groups(plan.in_grid, 9))
    return _with_gradients(attend, *_normal(3, _ROWS, 2, 16))


CHECKS = {
    "plans": Check(_plans, 0, _MANY_ROWS),
    "float32": Check(functools.partial(_layer, 20, 48, np.float32), 1e-4),
    "bfloat16": Check(functools.partial(_layer, 32, 96, jnp.bfloat16), 2**-7, _MANY_ROWS),
    "norm": Check(_norm, 1e-4),
    "max pool": Check(_pool, 1e-4),
    "depthwise": Check(functools.partial(_layer, 24, 24, np.float32, groups=24), 1e-4),
    "int8": Check(_int8, 0),
    "list": Check(_neighbour_list, 1e-4),
    "attention": Check(_attention, 1e-4),
}
