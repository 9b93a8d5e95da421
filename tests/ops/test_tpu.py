"""Programs lower for a TPU, which needs none. Nothing here compiles or runs one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.lowering import assert_lowers_for_tpu, unfit_for_tpu
from support.operations import MASK, OPERATIONS, SITES, passes

POINTS, WIDTH, CLASSES = 500, 16, 3


def loss(parameters, points, features, batch, labels):
    def unit(name, x, plan):
        kernel = parameters[name].astype(x.features.dtype)
        return sj.SparseTensor(sj.conv(x.features, kernel, plan), plan.out_grid)

    x, rows = sj.voxelize(points, features, 0.1, batch=batch, batch_size=2)
    x, *statistics = sj.batch_norm(unit("stem", x, sj.submanifold_plan(x.grid, 3)), scale=parameters["scale"])
    down = sj.conv_plan(x.grid, 3, stride=2, padding=1, capacity=2.0)
    pooled = sj.max_pool(x.features, down) + sj.avg_pool(x.features, down)
    coarse = sj.group_norm(unit("down", x, down) + pooled, 4, activation="relu")
    heads = coarse.features.reshape(-1, 2, WIDTH // 2)
    for groups in (sj.patch_groups(coarse.grid, 32, order="hilbert"), sj.window_groups(coarse.grid, 4)):
        heads = sj.attention(heads, heads, heads, groups)
    x = x + unit("up", coarse.with_features(heads.reshape(-1, WIDTH)), down.inverse())
    x = x + sj.broadcast(sj.global_pool(x), x.grid)
    logits = x.gather(rows).astype(jnp.float32) @ parameters["head"]
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).mean(), (statistics, x.grid)


def step(parameters, *inputs):
    (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(parameters, *inputs)
    return jax.tree.map(lambda parameter, gradient: parameter - 0.1 * gradient, parameters, gradients), value, state


def test_a_training_step():
    kernel, integers = np.ones((3, 3, 3, WIDTH, WIDTH), "f"), np.zeros(POINTS, np.int32)
    parameters = {"stem": kernel[..., :4, :], "down": kernel, "up": kernel}
    parameters |= {"scale": np.ones(WIDTH, "f"), "head": np.ones((WIDTH, CLASSES), "f")}
    points, features = np.ones((POINTS, 3), "f"), np.ones((POINTS, 4), jnp.bfloat16)
    assert_lowers_for_tpu(step, parameters, points, features, integers, integers)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_and_its_gradient(name):
    assert not unfit_for_tpu(functools.partial(passes, OPERATIONS[name]), np.ones((8, 2), "f"), SITES, MASK)


def test_integer_points_are_divided_in_float64():
    """Float32 would put some in the wrong voxel. The manual names this exception."""
    assert "f64" in unfit_for_tpu(lambda points: sj.voxelize(points, np.ones((8, 1), "f"), 3), SITES.astype(np.int32))


def test_a_custom_call_would_be_seen():
    assert unfit_for_tpu(jax.ffi.ffi_call("handler", jax.ShapeDtypeStruct((), "f")), 1.0) == {"handler"}
