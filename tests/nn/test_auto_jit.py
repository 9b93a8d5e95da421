"""Steps that fit and grow their own capacities."""

import concurrent.futures
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from support.compiling import compilations
from support.oracle import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("standard_promotion")


def spaced(step, count=8, capacity=None):
    """Each window of 3 adds two sites to a run, and sites 10 apart are each a run."""
    return sj.sparse_tensor(np.arange(count, dtype="f")[:, None], step * np.arange(count)[:, None], capacity=capacity)


def pools(*capacities):
    return nn.Sequential(*(nn.MaxPool(3, stride=1, capacity=capacity) for capacity in capacities))


def forward(model, x):
    return model(x)


def trainer(capacity=None, **norm):
    rngs = nnx.Rngs(0)
    model = nn.Sequential(
        nn.SubMConv1d(1, 2, use_bias=False, rngs=rngs),
        nn.BatchNorm(2, rngs=rngs, **norm),
        nnx.Dropout(0.3, rngs=rngs),
        nn.SparseConv1d(2, 2, capacity=capacity, rngs=rngs),
        nn.MaxPool(3, stride=1, capacity=capacity),
    )
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def train(model, optimizer, x, run=forward):
    def loss(model):
        out = run(model, x)
        return jnp.square(out.features - 1).mean(where=out.grid.mask[..., None]), out.grid

    (value, grid), gradients = nnx.value_and_grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return value, grid


def snapshot(*state):
    leaves = jax.tree.leaves(nnx.state(state))
    return [np.array(jax.random.key_data(leaf) if "key" in str(leaf.dtype) else leaf) for leaf in leaves]


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1), "donate_argnames": "x"}], ids=["plain", "donated"])
def test_an_overflow_leaves_the_state_as_if_there_had_been_room(options):
    step, plain, ours, roomy = nn.auto_jit(**options)(train), nnx.jit(train), trainer(), trainer(64)
    with compilations() as names:
        losses = [step(*ours, spaced(gap))[0] for gap in (1, 1, 10, 1, 10)]
    assert names.count("jit(train)") == 2
    assert_close(np.array(losses), np.array([plain(*roomy, spaced(gap))[0] for gap in (1, 1, 10, 1, 10)]))
    for got, expected in zip(snapshot(*ours), snapshot(*roomy), strict=True):
        (assert_close if got.dtype.kind == "f" else assert_equal)(got, expected)
    assert ours[1].step[...] == 5


def test_another_fault_raises_and_changes_nothing():
    step, state = (
        nn.auto_jit(
            lambda model, optimizer, sites: train(model, optimizer, sj.sparse_tensor(np.ones((2, 1), "f"), sites))
        ),
        trainer(),
    )
    for _ in range(2):  # before the capacities are fitted, and after
        before = snapshot(*state)
        with pytest.raises(sj.GridError, match="duplicate"):
            step(*state, np.array([[4], [4]]))
        jax.tree.map(assert_equal, snapshot(*state), before)
        step(*state, np.array([[4], [5]]))


def test_all_levels_grow_at_once_and_only_those_that_need_it():
    model = pools(1, 100, 0.1, 2)
    with compilations() as names:
        assert nn.auto_jit(forward)(model, spaced(10)).grid.count == 72
    assert names.count("jit(forward)") == 2
    assert list(nn.get_capacities(model).values()) == [30, 100, 1.75, 90]  # 1.25 times 24, 7 / 5 and 72


def test_growth_keeps_the_programs_of_other_buckets():
    model, run = pools(None), nn.auto_jit(forward)
    with compilations() as names:
        for gap, rows, sites in [(1, 8, 10), (10, 12, 36), (1, 8, 10), (10, 12, 36)]:
            assert run(model, spaced(gap, rows)).grid.count == sites
    assert names.count("jit(forward)") == 2 and model.layers[0].capacity == 3.0
    assert run(model, spaced(10, 8)).grid.count == 24
    with compilations() as names:  # another step shares the capacities
        assert (
            run(model, spaced(10, 16)).grid.count
            == nn.auto_jit(lambda model, x: model(x))(model, spaced(10, 16)).grid.count
            == 48
        )
    assert names.count("jit(forward)") == names.count("jit(<lambda>)") == 1
    assert run(nn.set_capacities(model, {"layers.0": 50}), spaced(1, 8)).grid.capacity == 50


