"""The Linen modules, against NNX layers with the same parameters."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import sparsejax as sj
from sparsejax import linen, nn
from support.oracle import assert_close, assert_equal, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def x():
    return sj.sparse_tensor(normal(np.random.default_rng(0), 4, 3), [[0], [1], [9], [20]], capacity=6)


class Net(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x, train):
        x = linen.SubMConv(4, use_bias=False, name="first")(x)
        x = linen.BatchNorm(not train, momentum=0.5, name="norm")(x).map(jnp.tanh)
        y = linen.SparseConv(4, 3, stride=2, groups=2, indice_key=0, name="down")(x)
        x = x + linen.SparseInverseConv(4, 3, indice_key=0, name="back")(linen.GroupNorm(2, name="groups")(y))
        x = linen.MaxPool(3, stride=2)(linen.SparseConvTranspose(2, 2, stride=2, name="up")(x))
        return linen.UpsamplingNearest(2)(linen.AvgPool(2, count_inactive=True)(x))


class Twin(nnx.Module):
    def __init__(self, rngs):
        self.first, self.norm = nn.SubMConv1d(3, 4, use_bias=False, rngs=rngs), nn.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.down = nn.SparseConv1d(4, 4, 3, stride=2, groups=2, indice_key=0, rngs=rngs)
        self.groups, self.back = nn.GroupNorm(4, 2, rngs=rngs), nn.SparseInverseConv1d(4, 4, 3, indice_key=0, rngs=rngs)
        self.up = nn.SparseConvTranspose1d(4, 2, 2, stride=2, rngs=rngs)
        self.pools = nn.Sequential(nn.MaxPool(3, stride=2), nn.AvgPool(2, count_inactive=True), nn.UpsamplingNearest(2))

    def __call__(self, x):
        x = self.norm(self.first(x)).map(jnp.tanh)
        return self.pools(self.up(x + self.back(self.groups(self.down(x)))))


def loss_of(out):
    return jnp.square(out.features - 1).mean(where=out.grid.mask[:, None])


@pytest.fixture(scope="module")
def trained_in_nnx(x):
    @nn.auto_jit
    def step(model, optimizer, x):
        (loss, out), gradients = nnx.value_and_grad(lambda model: (loss_of(out := model(x)), out), has_aux=True)(model)
        optimizer.update(model, gradients)
        return loss, out

    with jax.numpy_dtype_promotion("standard"):
        model = Twin(nnx.Rngs(0))
        params, optimizer = (
            nnx.to_pure_dict(nnx.state(model, nnx.Param)),
            nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param),
        )
        return params, np.array([step(model, optimizer, x)[0] for _ in range(3)]), model


@pytest.mark.parametrize("module", [Net(), linen.wrap(Twin)], ids=["modules", "wrap"])
def test_training_gives_the_losses_of_nnx(x, trained_in_nnx, module):
    params, expected, model = trained_in_nnx
    variables = module.init(KEY, x, train=True)
    assert jax.tree.map(jnp.shape, variables["params"]) == jax.tree.map(jnp.shape, params)
    assert set(variables) == {"params", "batch_stats"} and not variables["batch_stats"]["norm"]["mean"].any()
    others = linen.fit_capacities(module, variables, [x], relative=True, train=True)

    @jax.jit
    def step(state, others, x):
        def loss(params):
            out, changed = state.apply_fn(others | {"params": params}, x, train=True, mutable="batch_stats")
            return loss_of(out), changed

        (value, changed), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        return value, state.apply_gradients(grads=gradients), others | changed

    state = TrainState.create(apply_fn=module.apply, params=params, tx=optax.sgd(0.1)).replace(step=jnp.int32(0))
    for wanted in expected:
        loss, state, others = step(state, others, x)
        assert_close(loss, wanted)
    assert_close(others["batch_stats"]["norm"]["var"], model.norm.var[...])
    evaluated = module.apply(others | {"params": state.params}, x, train=False)
    assert_close(loss_of(evaluated), loss_of(nnx.view(model, use_running_average=True)(x)))


class Block(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x, _=None):
        spread = linen.BatchNorm(True)(linen.SparseConv(3, indice_key="a")(x))
        return x.with_features(linen.SparseInverseConv(3, indice_key="a")(spread).features), spread.grid.count


SHARED = {"params": None, "batch_stats": None, "capacities": None}


@pytest.mark.parametrize(
    ("lifted", "stacks"),
    [
        (flax.linen.remat(Block), False),
        (flax.linen.jit(Block), False),
        (flax.linen.vmap(Block, variable_axes=SHARED, split_rngs={"params": False}), True),
        (flax.linen.scan(Block, variable_axes=dict.fromkeys(SHARED, 0), split_rngs={"params": True}, length=2), False),
    ],
    ids=["remat", "jit", "vmap", "scan"],
)
def test_lifted_transformations(x, lifted, stacks):
    class Outer(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            return lifted(name="block")(x, None)

    x = sj.stack([x, x]) if stacks else x
    variables = Outer().init(KEY, x)
    assert np.all(sj.auto_jit(Outer().apply)(variables, x)[1] == 10)
    for headroom, entry in ((2, "capacity=20"), (1, "capacity=10")):
        variables = linen.fit_capacities(Outer(), variables, [x], headroom=headroom)
        assert variables["capacities"] == {"block": {"SparseConv_0": {entry: None}}}
    out, count = jax.jit(Outer().apply)(variables, x)
    assert np.all(count == 10) and np.isfinite(out.features).all()


def test_tabulate(x):
    for module in (Net(), linen.wrap(Twin)):
        table = module.tabulate(KEY, x, train=True, console_kwargs={"width": 400, "force_terminal": False})
        assert "float32[3,3,4]" in table


def test_checkpoints_keep_the_capacities(x, tmp_path):
    layer = linen.wrap(lambda rngs: nn.Sequential(nn.SparseConv1d(3, 2, rngs=rngs)))
    variables = linen.fit_capacities(layer, layer.init(KEY, x, train=False), [x], train=False)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", variables)
        checkpointer.wait_until_finished()
        copies = [
            checkpointer.restore(tmp_path / "saved"),
            serialization.msgpack_restore(serialization.to_bytes(variables)),
        ]
    run = jax.jit(lambda variables, x: layer.apply(variables, x, train=False).features)
    for restored in copies:
        assert_equal(run(restored, x), run(variables, x))


def test_dropout_needs_a_key_in_training(x):
    module = linen.wrap(lambda rngs: nn.Sequential(nnx.Dropout(0.5, rngs=rngs)))
    variables = module.init(KEY, x, train=True)
    first, second = (module.apply(variables, x, train=True, rngs={"dropout": jax.random.key(seed)}) for seed in (1, 2))
    assert (first.features != second.features).any()
    assert_equal(module.apply(variables, x, train=False).features, x.features)
    with pytest.raises(ValueError, match="rngs="):
        module.apply(variables, x, train=True)


def test_wrap_keeps_an_array_that_is_a_plain_attribute(x):
    class Random(nnx.Module):
        def __init__(self, rngs):
            self.gain = jax.random.normal(rngs.params(), (3,))

        def __call__(self, x):
            return x * self.gain

    out, variables = linen.wrap(Random).init_with_output(KEY, x, train=False)
    assert_equal(jax.jit(lambda x: linen.wrap(Random).apply(variables, x, train=False))(x).features, out.features)


def test_a_training_norm_under_vmap(x):
    def run(norm):
        variables = norm.init(KEY, x)
        mapped = jax.vmap(lambda x: norm.apply(variables, x, mutable="batch_stats")[1], out_axes=None, axis_name="b")
        return mapped(sj.stack([x, 3 * x]))["batch_stats"]["mean"]

    assert_close(run(linen.BatchNorm(False, momentum=0, axis_name="b")), 2 * x.features[:4].mean(0))
    with pytest.raises(ValueError, match="no axis_name"):
        run(linen.BatchNorm(False))


def test_pools_have_no_variables(x):
    assert linen.wrap(nn.AvgPool, 2).apply({}, x, train=False).grid.count == 3
    assert_close(linen.GlobalPool("sum").apply({}, x), x.features.sum(0)[None])


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("use_running_average", lambda x: linen.BatchNorm().init(KEY, x)),
        ("batch_stats", lambda x: linen.BatchNorm(False).apply(linen.BatchNorm(False).init(KEY, x), x)),
        (
            "batch_stats",
            lambda x: (norm := linen.wrap(nn.BatchNorm, 3)).apply(norm.init(KEY, x, train=True), x, train=True),
        ),
        ("train", lambda x: linen.wrap(Twin).init(KEY, x)),
        ("has no kernel|has no bias", lambda x: linen.wrap(nn.SubMConv1d, 3, 2).apply({}, x, train=False)),
        ("nnx_class", lambda x: linen.wrap(nn.MaxPool(2))),
        ("features", lambda x: linen.SubMConv(0).init(KEY, x)),
        ("x must", lambda x: linen.SubMConv(1).init(KEY, x.features)),
        ("module", lambda x: linen.fit_capacities(nn.MaxPool(2), {}, [x])),
    ],
)
def test_refusals(x, message, call):
    with pytest.raises((TypeError, ValueError, flax.errors.FlaxError), match=message):
        call(x)
