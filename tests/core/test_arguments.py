"""Bad input gets an error that names the argument."""

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import channel, column, taps

SITES, FEATURES, KERNEL = column([0, 1]), channel([1, 2]), taps([1, 2, 3])

CALLS = [
    ("coords", lambda x, plan: sj.make_grid(np.zeros(3, int))),
    ("coords", lambda x, plan: sj.make_grid(np.zeros((1, 5), int))),
    ("coords", lambda x, plan: sj.make_grid([[0], [1, 2]])),
    ("coords", lambda x, plan: sj.make_grid(None)),
    ("coords", lambda x, plan: x.grid.lookup([[0, 0]])),
    ("batch", lambda x, plan: sj.make_grid(SITES, [0])),
    ("batch", lambda x, plan: sj.make_grid(SITES, [0.0, 0.0])),
    ("batch_size", lambda x, plan: sj.make_grid(SITES, batch_size=0)),
    ("batch_size", lambda x, plan: jax.jit(lambda n: sj.make_grid(SITES, batch_size=n))(2)),
    ("spatial_shape", lambda x, plan: sj.make_grid(SITES, spatial_shape=(4, 4))),
    ("spatial_shape", lambda x, plan: x.to_dense()),
    ("spatial_shape", lambda x, plan: sj.conv_plan(sj.make_grid(SITES, spatial_shape=(2,)), 3)),
    ("mask", lambda x, plan: sj.make_grid(SITES, mask=[1, 0])),
    ("capacity", lambda x, plan: sj.make_grid(SITES, capacity=2.0)),
    ("capacity", lambda x, plan: sj.conv_plan(x.grid, 3, capacity=-1)),
    ("grid", lambda x, plan: sj.submanifold_plan(x, 3)),
    ("grid", lambda x, plan: sj.submanifold_plan(jax.vmap(sj.make_grid)(SITES[None]), 3)),
    ("kernel_size", lambda x, plan: sj.submanifold_plan(x.grid, (3, 3))),
    ("kernel_size", lambda x, plan: sj.submanifold_plan(x.grid, True)),
    ("stride", lambda x, plan: sj.conv_plan(x.grid, 3, stride=0)),
    ("padding", lambda x, plan: sj.conv_plan(x.grid, 3, padding=-1)),
    ("padding", lambda x, plan: sj.conv_plan(x.grid, 3, padding="SAME")),
    ("dilation", lambda x, plan: sj.conv_plan(x.grid, 3, dilation=2**28)),
    ("output_padding", lambda x, plan: sj.conv_transpose_plan(x.grid, 3, output_padding=-1)),
    ("out_grid", lambda x, plan: sj.conv_plan(x.grid, 3, out_grid=sj.make_grid([[0, 0]]))),
    ("out_grid", lambda x, plan: sj.conv_plan(x.grid, 3, out_grid=sj.make_grid(SITES, batch_size=2))),
    ("features", lambda x, plan: sj.sparse_tensor(FEATURES[:1], SITES)),
    ("features", lambda x, plan: x.with_features(np.ones(2))),
    ("features", lambda x, plan: sj.conv(SITES, KERNEL, plan)),
    ("features", lambda x, plan: sj.conv(x, KERNEL, plan)),
    ("features", lambda x, plan: sj.conv(FEATURES[:1], KERNEL, plan)),
    ("kernel", lambda x, plan: sj.conv(FEATURES, KERNEL[:2], plan)),
    ("kernel", lambda x, plan: sj.conv(FEATURES, np.ones((3, 2, 1)), plan)),
    ("bias", lambda x, plan: sj.conv(FEATURES, KERNEL, plan, bias=np.ones(2))),
    ("plan", lambda x, plan: sj.conv(FEATURES, KERNEL, x.grid)),
    ("cotangent", lambda x, plan: sj.conv_kernel_grad(FEATURES, FEATURES[:1], plan)),
    ("plans", lambda x, plan: x.with_plans({"a": x.grid})),
    ("rows", lambda x, plan: x.gather([2])),
    ("tensors", lambda x, plan: sj.concat([])),
    ("features", lambda x, plan: x + sj.concat([x, x])),
    ("capacity", lambda x, plan: x + sj.sparse_tensor(FEATURES, SITES, capacity=3)),
    ("samples", lambda x, plan: sj.collate([])),
    (r"samples\[1\]", lambda x, plan: sj.collate([(FEATURES, SITES), (FEATURES[:1], SITES)])),
    ("array", lambda x, plan: sj.from_dense(np.ones((2, 2)))),
    ("tree", lambda x, plan: jax.jit(sj.check)(x)),
    ("points", lambda x, plan: sj.voxelize(np.ones(2), FEATURES, 1)),
    ("voxel_size", lambda x, plan: sj.voxelize(FEATURES, FEATURES, 0)),
    ("voxel_size", lambda x, plan: sj.voxelize(FEATURES, FEATURES, (1, 1))),
    ("origin", lambda x, plan: sj.voxelize(FEATURES, FEATURES, 1, origin=np.nan)),
    ("reduce", lambda x, plan: sj.voxelize(FEATURES, FEATURES, 1, reduce="median")),
    ("rows", lambda x, plan: sj.gpu_tiles(rows=48).__enter__()),
    ("scale", lambda x, plan: sj.batch_norm(x, scale=np.ones(2))),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_the_error_names_the_argument(name, call):
    x = sj.sparse_tensor(FEATURES, SITES)
    with pytest.raises((TypeError, ValueError), match=name):
        call(x, sj.submanifold_plan(x.grid, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.grid.lookup([[0]]),
        lambda x: sj.interpolate(x, [[0.5]], 1),
        lambda x: sj.sparse_tensor(x.features, x.coords, batch_size=2, duplicates="sum"),
        lambda x: sj.voxelize(x.features, x.features, 1, batch_size=2),
        lambda x: sj.group_points(x.features, x.features, 1, max_points=1, batch_size=2),
    ],
)
def test_a_sample_is_never_guessed(call):
    with pytest.raises(ValueError, match=r"^batch must say which sample"):
        call(sj.sparse_tensor(np.float32([[1], [9]]), [[0], [0]], [0, 1], batch_size=2))
