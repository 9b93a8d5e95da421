"""An overflow names its layer."""

import pickle

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn


def doubling(capacity=20):
    return nn.UpsamplingNearest(2, capacity=capacity)


class Chain(nn.SparseModule):
    """Layers that each double their sites, and run in another order than that of their names."""

    def __init__(self, run=lambda layer, x: layer(x)):
        self.z, self.run = doubling(), run
        self.inner = nn.Sequential(nn.SparseConvTranspose1d(1, 1, 2, stride=2, capacity=20, rngs=nnx.Rngs(0)))
        self.a = nn.SparseConvTranspose1d(1, 3, 2, stride=2, capacity=20, rngs=nnx.Rngs(0))

    def __call__(self, x):
        for layer in (self.z, self.inner, self.a):
            x = self.run(layer, x)
        return x


@nnx.jit
def forward(model, sites, mask):
    return model(sj.sparse_tensor(np.ones((12, 1), "f"), sites, mask=mask, capacity=11)).grid


def error_of(model, sites, told=None):
    with pytest.raises(sj.CapacityError) as caught:
        sj.check(forward(model, np.arange(12)[:, None], np.arange(12) < sites), model=told or model)
    return caught.value


@pytest.mark.parametrize(
    ("sites", "layer", "needed"), [(11, "z", 22), (6, "inner.layers.0", 24), (3, "a", 24), (12, None, 12)]
)
def test_check_names_the_layer_that_overflowed_first(sites, layer, needed):
    error = pickle.loads(pickle.dumps(error_of(Chain(), sites)))
    assert (error.layer, error.needed) == (layer, needed)
    assert str(error).startswith(f"in layer {layer!r}" if layer else "12 rows")


def test_a_model_that_holds_the_one_that_ran():
    model = Chain()
    assert error_of(model, 3, told=nn.Sequential(nn.MaxPool(2), model)).layer == "layers.1.a"


def test_a_layer_that_runs_apart_from_its_model():
    assert error_of(Chain(run=nnx.remat(lambda layer, x: layer(x))), 6).layer == "inner.layers.0"


def test_like_layers_are_told_by_their_capacities_or_all_named():
    error = error_of(nn.Sequential(doubling(), doubling()), 6)
    assert error.layer is None and str(error).startswith("in layer 'layers.0' or 'layers.1', 24 rows")
    assert error_of(nn.Sequential(doubling(), doubling(21)), 6).layer == "layers.1"


def test_a_point_layer():
    model = nnx.List([nn.PointConv(1, 1, (3,), capacity=1, rngs=nnx.Rngs(0))])
    plan = jax.jit(lambda points: model[0].make_plan(points, points, 1))(np.zeros((2, 1), "f"))
    with pytest.raises(sj.CapacityError, match="in layer '0', 4 edges"):
        sj.check(plan, model=model)
