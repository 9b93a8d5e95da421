"""Weights of MinkowskiEngine and TorchSparse, whose taps are one axis."""

import itertools
import json
import math

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from sparsejax.interop import import_kernel, load_state_dict
from support.oracle import assert_close, assert_equal, normal, random_sites, site_rows
from support.peer_cases import PEERS, padded

MINKOWSKI, TORCHSPARSE = {"source": "minkowski"}, {"source": "torchsparse"}
HASHMAP = TORCHSPARSE | {"layout": "hashmap"}


def taps_in_order(source, window):
    if source == "torchsparse" and math.prod(window) % 2 == 0:
        return list(itertools.product(*map(range, window)))
    return [tap[::-1] for tap in itertools.product(*map(range, window[::-1]))]


def blank(kind, size, **geometry):
    return nnx.eval_shape(lambda: kind(2, 3, size, use_bias=False, **geometry, rngs=nnx.Rngs(0)))


def test_the_recorded_network():
    case = np.load(PEERS / "models/minkowski_net.npz")
    state = {name.removeprefix("state/"): case[name] for name in case if name.startswith("state/")}

    def build():
        rngs = nnx.Rngs(0)
        return nn.Sequential(
            nn.SubMConv3d(3, 4, 3, rngs=rngs),
            nn.BatchNorm(4, rngs=rngs),
            nnx.relu,
            nn.SparseConv3d(4, 6, 2, stride=2, use_bias=False, indice_key="down", rngs=rngs),
            nn.SubMConv3d(6, 6, (3, 1, 5), use_bias=False, rngs=rngs),
            nn.SparseInverseConv3d(6, 4, 2, use_bias=False, indice_key="down", rngs=rngs),
            nn.SubMConv3d(4, 2, 1, rngs=rngs),
        )

    model = load_state_dict(nnx.eval_shape(build), state, source="minkowski")
    model.eval()

    @jax.jit
    def run(model, features, coords, batch, mask):
        batch_size = json.loads(str(case["spec"]))["batch_size"]
        return model(sj.sparse_tensor(features, coords, batch, batch_size=batch_size, mask=mask)).features

    sites = (padded(array, 512) for array in (case["coords"], case["batch"], np.ones(len(case["feat"]), bool)))
    assert_close(run(model, padded(case["feat"], 512, np.nan), *sites), padded(case["out"], 512))


@pytest.mark.parametrize("source", ["minkowski", "torchsparse"])
@pytest.mark.parametrize("window", [(3, 3, 3), (2, 2, 2), (3, 1, 5), (2, 3, 4), (3, 2), (4,), (3, 3, 1, 2), (1, 1, 1)])
def test_the_order_of_the_taps(rng, source, window):
    weight = normal(rng, math.prod(window), 2, 3, dtype=np.float16)
    kernel = np.asarray(import_kernel(weight, source, kernel_size=window))
    assert kernel.shape == (*window, 2, 3) and kernel.dtype == np.float16
    assert_equal([kernel[tap] for tap in taps_in_order(source, window)], weight)
    assert_equal(import_kernel(weight, source, kernel_size=window, transposed=True), kernel)
    if len(set(window)) == 1 and len(window) == 3:
        assert_equal(import_kernel(weight, source), kernel)
        assert_equal(import_kernel(weight, source, kernel_size=window[0]), kernel)


def test_the_two_libraries_by_hand():
    weight = np.arange(8.0).reshape(8, 1, 1)
    assert import_kernel(weight, "minkowski")[1, 0, 0].item() == 1
    assert import_kernel(weight, "torchsparse")[1, 0, 0].item() == 4
    for source in ("minkowski", "torchsparse"):
        assert_equal(import_kernel([[0.0, 1], [2, 3]], source), [[[[[0, 1], [2, 3]]]]])
    channelwise = import_kernel(np.arange(8.0).reshape(4, 2), "minkowski", kernel_size=(2, 2))
    assert_equal(channelwise, [[[[0, 1]], [[4, 5]]], [[[2, 3]], [[6, 7]]]])


