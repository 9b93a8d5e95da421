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


class Twins(nn.SparseModule):
    """Like layers, which run in another order than that of their names."""

    def __init__(self, make=doubling, run=lambda layer, x: layer(x)):
        self.z, self.inner, self.a, self.run = make(), nn.Sequential(make()), make(), run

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
    error = pickle.loads(pickle.dumps(error_of(Twins(), sites)))
    assert (error.layer, error.needed) == (layer, needed)
    assert str(error).startswith(f"in layer {layer!r}" if layer else "12 rows")


def test_a_model_that_holds_the_one_that_ran():
    model = Twins()
    assert error_of(model, 3, told=nn.Sequential(doubling(), model)).layer == "layers.1.a"


def test_like_layers_that_ran_apart_are_told_by_their_capacities_or_all_named():
    model = Twins(run=nnx.remat(lambda layer, x: layer(x)))
    assert error_of(model, 6).layer == "inner.layers.0"
    error = error_of(model, 3)
    assert error.layer is None and "'a' or " in str(error) and " or 'z'" in str(error)
    assert error_of(nn.set_capacities(model, {"z": 20, "inner.layers.0": 20, "a": 21}), 3).layer == "a"


def test_a_point_layer():
    model = nnx.List([nn.PointConv(1, 1, (3,), capacity=1, rngs=nnx.Rngs(0))])
    plan = jax.jit(lambda points: model[0].make_plan(points, points, 1))(np.zeros((2, 1), "f"))
    with pytest.raises(sj.CapacityError, match="in layer '0', 4 edges"):
        sj.check(plan, model=model)
