"""Layers that run as one kernel give what they would give one by one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from support.lowering import lower_for_cuda
from support.norms import check_measured_conv, padded_grid
from support.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture(scope="module")
def x():
    rng = np.random.default_rng(0)
    return sj.SparseTensor(jnp.asarray(normal(rng, 90, 4)), padded_grid(rng))


def seasoned(model):
    """With statistics and parameters that are far from those that it starts with."""
    rng = np.random.default_rng(1)
    nnx.update(model, jax.tree.map(lambda a: a + rng.random(a.shape, np.float32) / 2, nnx.state(model)))
    return model


def conv_and_norm(kind=nn.SubMConv2d, norm=nn.BatchNorm, **options):
    return kind(4, 4, 3, **options, rngs=nnx.Rngs(0)), norm(4, rngs=nnx.Rngs(0))


def one_by_one(layers, x):
    """A tensor that is made anew cannot be fused with what wrote its features."""
    for layer in layers:
        y = layer(x) if isinstance(layer, nn.SparseModule) else x.with_features(layer(x.features))
        x = sj.SparseTensor(y.features, y.grid, y.plans)
    return x


def compiled(function, model, x):
    graph, state = nnx.split(model)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(lambda state, x: function(nnx.merge(graph, state, copy=True), x)).lower(state, x).compile()


def passes(function, model, x):
    """The native calls that write rows, in order."""
    return re.findall(r'custom_call_target="sparsejax_(conv|normalise)"', compiled(function, model, x).as_text())


def row_writers(function, model, x):
    """Every step of the compiled program that writes an array like the features, be it a native call or XLA's own."""
    program, (rows, channels) = compiled(function, model, x).as_text().split("\nENTRY ")[1], x.shape
    steps = re.findall(rf'= f32\[{rows},{channels}\]\S* ([\w-]+)\((?:.*_target="sparsejax_(\w+)")?', program)
    return [native or kind for kind, native in steps if kind != "parameter"]


def forward(model, x):
    return model(x).features


def with_gradients(call, model, x):
    def loss(model, features):
        out = call(model, x.with_features(features))
        return jnp.sin(out).sum(), out

    return nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(nnx.clone(model), x.features)


def assert_same_passes(ours, plain, model, x):
    jax.tree.map(assert_close, with_gradients(ours, model, x), with_gradients(plain, model, x))


def apart(model, x):
    return one_by_one(model.layers, x).features


@pytest.mark.parametrize(
    ("kind", "options", "activation"),
    [(nn.SubMConv2d, {}, nnx.relu), (nn.SparseConv2d, {"capacity": 600, "groups": 2}, nnx.hard_swish)],
)
def test_sequential_folds_a_frozen_norm_into_its_convolution(x, kind, options, activation):
    model = seasoned(nn.Sequential(*conv_and_norm(kind, **options), activation))
    assert passes(forward, model, x) == ["conv", "normalise"]
    assert passes(lambda model, x: model(x, use_running_average=True).features, model, x) == ["conv"]
    model.eval()
    assert passes(forward, model, x) == ["conv"]
    assert_close(model(x).features, apart(model, x))
    assert_same_passes(forward, apart, model, x)


@pytest.mark.parametrize(("kind", "groups", "mean"), [("small", 1, 0), ("strided", 2, 9999)])
def test_a_convolution_takes_the_moments_of_its_result(backend, rng, plans, kind, groups, mean):
    with sj.gpu_tiles(splits=1):
        check_measured_conv(rng, plans[kind], 6, 20, groups, mean=mean)


@pytest.mark.parametrize(("splits", "launches"), [(1, False), (2, True)])
def test_on_a_gpu_a_norm_that_trains_leaves_its_moments_to_whole_tiles(x, splits, launches):
    graph, state = nnx.split(nn.Sequential(*conv_and_norm(), nnx.relu))
    with sj.gpu_tiles(splits=splits):
        text = lower_for_cuda(lambda state, x: forward(nnx.merge(graph, state, copy=True), x), state, x)
    assert "sparsejax_join_moments" in text and ("sparsejax_moments" in text) == launches


@pytest.mark.slow
def test_sequential_trains_as_its_layers_do_one_by_one(backend, x):
    model = seasoned(nn.Sequential(*conv_and_norm(nn.SparseConv2d, capacity=600, use_bias=False), nnx.relu))
    with sj.gpu_tiles(splits=1):
        assert_same_passes(forward, apart, model, x)
        other = nnx.clone(model)
        assert_close(forward(model, x), apart(other, x))
    jax.tree.map(assert_close, nnx.state(model, nnx.BatchStat), nnx.state(other, nnx.BatchStat))