# The origin, our layer, and the offset of the origin's first tap from `stride * coarse`.
TWINS = [
    (MINKOWSKI, nn.SubMConv3d, (2, 3, 1), {"dilation": 2}, (0, -2, 0)),
    (MINKOWSKI, nn.SparseConv3d, (4, 3, 1), {"padding": (0, 1, 0)}, (0, -1, 0)),
    (MINKOWSKI, nn.SparseConv3d, (3, 3, 3), {"stride": 2, "padding": 1}, (-1, -1, -1)),
    (MINKOWSKI, nn.SparseConvTranspose3d, (3, 2, 3), {"stride": 2, "padding": (1, 0, 1)}, (-1, 0, -1)),
    (TORCHSPARSE, nn.SparseConv3d, (4, 3, 1), {}, (0, 0, 0)),
    (TORCHSPARSE, nn.SparseConv3d, (3, 3, 2), {"stride": (2, 1, 2), "padding": (0, 1, 1)}, (0, -1, -1)),
    (HASHMAP, nn.SubMConv3d, (4, 3, 1), {}, (-1, -1, 0)),
]


def test_each_twin_reads_the_sites_that_the_original_does(rng):
    coords, features = random_sites(rng, 40, (4, 4, 4))[0] - 2, normal(rng, 40, 2)
    weights = [normal(rng, math.prod(size), 2, 3) for _, _, size, _, _ in TWINS]
    layers = [
        load_state_dict(blank(kind, size, **geometry), {"kernel": weight}, **origin)
        for (origin, kind, size, geometry, _), weight in zip(TWINS, weights, strict=True)
    ]

    @jax.jit
    def run(layers, features, coords):
        x = sj.sparse_tensor(features, coords)
        return [layer(x) if isinstance(layer, nn.SubMConv3d) else layer(x, out_grid=x.grid) for layer in layers]

    for (origin, kind, size, geometry, first), weight, out in zip(
        TWINS, weights, run(layers, features, coords), strict=True
    ):
        rows, expected = site_rows(out.grid), np.zeros((40, 3))
        for (coarse, site), (matrix, tap) in itertools.product(
            enumerate(coords), zip(weight, taps_in_order(origin["source"], size), strict=True)
        ):
            reached = site * geometry.get("stride", 1) + first + np.array(tap) * geometry.get("dilation", 1)
            if (fine := rows.get((0, *reached))) is not None:
                source, target = (coarse, fine) if kind is nn.SparseConvTranspose3d else (fine, coarse)
                expected[target] += features[source] @ matrix
        assert_close(out.features, expected)


@pytest.mark.parametrize(
    ("origin", "kind", "size", "geometry", "cure"),
    [
        (MINKOWSKI, nn.SubMConv3d, (4, 4, 4), {}, r"nn.SparseConv3d with padding=\(0, 0, 0\), .* out_grid=x.grid$"),
        (MINKOWSKI, nn.SubMConv2d, (3, 6), {"dilation": 2}, r"nn.SparseConv2d with padding=\(2, 0\)"),
        (MINKOWSKI, nn.SparseConv3d, (3, 3, 3), {"stride": 2}, r"build it with padding=\(1, 1, 1\)$"),
        (MINKOWSKI, nn.SparseConvTranspose1d, (4,), {"stride": 2, "padding": 1}, r"with padding=\(0,\)$"),
        (TORCHSPARSE, nn.SubMConv3d, (4, 4, 4), {}, r"out_grid=x.grid.*pass layout='hashmap'$"),
        (TORCHSPARSE, nn.SubMConv3d, (3, 3, 2), {}, r"nn.SparseConv3d with padding=\(0, 0, 0\)"),
        (TORCHSPARSE, nn.SparseConv3d, (3, 3, 3), {"stride": (2, 2, 1)}, r"with padding=\(0, 0, 1\)$"),
        (HASHMAP, nn.SparseConv3d, (3, 3, 3), {"stride": 2}, r"with padding=\(1, 1, 1\)$"),
    ],
)
def test_a_shifted_window_is_refused_with_its_cure(origin, kind, size, geometry, cure):
    weight = np.ones((math.prod(size), 2, 3))
    with pytest.raises(ValueError, match=rf"^state\['kernel'\] would be shifted.*{cure}"):
        load_state_dict(blank(kind, size, **geometry), {"kernel": weight}, **origin)
    if kind is nn.SubMConv3d:
        with pytest.raises(ValueError, match=rf"^weight would be shifted.*{cure}"):
            import_kernel(weight, **origin, kernel_size=size, submanifold=True)


def test_torchsparses_dilation_is_warned_of():
    layer, state = blank(nn.SubMConv3d, 3, dilation=2), {"kernel": np.ones((27, 2, 3))}
    with pytest.warns(UserWarning, match="dilation=1") as caught:
        load_state_dict(layer, state, source="torchsparse")
    assert caught[0].filename == __file__


