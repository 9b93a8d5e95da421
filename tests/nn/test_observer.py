"""Watching a copy of a model."""

import jax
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

    def generate(self, name, build, capacity, source):
        self.events.append((name, "generate", capacity))
        return build(4)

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
    assert run(copy, x).grid.capacity == 4
    assert log.events == [("layers.0", *event) for event in [["call"], ["generate", 7], ["plan"], ["convolve"]]]


class Counter(nnx.Module):
    def __init__(self):
        self.count, self.step = nnx.Variable(jnp.zeros(())), 1

    def __call__(self):
        self.count[...] += self.step


def test_a_followed_module_passes_for_itself_wherever_it_is_held():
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


def test_fitting_runs_a_few_shapes_and_finds_the_exact_need():
    seen = []
    model = nn.Sequential(nn.UpsamplingNearest(2), lambda features: seen.append(len(features)) or features)
    nn.fit_capacities(model, [line(range(sites), 50) for sites in (3, 20, 32, 45, 40, 5)], headroom=1)
    assert nn.get_capacities(model) == {"layers.0": 90}
    assert seen == [64, 64, 64, 128, 128, 128]


def test_no_capacity_is_fitted_to_0():
    nothing = sj.sparse_tensor(np.ones((1, 1), "f"), [[0]], mask=np.zeros(1, bool))
    assert nn.fit_capacities(nn.MaxPool(2), [nothing]).capacity == 1


def test_a_subclass_that_reads_its_own_capacity_is_fitted():
    class Spread(nn.MaxPool):
        def __call__(self, x):
            plan = sj.conv_plan(x.grid, 3, padding=1, capacity=self.capacity)
            return sj.SparseTensor(sj.max_pool(x.features, plan), plan.out_grid)

    class Best(nn.Prune):
        def __call__(self, x):
            return super().__call__(x, x.grid.mask, x.features[:, 0])

    class Plain(nn.UpsamplingNearest):
        pass

    model = nn.Sequential(Spread(3), Best(capacity=2), Plain(2))
    nn.fit_capacities(model, [line([0, 9]), line([0, 1])], headroom=1.5)
    assert nn.get_capacities(model) == {"layers.0": 9, "layers.1": 2, "layers.2": 6}


def test_a_layer_that_is_given_its_sites_is_not_fitted():
    class Model(nn.SparseModule):
        def __init__(self):
            self.conv = nn.SparseConv1d(1, 1, capacity=9, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.conv(x, out_grid=x.grid)

    assert nn.fit_capacities(Model(), [line([0])]).conv.capacity == 9


def test_a_layer_inside_a_transformation_is_fitted_if_its_sites_are_concrete():
    class Model(nn.SparseModule):
        def __init__(self):
            self.pool = nn.MaxPool(2)

        def __call__(self, x):
            return jax.eval_shape(lambda features: self.pool(x.with_features(features)), x.features)

    assert nn.fit_capacities(Model(), [line([0, 1, 4])], headroom=1).pool.capacity == 2


def test_profile_refuses_layers_inside_a_transformation():
    class Model(nn.SparseModule):
        def __init__(self):
            self.pool = nn.MaxPool(2)

        @nnx.jit
        def __call__(self, x):
            return self.pool(x)

    with pytest.raises(ValueError, match="profile cannot time pool, which runs inside a transformation"):
        nn.profile(Model(), line([0]))
