"""The sums that a GPU takes in a fixed order, run on the CPU."""

import jax
import numpy as np
import pytest

import sparsejax as sj
from sparsejax._core import runs
from sparsejax.backends.reference import _rows
from support.oracle import assert_close, assert_equal, channel, column, normal

# Part of jit's cache key, so each test has traces of its own and leaves the others' alone.
own_traces = jax.make_user_context()


@pytest.fixture
def as_on_a_gpu(monkeypatch, request):
    taken = []

    def run_totals(*arguments):
        taken.append(None)
        return runs.run_totals(*arguments)

    monkeypatch.setattr(_rows, "SCATTERS_IN_ORDER", ())
    monkeypatch.setattr(_rows, "run_totals", run_totals)
    with own_traces(request.node.name):
        yield
    assert taken


def test_gather_gradient_without_scatter_adds(as_on_a_gpu, rng):
    x, rows, cotangent = (
        sj.sparse_tensor(normal(rng, 5, 2), column(range(5))),
        rng.integers(-1, 4, 67),
        normal(rng, 67, 2),
    )

    def gather(features):
        return x.with_features(features).gather(rows)

    assert_close(jax.vjp(gather, x.features)[1](cotangent)[0], (np.arange(5)[:, None] == rows) @ cotangent)
    assert_equal(jax.jvp(gather, (x.features,), (x.features,))[1], np.vstack([x.features, [0, 0]])[rows])


@pytest.mark.parametrize("reduce", ["sum", "max", "min"])
def test_voxelize_without_scatter_adds(as_on_a_gpu, rng, reduce):
    points, features = channel(rng.integers(0, 6, 37)), normal(rng, 37, 2)
    x, _ = sj.voxelize(points, features, 1, reduce=reduce, capacity=8)
    expected = [getattr(np, reduce)(features[points[:, 0] == cell], axis=0) for cell in range(6)]
    assert_close(x.features, np.vstack([expected, np.zeros((2, 2))]))
