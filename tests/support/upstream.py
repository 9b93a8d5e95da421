"""What the tests of the upstream networks share."""

import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import sparsejax as sj
from sparsejax import interop
from support.oracle import assert_close, normal, site_rows

RECORDINGS = Path(__file__).parent / "peers/models"


def recording(name):
    arrays = dict(np.load(RECORDINGS / f"{name}.npz"))
    return arrays, json.loads(str(arrays["spec"]))


def recorded_state(arrays):
    return {name.removeprefix("state/"): array for name, array in arrays.items() if name.startswith("state/")}


def blank(kind, *sizes, **options):
    return nnx.eval_shape(lambda: kind(*sizes, **options, rngs=nnx.Rngs(0)))


def loaded(state, kind, *sizes, **options):
    model = interop.load_state_dict(blank(kind, *sizes, **options), state, source="spconv")
    model.eval()
    return model


def run_padded(function, model, features, coords, batch, **grid):
    """Under `jit`, with seven rows of rubbish after the input's."""

    @nnx.jit
    def run(model, features, coords, batch, mask):
        return function(model, sj.sparse_tensor(features, coords, batch, mask=mask, **grid))

    padded = [
        np.concatenate([each, np.full((7, *each.shape[1:]), rubbish, each.dtype)])
        for each, rubbish in [(features, np.nan), (coords, -9), (batch, 5)]
    ]
    result = run(model, *padded, np.arange(len(coords) + 7) < len(coords))
    sj.check(result)
    return result


def assert_rows(x, expected):
    assert_close(x.features[: len(expected)], expected)
    assert not np.asarray(x.features)[len(expected) :].any() and not x.plans


def assert_sites(x, expected):
    """`expected` has the features of each `(sample, *coords)`."""
    rows = site_rows(x.grid)
    assert rows.keys() == expected.keys()
    assert_close(np.asarray(x.features)[[rows[site] for site in expected]], list(expected.values()))


def by_site(features, coords, batch):
    return dict(zip(map(tuple, np.column_stack([batch, coords]).tolist()), features, strict=True))


def filled(model, rng):
    """Without a compilation for each shape, as the initialisers need."""
    for _, key in nnx.to_flat_state(nnx.state(model, nnx.RngKey)):
        key.set_value(jax.random.key(rng.integers(99)))
    for _, count in nnx.to_flat_state(nnx.state(model, nnx.RngCount)):
        count.set_value(jax.device_put(np.uint32(0)))
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState))):
        noise = normal(rng, *variable.shape) / np.float32(np.sqrt(np.prod(variable.shape[:-1])))
        variable.set_value(jax.device_put(noise if path[-1] == "kernel" else 1 + 0 * noise))
    return model
