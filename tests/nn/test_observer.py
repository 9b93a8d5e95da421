"""Watching a copy of a model."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from sparsejax.nn._observer import Observer, watched_copy


def line(sites, capacity=None):
    return sj.sparse_tensor(np.ones((len(sites), 1), "f"), np.reshape(sites, (-1, 1)), capacity=capacity)


class Log(Observer):
    def __init__(self):
        self.events = []

    def follows(self, module):
        return not isinstance(module, nn.Sequential)

    def call(self, name, call):
        self.events.append((name, "call"))
        return call.run()

    def plan_ready(self, name, plan):
        self.events.append((name, "plan"))

    def convolve(self, name, arithmetic, features, plan):
        self.events.append((name, "convolve"))
        return arithmetic(features, plan)


@pytest.mark.parametrize("run", [lambda model, x: model(x), nnx.jit(lambda model, x: model(x))], ids=["eager", "jit"])
def test_each_hook_is_called_in_the_copy_alone(run):
    model, log, x = nn.Sequential(nn.SparseConv1d(1, 1, capacity=7, rngs=nnx.Rngs(0))), Log(), line([0])
    copy = watched_copy(model, log)
    assert run(model, x).grid.capacity == 7 and not log.events
    assert run(copy, x).grid.capacity == 7
    assert log.events == [("layers.0", event) for event in ("call", "plan", "convolve")]


class Counter(nnx.Module):
    def __init__(self):
        self.count, self.step = nnx.Variable(jnp.zeros(())), 1

    def __call__(self):
        self.count[...] += self.step


def test_a_module_is_followed_wherever_it_is_held():
    class Model(nnx.Module):
        def __init__(self):
            self.counter = Counter()
            self.others = nnx.data({"same": (self.counter,), "model": self})

        def __call__(self):
            (same,) = self.others["same"]
            assert same is self.counter and isinstance(same, Counter)
            same.step = 2
            same()
            nnx.jit(lambda counter: counter())(self.counter)
            return same.count[...]

    model, log = Model(), Log()
    assert watched_copy(model, log)() == 4
    assert log.events == [("", "call"), ("counter", "call"), ("counter", "call")]
    assert (type(model.counter), model.counter.count[...], model.counter.step) == (Counter, 0, 1)


def test_profile_refuses_layers_inside_a_transformation():
    class Model(nn.SparseModule):
        def __init__(self):
            self.pool = nn.MaxPool(2)

        @nnx.jit
        def __call__(self, x):
            return self.pool(x)

    with pytest.raises(ValueError, match="profile cannot time pool, which runs inside a transformation"):
        nn.profile(Model(), line([0]))