def test_sites_that_depend_on_the_weights():
    class Model(nnx.Module):
        def __init__(self):
            self.least, self.prune, self.best = nnx.Param(jnp.array(7.0)), nn.Prune(), nn.Prune(capacity=5)
            self.pools, self.unused = pools(None, None), nn.MaxPool(2)

        def __call__(self, x):
            x = self.pools(self.prune(x, x.features[:, 0] >= self.least[...]))
            return x.grid.count, self.best(x, x.grid.mask, x.features[:, 0])

    model, run = Model(), nn.auto_jit(forward)
    assert run(model, spaced(10))[0] == 5
    model.least[...] = 0.0
    assert run(model, spaced(10))[0] == 40
    assert (model.best.capacity, model.unused.capacity) == (5, None)


def test_stacked_samples():
    mapped = nnx.vmap(forward, in_axes=(nnx.StateAxes({nnx.RngState: 0, ...: None}), 0), axis_name="samples")
    step = nn.auto_jit(lambda model, optimizer, x: train(model, optimizer, x, nnx.split_rngs(splits=2)(mapped)))
    state = trainer(axis_name="samples")
    assert step(*state, sj.stack([spaced(1), spaced(1)]))[1].count.tolist() == [12, 12]
    assert step(*state, sj.stack([spaced(1), spaced(10)]))[1].count.tolist() == [12, 40]
    assert state[1].step[...] == 2


def test_static_arguments_methods_and_several_models():
    class Pair(nnx.Module):
        def __init__(self):
            self.pools = pools(None)

        @nn.auto_jit(static_argnames="both")
        def __call__(self, x, *, other, both, rows):
            x = self.pools(x.with_features(rows[x.grid.lookup(x.coords)]))
            return other(x) if both == "yes" else x

    pair, other, rows = Pair(), pools(None), np.ones((8, 1))
    assert [pair(spaced(10), other=other, both=both, rows=rows).grid.count for both in ("no", "yes")] == [24, 40]


def test_a_step_that_counts_on_traced_data():
    def step(model, points, gain, size):
        x = sj.voxelize(points, points, float(size))[0]
        return model(x * points * gain.astype("f"))

    assert nn.auto_jit(step, static_argnums=3)(pools(None), np.float32([[0], [0], [9]]), 2, "1").grid.count == 6


def test_an_overflow_in_a_grid_that_is_not_returned_spoils_no_state():
    def gated(model, x):
        return x * sj.broadcast(sj.global_pool(model(x)), x.grid)[:, :1]

    def step(model, optimizer, features, sites):
        return train(model, optimizer, sj.sparse_tensor(features, sites), gated)

    auto, plain, ours, roomy = nn.auto_jit(step), nnx.jit(step), trainer(), trainer(64)
    for x in (spaced(1), spaced(10)):
        assert_close(auto(*ours, x.features, x.coords)[0], plain(*roomy, x.features, x.coords)[0])
    assert ours[1].step[...] == 2 and all(np.isfinite(leaf).all() for leaf in snapshot(*ours))


def test_a_nan_of_the_steps_own_is_kept():
    def step(total, model, x):
        total[...] += x.features.sum()
        return model(x)

    total = nnx.Variable(jnp.zeros(()))
    nn.auto_jit(step)(total, pools(None), spaced(1) * np.nan)
    assert np.isnan(total[...])


def test_a_model_with_its_moving_average_a_grid_of_its_own_and_a_branch():
    class Model(nnx.Module):
        def __init__(self):
            self.sites, self.weight = nnx.data(spaced(1).grid), nnx.Param(jnp.ones(()))
            self.pool, self.rare = nn.MaxPool(3, stride=1), nn.MaxPool(3, stride=1)

    @nn.auto_jit
    def step(model, average, x):
        jax.tree.map(jnp.maximum, model, average)
        return model.pool(x), jax.lax.cond(x.features[0, 0] > 0, lambda: model.rare(x).grid.count, lambda: 0)

    models = Model(), Model()
    assert [step(*models, spaced(gap))[0].grid.count for gap in (1, 10)] == [10, 24]
    assert nn.get_capacities(models[0]) == nn.get_capacities(models[1])


