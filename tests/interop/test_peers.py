"""The recorded convolutions, pools and norms of spconv and fVDB, values and gradients."""

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from sparsejax.interop import import_kernel
from support import oracle
from support.oracle import assert_close, site_rows
from support.peer_cases import PEERS, cases, grid_of, load, padded, rows_of

pytestmark = pytest.mark.slow


def load_padded(path):
    spec, case = load(path)
    return spec, case | {name: padded(case[name]) for name in ("features", "grad_features", "mask") if name in case}


def cotangent_on(grid, case):
    """Our row for each of the peer's outputs, and its cotangent in our order."""
    rows, cotangent = rows_of(grid, case["out_coords"]), np.zeros((grid.capacity, case["out"].shape[1]), np.float32)
    cotangent[rows] = case["cotangent"]
    return rows, cotangent


def check_case(case, run, out_grid):
    """`run(arrays)` maps the case's features, weights and biases to the output on `out_grid`."""
    arrays = {name: array for name, array in case.items() if f"grad_{name}" in case}
    rows, cotangent = cotangent_on(out_grid, case)

    @jax.jit
    def evaluate(arrays):
        out, pullback = jax.vjp(run, arrays)
        return out, pullback(cotangent)[0]

    out, gradients = evaluate(arrays)
    assert_close(np.asarray(out)[rows], case["out"])
    assert {"features", "weight"} & set(case) <= set(gradients)
    for name, gradient in gradients.items():
        assert_close(gradient, case[f"grad_{name}"])


@cases("spconv", "subm*", "conv*", "transpose*")
def test_spconv(path):
    spec, case = load_padded(path)
    grid = grid_of(case["coords"], spec, spec["spatial_shape"])
    geometry = {name: spec[name] for name in ("kernel_size", "stride", "padding", "dilation")}
    if spec["op"] == "subm":
        plan = sj.submanifold_plan(grid, spec["kernel_size"], dilation=spec["dilation"])
    elif spec["op"] == "transpose":
        plan = sj.conv_transpose_plan(grid, **geometry, output_padding=spec["output_padding"])
        if "transpose_shape_ignores_dilation" in spec["quirks"]:
            sites, shape = np.array(list(site_rows(plan.out_grid))), spec["out_spatial_shape"]
            cropped = grid_of(sites[(sites[:, 1:] < shape).all(1)], spec, shape)
            plan = sj.conv_transpose_plan(grid, **geometry, out_grid=cropped)
    else:
        plan = sj.conv_plan(grid, **geometry)

    def first(arrays):
        kernel = import_kernel(arrays["weight"], "spconv", stride=spec["stride"], submanifold=plan.submanifold)
        return sj.conv(arrays["features"], kernel, plan, bias=arrays.get("bias"))

    def both(arrays):
        return sj.conv(first(arrays), import_kernel(arrays["weight2"], "spconv"), last, bias=arrays.get("bias2"))

    last = plan.inverse() if spec["op"] == "conv_inverse" else plan
    assert list(last.out_grid.spatial_shape) == spec["out_spatial_shape"]
    if last is not plan:
        assert_close(np.asarray(first(case))[rows_of(plan.out_grid, case["mid_coords"])], case["mid"])
    check_case(case, first if last is plan else both, last.out_grid)