def layers():
    rngs = nnx.Rngs(0)
    return nnx.Dict(
        conv=nn.SubMConv2d(2, 2, 1, rngs=rngs),
        norm=nn.BatchNorm(2, rngs=rngs),
        instance=nn.GroupNorm(2, 2, use_bias=False, rngs=rngs),
        linear=nnx.Linear(2, 2, rngs=rngs),
    )


def state_of(rng, bn, linear, vector):
    shapes = {"conv.kernel": (2, 2), "conv.bias": vector, "instance.weight": vector}
    shapes |= {f"norm.{bn}{name}": (2,) for name in ("weight", "bias", "running_mean", "running_var")}
    shapes |= {f"norm.{bn}num_batches_tracked": (), f"linear.{linear}weight": (2, 2), f"linear.{linear}bias": (2,)}
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("source", "bn", "linear", "vector"),
    [("minkowski", "bn.", "linear.", (1, 2)), ("minkowski", "", "", (1, 2)), ("torchsparse", "", "", (2,))],
)
def test_names_need_no_rename(rng, source, bn, linear, vector):
    state = state_of(rng, bn, linear, vector)
    model = load_state_dict(nnx.eval_shape(layers), state, source=source)
    assert_equal(model.conv.kernel[...], state["conv.kernel"][None, None])
    assert_equal(model.conv.bias[...], state["conv.bias"].ravel())
    assert_equal(model.instance.scale[...], state["instance.weight"].ravel())
    assert_equal(model.norm.scale[...], state[f"norm.{bn}weight"])
    assert_equal(model.norm.var[...], state[f"norm.{bn}running_var"])
    assert_equal(model.linear.kernel[...], state[f"linear.{linear}weight"].T)
    assert_equal(model.linear.bias[...], state[f"linear.{linear}bias"])


def test_errors_use_the_librarys_names(rng):
    state, model = state_of(rng, "bn.", "linear.", (2,)), nnx.eval_shape(layers)
    with pytest.raises(ValueError, match=r"unused \[state\['norm.bn.weight'\]"):
        load_state_dict(model, state, source="torchsparse")
    with pytest.raises(ValueError, match=r"missing \['conv.kernel', 'norm.bn.bias'\]"):
        load_state_dict(model, state, source="minkowski", rename={"conv.kernel": None, "norm.bn.bias": None})


def test_a_channelwise_layer(rng):
    layer = nnx.eval_shape(lambda: nn.SubMConv2d(2, 2, 3, groups=2, use_bias=False, rngs=nnx.Rngs(0)))
    weight = normal(rng, 9, 2)
    kernel = np.asarray(load_state_dict(layer, {"kernel": weight}, source="minkowski").kernel[...])
    assert_equal([kernel[tap][0] for tap in taps_in_order("minkowski", (3, 3))], weight)


@pytest.mark.parametrize(
    ("kind", "taps", "source", "message"),
    [
        (nn.SubMConv3d, 7, "minkowski", r"has shape \[7, 2, 3\].*\[3, 3, 3, 2, 3\]$"),  # a cross
        (nn.SubMConv3d, 27, "spconv", "would fit source='minkowski' or source='torchsparse'"),
        (nn.PointConv, 27, "minkowski", "point layer"),
    ],
)
def test_a_weight_that_does_not_fit(kind, taps, source, message):
    with pytest.raises(ValueError, match=message):
        load_state_dict(blank(kind, 3), {"kernel": np.ones((taps, 2, 3))}, source=source)


@pytest.mark.parametrize(
    ("name", "shape", "source", "options"),
    [
        ("kernel_size", (15, 2, 3), "minkowski", {}),
        ("kernel_size", (0, 2, 3), "minkowski", {}),
        ("kernel_size", (27, 2, 3), "torchsparse", {"kernel_size": 2}),
        ("kernel_size", (27, 2), "torchsparse", {"kernel_size": 3}),
        ("kernel_size", (1, 2, 3), "minkowski", {"kernel_size": ()}),
        ("kernel_size", (27, 2, 3), "minkowski", {"kernel_size": 3.0}),
        ("kernel_size", (3, 3, 3, 3, 2), "spconv", {"kernel_size": 2}),
        ("weight", (3, 3, 3, 2, 3), "minkowski", {}),
        ("layout", (27, 2, 3), "minkowski", {"layout": "hashmap"}),
        ("layout", (27, 2, 3), "torchsparse", {"layout": "2.1"}),
    ],
)
def test_bad_arguments_are_named(name, shape, source, options):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        import_kernel(np.ones(shape), source, **options)