def test_a_stack_that_is_sharded_on_an_explicit_mesh():
    step = nn.auto_jit(nnx.vmap(forward, in_axes=(None, 0)), out_shardings=jax.P("data"))
    x = sj.stack([spaced(1), spaced(10)])
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])):
        x = jax.device_put(x, jax.P("data"))
        assert [each.grid.count for each in sj.unstack(step(pools(None, 1), x))] == [12, 40]
        assert nn.fit_capacities(pools(None), [x], headroom=1).layers[0].capacity == 24


def test_an_overflow_that_is_no_layers_raises():
    run = nn.auto_jit(lambda model, points: model(sj.voxelize(points, points, 1, capacity=1)[0]))
    model = pools(None)
    run(model, np.float32([[0], [0]]))
    with pytest.raises(sj.CapacityError, match="2 rows") as caught:
        run(model, np.float32([[0], [5]]))
    assert caught.value.layer is None


def test_a_layer_that_cannot_grow_is_named():
    model = nn.Sequential(nn.UpsamplingNearest(2**27))
    with pytest.raises(sj.CapacityError, match=r"layers\.0") as caught:
        nn.auto_jit(forward)(model, sj.sparse_tensor(np.ones((9, 1), "f"), np.arange(-4, 5)[:, None]))
    assert caught.value.layer == "layers.0"


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("outside jit", lambda: nnx.jit(nn.auto_jit(forward))(pools(30), spaced(1))),
        ("as an argument", lambda: nn.auto_jit(pools(None))),
        ("step must", lambda: nn.auto_jit(3)),
        ("static_args", lambda: nn.auto_jit(forward, static_args=1)),
    ],
)
def test_refusals(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "run",
    [
        lambda norm, x: jax.vmap(norm)(x),
        nnx.vmap(forward, in_axes=(None, 0)),
        nnx.vmap(nnx.jit(nnx.grad(lambda norm, x: norm(x).features.sum())), in_axes=(None, 0)),
    ],
)
def test_a_training_norm_under_vmap_needs_an_axis_name(run):
    norm, x = nn.BatchNorm(1, rngs=nnx.Rngs(0)), sj.stack([spaced(1), spaced(2)])
    with pytest.raises(ValueError, match=r"no axis_name.*convert_sync_batchnorm"):
        run(norm, x)
    norm.eval()
    run(norm, x)


def test_a_norm_with_mapped_statistics_needs_none():
    norms = nnx.vmap(lambda _: nn.BatchNorm(1, momentum=0, rngs=nnx.Rngs(0)))(np.arange(2))
    nnx.vmap(forward)(norms, sj.stack([spaced(1), 2 * spaced(1)]))
    assert norms.mean[...].tolist() == [[3.5], [7]]


def test_an_overflow_that_reaches_no_returned_grid():
    model = models.UNet(1, 3, widths=(2, 2), blocks=1, ndim=1, rngs=nnx.Rngs(1))
    model.eval()

    def predict(model, x):
        logits = model(x).features
        return sj.prune(x, logits[:, 0] > -9).grid.count, (logits - logits.mean(0)).argmax(1), x.grid

    step, plain = nn.auto_jit(predict), nnx.jit(predict)
    expected = [plain(model, spaced(gap, 16))[1] for gap in (1, 5)]
    for gap, classes in zip((1, 5), expected, strict=True):
        rows, found, _ = step(model, spaced(gap, 16))
        assert rows == 16 and found.tolist() == classes.tolist() and classes.any()


