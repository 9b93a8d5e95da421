"""Flax's own layers on a tensor's rows: they keep their state, and those that would count the padding are refused."""

import equinox as eqx
import flax.linen
import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from support.checks import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("standard_promotion")
FEATURES = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
KEY = jax.random.key(0)


@pytest.fixture
def x():
    return sj.sparse_tensor(FEATURES, np.arange(48).reshape(16, 3), capacity=64)


def centred(f):
    return f - f.mean(0)


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.PReLU(), nnx.gelu),
        lambda rngs: nnx.Sequential(nnx.RMSNorm(4, rngs=rngs), nnx.GroupNorm(4, 2, rngs=rngs)),
        lambda rngs: nnx.BatchNorm(4, use_running_average=True, rngs=rngs),
        lambda rngs: nnx.Sequential(nnx.Conv(4, 4, 1, rngs=rngs), nnx.LoRALinear(4, 2, lora_rank=1, rngs=rngs)),
        lambda rngs: jax.vmap(eqx.nn.Sequential([eqx.nn.MLP(4, 4, 8, 1, key=rngs()), eqx.nn.LayerNorm(4)])),
    ],
    ids=["mlp", "norms", "frozen norm", "window of 1", "equinox"],
)
def test_layers_of_each_row_run(x, build):
    layer = build(nnx.Rngs(0))
    assert_close(jax.jit(lambda x: x.map(layer))(x).features[:16], jax.jit(lambda f: layer(f))(FEATURES))


@pytest.mark.parametrize("wrap", [lambda function: function, nnx.jit], ids=["eager", "jit"])
def test_a_dropout_draws_one_key_for_each_call(x, wrap):
    ours, theirs = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    run = wrap(lambda layer, x: x.map(lambda f: layer(f)))
    for _ in range(2):
        assert_equal(run(ours, x).features, theirs(x.features))


def test_linen_makes_each_parameter_once_and_may_keep_what_it_saw(x):
    class Net(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            return x.map(lambda f: flax.linen.Dropout(0.5, deterministic=False)(flax.linen.Dense(3)(f)))

    variables = Net().init(KEY, x)
    assert list(variables["params"]) == ["Dense_0"]
    kept = Net().apply(variables, x, rngs={"dropout": KEY}, capture_intermediates=True)[1]["intermediates"]
    assert_close(kept["Dense_0"]["__call__"][0][:16], FEATURES @ variables["params"]["Dense_0"]["kernel"])


def test_flaxs_batch_norm_is_refused_before_it_learns_anything(x):
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"sparsejax\.nn\.BatchNorm"):
        x.map(norm)
    assert not norm.mean[...].any()


def with_drop_path(x, layer):
    block = models.TransformerBlock(4, 1, rngs=nnx.Rngs(0))
    block.drop_path = layer
    return block(x, sj.sample_groups(x.grid))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (r"layers\[1\] \(centred\)", lambda x, rngs: nn.Sequential(nnx.relu, centred)(x)),
        (r"layers\[0\] \(Conv\)", lambda x, rngs: nn.Sequential(nnx.Conv(4, 4, 3, rngs=rngs))(x)),
        ("fn", lambda x, rngs: x.map(nnx.MultiHeadAttention(1, 4, decode=False, rngs=rngs))),
        ("activation", lambda x, rngs: nn.BatchNorm(4, rngs=rngs)(x, activation=centred)),
        (
            "activation",
            lambda x, rngs: nn.PointConv(4, 2, activation=centred, rngs=rngs)(x.features, x.coords, x.coords, 1),
        ),
        ("fn", lambda x, rngs: with_drop_path(x, centred)),
    ],
)
def test_every_way_to_pass_a_function_is_checked(x, name, call):
    with pytest.raises(ValueError, match=f"^{name} must treat each row alone"):
        nnx.eval_shape(lambda: call(x, nnx.Rngs(0)))


def test_after_a_global_pool_the_rows_are_samples_and_may_mix(x):
    assert_close(nn.Sequential(nn.GlobalPool(), centred)(x), np.zeros((1, 4), np.float32))
