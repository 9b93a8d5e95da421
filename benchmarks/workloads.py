"""The layers that the benchmarks time, each checked against the reference first."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sparsejax as sj

Figures = Iterator[tuple[str, str, float]]  # what was measured, on which case, and the ratio
rng = np.random.default_rng(0)


def normal(*shape: int, dtype: Any = np.float32) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype))


def verify(ours: Any, expected: Any) -> None:
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        # A GPU's default precision multiplies float32 numbers with ten bits of mantissa.
        tolerance = 2**-7 if a.dtype == jnp.bfloat16 or jax.default_backend() == "gpu" else 1e-4
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        if not abs(a - b).max() <= tolerance * abs(b).max():
            raise SystemExit(f"error: a result is off by {abs(a - b).max()}, in values up to {abs(b).max()}")


@functools.partial(jax.jit, static_argnames=("size", "capacity"))
def build_plan(coords: jax.Array, size: int = 3, capacity: int | None = None) -> sj.Plan:
    return sj.submanifold_plan(sj.make_grid(coords, capacity=capacity), size)


@functools.partial(jax.jit, static_argnames="backend")
def gradients(x: jax.Array, kernel: jax.Array, cotangent: jax.Array, plan: sj.Plan, backend: str | None = None) -> Any:
    return jax.vjp(lambda x, kernel: sj.conv(x, kernel, plan, backend=backend), x, kernel)[1](cotangent)


def spot_check(plan: sj.Plan) -> tuple[np.ndarray, sj.Plan]:
    """Some random output rows, and a plan for those alone, which the reference runs quickly."""
    rows = rng.choice(int(plan.in_grid.count), min(4096, int(plan.in_grid.count)), replace=False)
    return rows, sj.conv_plan(plan.in_grid, 3, padding=1, out_grid=sj.make_grid(plan.in_grid.coords[rows]))


def layer(
    plan: sj.Plan, inputs: int, outputs: int, groups: int = 1, dtype: Any = np.float32, backend: str = "native"
) -> functools.partial[Any]:
    """A call of one layer on random numbers, checked against the reference."""
    x, kernel = (
        normal(plan.in_grid.capacity, inputs, dtype=dtype),
        normal(3, 3, 3, inputs // groups, outputs, dtype=dtype),
    )
    run = functools.partial(sj.conv, x, kernel, plan, groups=groups, backend=backend)
    rows, few = spot_check(plan)
    verify(np.asarray(run())[rows], sj.conv(x, kernel, few, groups=groups, backend="reference"))
    return run


def pair_count(plan: sj.Plan) -> int:
    return int(sj.conv(jnp.ones((plan.in_grid.capacity, 1)), jnp.ones((3, 3, 3, 1, 1)), plan).astype(int).sum())


def from_coordinates(model: Any, features: Any, coords: Any, **grid: Any) -> functools.partial[Any]:
    """A call of the jitted model, which builds its grid and plans too. It gives the result's first array."""
    graph, state = nnx.split(model)

    @jax.jit
    def forward(state: Any, features: jax.Array, coords: jax.Array) -> jax.Array:
        return jax.tree.leaves(nnx.merge(graph, state)(sj.sparse_tensor(features, coords, **grid)))[0]

    return functools.partial(forward, state, features, jnp.asarray(coords))