def test_a_side_branch_under_apply_if_finite():
    def state(capacity):
        model = nn.SparseConv1d(1, 1, capacity=capacity, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.apply_if_finite(optax.sgd(0.01), 9), wrt=nnx.Param)

    def step(model, optimizer, x):
        def gated(model, x):
            kept = sj.prune(x, x.features[:, 0] > 3, capacity=4)
            return x * sj.broadcast(sj.global_pool(model(kept)), x.grid)

        return train(model, optimizer, x, gated)[0]

    auto, plain, ours, roomy = nn.auto_jit(step), nnx.jit(step), state(None), state(64)
    for gap in (1, 10, 10):
        assert_close(auto(*ours, spaced(gap)), plain(*roomy, spaced(gap)))
    assert_close(ours[0].kernel[...], roomy[0].kernel[...])
    before = snapshot(*ours)
    with pytest.raises(sj.CapacityError, match="8 rows are needed, but capacity is 4"):
        auto(*ours, spaced(1) + 9)
    jax.tree.map(assert_equal, snapshot(*ours), before)


@pytest.mark.parametrize("capacity", [3, None])
def test_a_prune_that_chooses_its_rows_is_left_alone(capacity):
    @nn.auto_jit
    def step(best, plain, x):
        return best(x, x.grid.mask, x.features[:, 0]).grid.count, plain(x, x.features[:, 0] > 5).grid.count

    best, plain = nn.Prune(capacity=capacity), nn.Prune()
    assert [step(best, plain, spaced(1, 40)) for _ in range(2)] == [(capacity or 40, 34)] * 2
    assert best.capacity == capacity


def test_what_one_step_fitted_does_not_choose_rows_in_another():
    layer, x = nn.Prune(), spaced(1, 40)
    nn.auto_jit(lambda layer, x: layer(x, x.features[:, 0] > 35))(layer, x)
    best = nnx.jit(lambda layer, x: layer(x, x.grid.mask, x.features[:, 0]).grid.count)
    layers = layer, pickle.loads(pickle.dumps(layer)), nn.Prune(capacity=layer.capacity)
    assert layer.capacity == 0.125 and [best(each, x) for each in layers] == [40, 40, 5]


def test_every_step_on_a_model_is_tight_and_the_model_serves_them_all():
    model = pools(*[None] * 4)
    for step in (nn.auto_jit(forward), nn.auto_jit(forward)):
        for x in (spaced(1, 1), spaced(1, 64, 96)):
            grid = step(model, x).grid
            assert grid.count == x.grid.count + 8 and grid.capacity <= 1.6 * grid.count
    restored = nn.set_capacities(pools(*[None] * 4), json.loads(json.dumps(nn.get_capacities(model))))
    assert [nnx.jit(forward)(restored, spaced(1, rows)).grid.count for rows in (1, 64)] == [9, 72]
    assert jax.tree.structure(pickle.loads(pickle.dumps(model))) == jax.tree.structure(restored)


def test_restored_shares_do_not_compound_and_yield_to_a_steps_capacities():
    model, step, x = pools(*[None] * 4), nn.auto_jit(forward), spaced(1, 32, 48)
    rows = step(model, x).grid.capacity
    restored = pickle.loads(pickle.dumps(model))
    assert nn.auto_jit(forward)(restored, x).grid.capacity == rows == 50
    first_level = nn.auto_jit(lambda model, x: model.layers[0](x).grid)
    assert first_level(restored, x).capacity == 64  # its own share of the input, 1.329
    assert nn.auto_jit(first_level.__wrapped__, capacities=step.capacities)(restored, x).capacity == 43


def test_a_call_with_room_can_still_raise_a_layers_share():
    model, step = pools(None), nn.auto_jit(forward)
    with compilations() as names:
        step(model, spaced(1, 16))
        step(model, spaced(10, 4, 16))
    assert names.count("jit(forward)") == 1 and model.layers[0].capacity == 3.0


def test_refit_also_shrinks_what_the_layers_hold():
    model, step = pools(None, 20), nn.auto_jit(forward)
    step(model, spaced(10))
    assert list(nn.get_capacities(model).values()) == [3.0, 50]
    step.refit()
    assert step(model, spaced(1)).grid.capacity == 20 and list(nn.get_capacities(model).values()) == [1.563, 20]


