"""Bad input to a layer gets an error that names the argument."""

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
