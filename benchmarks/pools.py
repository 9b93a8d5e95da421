"""Pools, norms and the detection backbone."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.measure import in_fresh_process, peak_memory, take_turns
from benchmarks.workloads import Figures, build_plan, from_coordinates, normal, verify
from sparsejax import nn


def pools(coords: np.ndarray) -> Figures:
    from benchmarks import spconv_peer

    for width in (16, 64):
        features = abs(normal(len(coords), width))  # spconv floors its maximum at zero
        pool = nn.fit_capacities(nn.MaxPool(2), [sj.sparse_tensor(features, coords)], headroom=1)
        ours, peer = from_coordinates(pool, features, coords), spconv_peer.Peer().max_pool(coords, np.array(features))
        verify(np.sort(ours(), 0), np.sort(spconv_peer.on_one_thread(peer), 0))
        native, theirs = take_turns(ours, peer)
        print(f"  max pool, {width} channels, ms: native {1e3 * native:.1f}, spconv {1e3 * theirs:.1f}")
        yield "max pool with its plan: speed over spconv", f"{width} channels", theirs / native
    yield from in_fresh_process(_measure_memory, coords)


def _measure_memory(coords: np.ndarray) -> list[tuple[str, str, float]]:
    """With 27 taps and 64 samples, an array for each would show as 27 or 64."""
    grid = sj.make_grid(coords, np.arange(len(coords)) % 64, batch_size=64)
    plan, features = build_plan(coords), normal(len(coords), 64)
    operations = {
        "max_pool": lambda x, plan: sj.max_pool(x.features, plan),
        "avg_pool": lambda x, plan: sj.avg_pool(x.features, plan),
        "global_pool": lambda x, plan: sj.global_pool(x, "max"),
        "group_norm": lambda x, plan: sj.group_norm(x, 8).features,
        "batch_norm": lambda x, plan: sj.batch_norm(x)[0].features,
    }

    @functools.partial(jax.jit, static_argnums=0)
    def passes(name: str, features: jax.Array, grid: sj.Grid, plan: sj.Plan) -> Any:
        return jax.grad(lambda x: jnp.square(operations[name](sj.SparseTensor(x, grid), plan)).sum())(features)

    peaks = {name: peak_memory(functools.partial(passes, name, features, grid, plan))[0] for name in operations}
    return [
        ("pool or norm with its gradient: memory over the features", name, peak / features.nbytes)
        for name, peak in peaks.items()
    ]


def second(folder: Path | None) -> Figures:
    import second as example

    from benchmarks import spconv_peer

    labels = [] if folder is None else sorted(folder.glob("*.label"))
    if labels:
        sweep = np.fromfile(labels[0].with_suffix(".bin"), "<f4").reshape(-1, 4)
    else:
        sweep = example.simulate_sweep(np.random.default_rng(0))
    x, model = example.voxels(sweep), example.Backbone(nnx.Rngs(0))
    model.eval()
    coords = np.asarray(x.grid.coords)
    ours = from_coordinates(nn.fit_capacities(model, [x]), x.features, coords, spatial_shape=example.SHAPE)
    peer = spconv_peer.Peer().backbone(model, coords, np.array(x.features), example.SHAPE)
    verify(ours(), np.moveaxis(spconv_peer.on_one_thread(peer), 1, -1).reshape(ours().shape))
    native, theirs = take_turns(ours, peer, rounds=5)
    print(f"  SECOND on {len(coords)} voxels, ms: native {1e3 * native:.0f}, spconv {1e3 * theirs:.0f}")
    yield "SECOND backbone forward from coordinates: speed over spconv", "", theirs / native
