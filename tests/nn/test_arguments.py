"""Bad input to a layer gets an error that names the argument."""

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from support.oracle import channel, column

FEATURES = channel([1, 2])

CALLS = [
    ("padding='CAUSAL'", lambda x, plan: nn.SubMConv1d(1, 1, padding="CAUSAL", rngs=nnx.Rngs(0))),
    ("padding='SAME'", lambda x, plan: nn.SubMConv1d(1, 1, 2, dilation=2, padding="SAME", rngs=nnx.Rngs(0))),
    ("padding", lambda x, plan: nn.SubMConv1d(1, 1, padding=[(2, 0)], rngs=nnx.Rngs(0))),
    ("rotary_base", lambda x, plan: nn.Attention(2, 1, rotary_base=100, rngs=nnx.Rngs(0))),
    ("axis_index_groups", lambda x, plan: sj.batch_norm(x, axis_index_groups=[[0]])),
    ("output_padding", lambda x, plan: sj.capacity_bound(x.grid, 3, output_padding=1)),
    ("momentum", lambda x, plan: nn.BatchNorm(1, momentum=2, rngs=nnx.Rngs(0))),
    ("num_features", lambda x, plan: nn.BatchNorm(2, rngs=nnx.Rngs(0))(x)),
    ("in_features", lambda x, plan: nn.SubMConv1d(2, 2, rngs=nnx.Rngs(0))(x)),
    ("x has 1 spatial", lambda x, plan: nn.SubMConv2d(1, 1, rngs=nnx.Rngs(0))(x)),
    ("x must be a SparseTensor", lambda x, plan: nn.SubMConv1d(1, 1, rngs=nnx.Rngs(0))(FEATURES)),
    ("groups", lambda x, plan: nn.SubMConv1d(4, 6, groups=4, rngs=nnx.Rngs(0))),
    ("dtype", lambda x, plan: nn.SubMConv1d(1, 1, dtype=int, rngs=nnx.Rngs(0))),
    ("indice_key", lambda x, plan: nn.SparseInverseConv1d(1, 1, 3, indice_key="a", rngs=nnx.Rngs(0))(x)),
    ("plan has", lambda x, plan: nn.SparseConv1d(1, 1, stride=2, rngs=nnx.Rngs(0))(x, plan=plan)),
    ("out_grid", lambda x, plan: nn.SparseConv1d(1, 1, rngs=nnx.Rngs(0))(x, plan=plan, out_grid=x.grid)),
    ("BatchNorm", lambda x, plan: nn.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))(x)),
    ("BatchNorm", lambda x, plan: nn.Sequential(nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0))))(x)),
    ("num_heads=3 must divide features=8", lambda x, plan: nn.Attention(8, 3, rngs=nnx.Rngs(0))),
    ("headroom", lambda x, plan: nn.fit_capacities(nn.Sequential(), [x], headroom=0.5)),
    ("samples", lambda x, plan: nn.fit_capacities(nn.Sequential(), x)),
    ("samples", lambda x, plan: nn.fit_capacities(nn.Sequential(), [])),
    ("capacities", lambda x, plan: nn.set_capacities(nn.Sequential(), {"a": 1})),
    ("widths", lambda x, plan: models.UNet(1, 1, widths=(), rngs=nnx.Rngs(0))),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_the_error_names_the_argument(name, call):
    x = sj.sparse_tensor(FEATURES, column([0, 1]))
    with pytest.raises((TypeError, ValueError), match=name):
        call(x, sj.submanifold_plan(x.grid, 3))


def test_a_window_past_the_limit_is_refused_before_its_weights_are_made():
    with pytest.raises(ValueError, match=r"kernel_size=.*limit is 2\^27"):
        nn.SubMConv3d(1, 1, 2**21, rngs=None)


@pytest.mark.parametrize("padding", [0, 1, (2, 0), "SAME"])
def test_a_submanifold_layer_takes_spconvs_padding_and_stays_centred(padding):
    assert nn.SubMConv2d(1, 1, padding=padding, rngs=nnx.Rngs(0)).padding == (1, 1)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            "SparseConv3d takes only in_features, out_features, kernel_size by",
            lambda rngs: nn.SparseConv3d(1, 1, 3, 2, rngs=rngs),
        ),
        ("SparseConvTranspose1d takes only", lambda rngs: nn.SparseConvTranspose1d(1, 1, 3, 2, rngs=rngs)),
        ("MaxPool takes only kernel_size by position", lambda rngs: nn.MaxPool(2, 2)),
        ("SubMConv2d: .*'bias'", lambda rngs: nn.SubMConv2d(1, 1, bias=False, rngs=rngs)),
        ("SparseInverseConv1d: .*'indice_key'", lambda rngs: nn.SparseInverseConv1d(1, 1, 2, rngs=rngs)),
        ("PointConv: .*'dtype'", lambda rngs: nn.PointConv(1, 1, dtype=float, rngs=rngs)),
        ("the call of SubMConv1d: .*'out_grid'", lambda rngs: nn.SubMConv1d(1, 1, rngs=rngs)(None, out_grid=None)),
    ],
)
def test_arguments_that_do_not_fit_name_the_public_class(message, call):
    with pytest.raises(TypeError, match=f"^{message}"):
        call(nnx.Rngs(0))


def test_fit_capacities_is_advised_only_for_a_layer():
    x = sj.sparse_tensor(np.ones((1, 2), np.float32), [[0]])
    for capacity in (None, 1):
        with pytest.raises(ValueError, match=r"use auto_jit(?!.*fit_capacities)"):
            sj.check(jax.jit(lambda x, rows=capacity: sj.channel_to_space(x, 2, capacity=rows))(x))
        with pytest.raises(ValueError, match="fit_capacities"):
            sj.check(jax.jit(nn.UpsamplingNearest(2, capacity=capacity).__call__)(x))


def test_the_advice_for_a_duplicate_site_keeps_the_labels_with_their_rows():
    features, coords = np.float32([[1], [2], [5]]), np.array([[7], [2], [7]])
    with pytest.raises(sj.GridError, match=r"voxelize\(coords, features, 1\)"):
        sj.sparse_tensor(features, coords)
    x, rows = sj.voxelize(coords, features, 1)
    assert x.coords[rows].tolist() == coords.tolist() and x.gather(rows)[:, 0].tolist() == [3, 2, 3]