def test_it_does_so_in_forward_mode_and_over_a_mapped_axis(x):
    model = seasoned(nn.Sequential(*conv_and_norm(norm=functools.partial(nn.SyncBatchNorm, axis_name="copies"))))
    graph, state = nnx.split(model)

    def changes(call):
        def run(features):
            return call(nnx.merge(graph, state, copy=True), x.with_features(features))

        copies = jnp.stack([x.features, 3 + 2 * x.features])
        with sj.forward_mode():
            return jax.jvp(jax.vmap(run, axis_name="copies"), (copies,), (jnp.cos(copies),))

    jax.tree.map(assert_close, changes(forward), changes(apart))


def test_a_convolution_from_no_rows_has_the_moments_of_its_bias(rng):
    nothing, sites = sj.make_grid(np.zeros((0, 1), int)), sj.make_grid([[0], [4]], capacity=3)
    check_measured_conv(rng, sj.conv_plan(nothing, 3, out_grid=sites), 2, 3)


def test_a_subclass_with_its_own_call_is_not_folded(x):
    class Doubled(nn.BatchNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = seasoned(nn.Sequential(*conv_and_norm(norm=Doubled), nnx.relu))
    model.eval()
    plain = seasoned(nn.Sequential(*conv_and_norm(), nnx.relu))
    plain.eval()
    assert_close(model(x).features, 2 * plain(x).features)


def test_sequential_does_not_hand_every_norm_one_residual(x):
    with pytest.raises(TypeError, match="no layer of this Sequential takes the argument 'residual'"):
        nn.Sequential(*conv_and_norm())(x, residual=x)


def test_a_block_written_a_step_at_a_time_takes_one_pass_for_its_end(x):
    def block(model, x):
        return (x + model(x)).map(nnx.relu).features

    def plain(model, x):
        return nnx.relu(jnp.where(x.grid.mask[:, None], x.features, 0) + apart(model, x))

    model = seasoned(nn.Sequential(*conv_and_norm(use_bias=False)))
    assert row_writers(block, model, x) == ["conv", "normalise"]
    assert len(row_writers(plain, model, x)) > 2
    assert_same_passes(block, plain, model, x)


def test_a_result_that_is_finished_further_can_still_be_used_as_it_was(x):
    def both(model, x):
        y = model(x)
        return sj.concat([y, y.map(nnx.relu), (y.map(nnx.relu) + y + y).map(nnx.hard_swish)]).features

    def plain(model, x):
        y = apart(model, x)
        return jnp.concatenate([y, nnx.relu(y), nnx.hard_swish(nnx.relu(y) + y + y)], 1)

    assert_same_passes(both, plain, seasoned(nn.Sequential(*conv_and_norm(use_bias=False))), x)


def test_a_unet_in_evaluation_runs_no_norm(x):
    model = seasoned(models.UNet(4, 3, widths=(4, 8), blocks=1, ndim=2, rngs=nnx.Rngs(0)))
    model.eval()
    assert set(passes(forward, model, x)) == {"conv"}


def stack_of(layers):
    return seasoned(
        nn.Sequential(*(each for _ in range(layers) for each in (*conv_and_norm(use_bias=False), nnx.relu)))
    )


def test_the_backward_pass_keeps_one_array_for_each_layer():
    coords = np.argwhere(np.ones((100, 100)))
    x = sj.sparse_tensor(np.ones((len(coords), 4), np.float32), coords)
    gradient = nnx.grad(lambda model, x: jnp.sin(forward(model, x)).sum())
    few, many = (compiled(gradient, stack_of(layers), x).memory_analysis().temp_size_in_bytes for layers in (3, 7))
    assert many - few < 1.1 * 4 * x.features.nbytes


def test_inputs_that_are_written_again_give_the_same_first_and_second_derivatives(x):
    def penalty(call):
        def squared_slopes(model, x):
            slopes = nnx.grad(lambda model: jnp.sin(call(model, x)).sum())(model)
            return sum(jnp.square(each).sum() for each in jax.tree.leaves(slopes)) / 999

        return squared_slopes

    assert_same_passes(forward, apart, stack_of(2), x)
    assert_same_passes(penalty(forward), penalty(apart), stack_of(2), x)