def test_a_capacity_that_the_step_sets_is_a_limit():
    class Stubborn(nn.SparseModule):
        def __init__(self):
            self.pool = nn.MaxPool(3, stride=1)

        def __call__(self, x):
            self.pool.capacity = 12
            return self.pool(x)

    model, step = Stubborn(), nn.auto_jit(forward)
    assert step(model, spaced(1)).grid.capacity == model.pool.capacity == 12
    with pytest.raises(sj.CapacityError, match="24 rows are needed, but capacity is 12"):
        step(model, spaced(10))


def test_models_that_are_closed_over_or_viewed_and_subclasses_grow_too():
    class Spread(nn.MaxPool):
        def __call__(self, x):
            return sj.conv_plan(x.grid, 3, capacity=self.capacity).out_grid

    closed, own, x = pools(9), Spread(3), spaced(1)
    step = nn.auto_jit(lambda own, y: (own(closed(y)).count, closed(x).grid.count))
    assert [step(own, spaced(gap)) for gap in (1, 10)] == [(12, 10), (40, 10)]
    assert (closed.layers[0].capacity, own.capacity) == (9, 2.084)


def test_a_step_may_change_a_models_structure_and_return_modules():
    class Model(nnx.Module):
        def __init__(self):
            self.pool, self.mode, self.widths = nn.MaxPool(3, stride=1), "new", [1, 2]

    @nn.auto_jit
    def step(model, x):
        model.mode = "used"
        model.count = nnx.Intermediate(model.pool(x).grid.count)
        return model, nnx.clone(model.pool)

    model = Model()
    pool = model.pool
    with pytest.raises(sj.GridError):
        step(model, jax.jit(spaced)(0))
    assert model.mode == "new" and not hasattr(model, "count")
    for gap in (10, 1):
        same, copy = step(model, spaced(gap))
    assert same is model and model.pool is pool and (pool.capacity, copy.capacity) == (3.0, 3.0)
    assert model.mode == "used" and model.count[...] == 10


def test_new_modules_that_a_step_returns_match_the_model():
    model, x = nn.SparseConv1d(1, 1, rngs=nnx.Rngs(0)), spaced(10)
    gradients = nn.auto_jit(jax.grad(lambda model, x: model(x).features.sum()))(model, x)
    updated = jax.tree.map(jnp.subtract, model, gradients)
    assert updated.capacity == 3.0 and gradients.bias[...] == 24


def test_a_variable_that_the_step_replaces_is_left_as_it_was():
    @nn.auto_jit
    def step(model):
        model.bias = nnx.Param(model.bias[...] + 1)

    model = nn.BatchNorm(1, rngs=nnx.Rngs(0))
    old = model.bias
    step(model)
    assert (old[...], model.bias[...]) == (0, 1)


def test_cached_partial():
    state = trainer()
    step = nnx.cached_partial(nn.auto_jit(train), *state)
    assert [step(spaced(gap))[1].count for gap in (1, 10)] == [12, 40] and state[1].step[...] == 2


def test_flaxs_own_shardings():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    whole, split = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    step = nn.auto_jit(nnx.vmap(forward, in_axes=(None, 0)), in_shardings=(nnx.StateSharding({...: whole}), split))
    counts = step(nn.SparseConv1d(1, 1, rngs=nnx.Rngs(0)), sj.stack([spaced(1), spaced(10)])).grid.count
    assert counts.tolist() == [10, 24] and counts.sharding.device_set == set(mesh.devices)


def test_threads_share_a_step_and_a_model():
    model = nn.Sequential(nn.SparseConv1d(1, 1, rngs=nnx.Rngs(0)), nn.MaxPool(3, stride=1))
    step, cases = nn.auto_jit(forward), [(gap, rows) for gap in (1, 10) for rows in (8, 12)]
    inputs = [spaced(*case) for case in cases] * 150
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda x: int(step(model, x).grid.count), inputs))
    assert counts == [12, 16, 40, 60] * 150
    assert nnx.jit(forward)(model, spaced(10, 12)).grid.count == 60