@cases("fvdb", "conv*")
def test_fvdb(path):
    spec, case = load_padded(path)
    grid, size, transposed = grid_of(case["coords"], spec), spec["kernel_size"], spec["op"] == "conv_transpose"
    generated = spec["target"] == "auto" and "legacy_topology" not in spec["quirks"]
    plan = (sj.conv_transpose_plan if transposed else sj.conv_plan)(
        grid,
        size,
        stride=spec["stride"],
        padding=[(k - 1) // 2 for k in size],
        capacity=len(padded(case["out"])),
        out_grid=None if generated else grid_of(case["out_coords"], spec),
    )

    def run(arrays):
        kernel = import_kernel(arrays["weight"], "fvdb", layout="0.3", transposed=transposed)
        return sj.conv(arrays["features"], kernel, plan, bias=arrays.get("bias"))

    check_case(case, run, plan.out_grid)


def test_fvdb_batch_norm():
    spec, case = load_padded(PEERS / "fvdb/batch_norm_train_c5_b2.npz")
    grid, start = grid_of(case["coords"], spec), (np.zeros(5, np.float32), np.ones(5, np.float32))

    def run(arrays):
        x = sj.SparseTensor(arrays["features"], grid)
        return sj.batch_norm(x, scale=arrays["weight"], bias=arrays["bias"], running=start, momentum=0.9)

    check_case(case, lambda arrays: run(arrays)[0].features, grid)
    for statistic, name in zip(run(case)[1], ("running_mean", "running_var"), strict=True):
        assert_close(statistic, case[name])


@cases("fvdb", "group_norm*")
def test_fvdb_group_norm(path):
    spec, case = load_padded(path)
    grid = grid_of(case["coords"], spec)

    def run(arrays):
        x, affine = (
            sj.SparseTensor(arrays["features"], grid),
            {"scale": arrays.get("weight"), "bias": arrays.get("bias")},
        )
        return sj.group_norm(x, spec["num_groups"], **affine, epsilon=spec["eps"]).features

    check_case(case, run, grid)


def through(layer, x, case, **options):
    """The layer's output in the peer's row order, its gradient, and the cotangent in our order."""
    out, pullback, grid = jax.vjp(
        lambda features: ((y := layer(x.with_features(features), **options)).features, y.grid), x.features, has_aux=True
    )
    rows, cotangent = cotangent_on(grid, case)
    return np.asarray(out)[rows], pullback(cotangent)[0], cotangent


@cases("spconv", "maxpool?d*")
def test_spconv_max_pool(path):
    spec, case = load_padded(path)
    x = sj.SparseTensor(case["features"], grid_of(case["coords"], spec, spec["spatial_shape"]))
    geometry = {name: spec[name] for name in ("kernel_size", "stride", "padding", "dilation")}
    out, gradient, cotangent = through(nn.MaxPool(**geometry), x, case)
    oracle.assert_equal(out, case["dense_out_unclamped"])
    if spec["quirks"]:  # spconv's floor at zero and its rule for ties are not ours
        assert_close(gradient, oracle.pool(x.features, cotangent, sj.conv_plan(x.grid, **geometry), "max")[1])
    else:
        assert_close(gradient, case["grad_features"])


def test_spconv_inverse_of_a_pool():
    spec, case = load_padded(PEERS / "spconv/maxpool_inverse3d_k2_s2_p0_d1_b2.npz")
    x = sj.SparseTensor(case["features"], grid_of(case["coords"], spec, spec["spatial_shape"]))
    up = nn.SparseInverseConv3d(6, 3, 2, indice_key="pool", rngs=nnx.Rngs(0))
    up.kernel[...], up.bias[...] = import_kernel(case["weight2"], "spconv"), case["bias2"]
    model = nn.Sequential(nn.MaxPool(2, indice_key="pool"), up)
    out, gradient, cotangent = through(model, x, case)
    assert_close(out, case["out"])
    assert_close(gradient, case["grad_features"])
    slopes = nnx.grad(lambda model: (model(x).features * cotangent).sum())(model)["layers"][1]
    assert_close(slopes["kernel"][...], np.moveaxis(case["grad_weight2"], 0, -1))
    assert_close(slopes["bias"][...], case["grad_bias2"])


@cases("fvdb", "*_pool*")
def test_fvdb_pool(path):
    spec, case = load_padded(path)
    x, size, stride = (
        sj.SparseTensor(case["features"], grid_of(case["coords"], spec)),
        spec["kernel_size"],
        spec["stride"],
    )
    target = sj.coarsen(x.grid, stride, capacity=256) if spec["target"] == "auto" else grid_of(case["out_coords"], spec)
    reduce = "max" if spec["op"] == "max_pool" else "volume"
    layer = nn.MaxPool(size, stride=stride) if reduce == "max" else nn.AvgPool(size, stride=stride, count_inactive=True)
    out, gradient, cotangent = through(layer, x, case, out_grid=target)
    assert_close(out, case["out"])
    plan = sj.conv_plan(x.grid, size, stride=stride, out_grid=target)
    assert_close(
        gradient, oracle.pool(x.features, cotangent, plan, reduce)[1] if spec["peer_wrong"] else case["grad_features"]
    )


@cases("fvdb", "refine*")
def test_fvdb_refine(path):
    spec, case = load_padded(path)
    x = sj.SparseTensor(case["features"], grid_of(case["coords"], spec))
    options = {"mask": case["mask"] > 0} if "mask" in case else {}
    options |= {} if spec["target"] == "auto" else {"out_grid": grid_of(case["out_coords"], spec)}
    out, gradient, _ = through(nn.UpsamplingNearest(spec["scale_factor"]), x, case, **options)
    assert_close(out, case["out"])
    assert_close(gradient, case["grad_features"])
