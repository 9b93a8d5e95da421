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

TIMED_LAYER = "a 3×3×3 layer of 64 channels on 20,000 voxels"
_ROWS, _ACTIVE = 600, 550


class Check(NamedTuple):
    """`tolerance` is a share of each result's largest magnitude."""

    program: Callable[[sj.Grid, sj.Plan], Any]  # from a grid and its submanifold plan
    tolerance: float


def results_of(name: str, backend: str) -> list[np.ndarray]:
    """The arrays that a check gives. All but the first take plans that are built here once."""
    with sj.default_backend(backend), jax.default_device(_device_for(backend)), jax.default_matmul_precision("highest"):
        plan = _small_plan(backend)
        return jax.device_get(jax.tree.leaves(jax.jit(CHECKS[name].program)(plan.in_grid, plan)))


def layer_seconds(backend: str) -> float:
    """The least time of `TIMED_LAYER` in float32. On a GPU it includes the schedule that a plan's layers share."""
    with sj.default_backend(backend), jax.default_device(_device_for(backend)):
        coords = _surface(20_000)
        plan = jax.jit(lambda coords: sj.submanifold_plan(sj.make_grid(coords), 3))(coords)
        arrays = jax.device_put((_normal(len(coords), 64), _normal(3, 3, 3, 64, 64)))
        run = functools.partial(jax.jit(sj.conv), *arrays, plan)

        def seconds_each(calls: int) -> float:
            start = time.perf_counter()
            jax.block_until_ready([run() for _ in range(calls)])
            return (time.perf_counter() - start) / calls

        seconds_each(1)  # compiles
        calls = min(int(0.1 / seconds_each(1)) + 1, 20)  # many for each wait, which may take longer than the layer
        return min(seconds_each(calls) for _ in range(3))


def _device_for(backend: str) -> jax.Device:
    return jax.devices("cpu" if backend in ("native", "pallas-interpret") else None)[0]


@functools.cache
def _small_plan(backend: str) -> sj.Plan:
    def build(coords: jax.Array, rows: jax.Array) -> sj.Plan:
        grid = sj.make_grid(coords, rows % 5 // 4, batch_size=2, mask=rows < _ACTIVE, backend=backend)
        return sj.submanifold_plan(grid, 3, backend=backend)

    return jax.jit(build)(_surface(_ROWS), np.arange(_ROWS, dtype=np.int32))


def _surface(sites: int) -> np.ndarray:
    """Shuffled cells of a wavy sheet, which have about as many neighbours as those of a scan."""
    x, y = np.divmod(np.random.default_rng(0).permutation(sites), int(sites**0.5))
    return np.stack([x - 9, y, np.rint(2 * np.sin(x / 3) * np.cos(y / 4))], 1).astype(np.int32)


def _normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def _with_gradients(function: Callable[..., jax.Array], *arrays: np.ndarray) -> Any:
    out, pullback = jax.vjp(function, *arrays)
    return out, pullback(_normal(*out.shape, dtype=out.dtype))


def _plans(grid: sj.Grid, plan: sj.Plan) -> Any:
    return plan, sj.conv_plan(grid, 3, stride=2, padding=1, capacity=_ROWS)


def _layer(inputs: int, outputs: int, dtype: Any, grid: sj.Grid, plan: sj.Plan, groups: int = 1) -> Any:
    shapes = (_ROWS, inputs), (3, 3, 3, inputs // groups, outputs)
    return _with_gradients(lambda x, k: sj.conv(x, k, plan, groups=groups), *(_normal(*s, dtype=dtype) for s in shapes))


def _pool(grid: sj.Grid, plan: sj.Plan) -> Any:
    return _with_gradients(lambda x: sj.max_pool(x, plan), _normal(_ROWS, 24))


def _norm(grid: sj.Grid, plan: sj.Plan) -> Any:
    def run(x: jax.Array, scale: jax.Array, residual: jax.Array) -> jax.Array:
        return sj.batch_norm(sj.SparseTensor(x, grid), scale=scale, residual=residual, activation="h_swish")[0].features

    return _with_gradients(run, 3 + _normal(_ROWS, 24), _normal(24), _normal(_ROWS, 24)[::-1])


def _int8(grid: sj.Grid, plan: sj.Plan) -> Any:
    codes, kernel = ((20 * _normal(*shape)).astype(np.int8) for shape in [(_ROWS, 64), (3, 3, 3, 64, 32)])
    return conv_bias_activation(codes, kernel, None, plan, in_scale=1, kernel_scale=1, out_scale=256, activation="relu")


def _neighbour_list(grid: sj.Grid, plan: sj.Plan) -> Any:
    edges = np.arange(5 * _ROWS, dtype=np.int32)
    lists = edges * 7 % _ROWS, edges**2 % 3, np.arange(0, len(edges) + 1, 5, dtype=np.int32)
    listed = sj.neighbor_plan(*lists, num_inputs=_ROWS, kernel_volume=3)
    arrays = _normal(_ROWS, 16), _normal(3, 16, 16), _normal(len(edges))
    return _with_gradients(lambda x, k, weights: sj.neighbor_conv(x, k, listed, edge_importance=weights), *arrays)


CHECKS = {
    "plans": Check(_plans, 0),
    "float32": Check(functools.partial(_layer, 20, 48, np.float32), 1e-4),
    "bfloat16": Check(functools.partial(_layer, 64, 96, jnp.bfloat16), 2**-7),
    "norm": Check(_norm, 1e-4),
    "max pool": Check(_pool, 1e-4),
    "depthwise": Check(functools.partial(_layer, 24, 24, np.float32, groups=24), 1e-4),
    "int8": Check(_int8, 0),
    "list": Check(_neighbour_list, 1e-4),
}
