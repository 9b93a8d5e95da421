"""The recorded convolutions of spconv and fVDB, values and gradients."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracle import assert_close, site_rows

import sparsejax as sj
from sparsejax import nn

PEERS = Path(__file__).parent / "peers"
pytestmark = pytest.mark.slow


def cases(peer, *patterns):
    paths = sorted(path for pattern in patterns for path in (PEERS / peer).glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


def load(path):
    case = dict(np.load(path))
    spec = json.loads(str(case.pop("spec")))
    assert not spec["peer_wrong"]
    return spec, case


def grid_of(sites, spec, shape=None):
    return sj.make_grid(sites[:, 1:], sites[:, 0], batch_size=spec["batch_size"], spatial_shape=shape)


def rows_of(grid, sites):
    """Our row for each of the peer's sites, which must be all of ours."""
    rows = site_rows(grid)
    assert set(rows) == set(map(tuple, sites.tolist()))
    return np.array([rows[tuple(site)] for site in sites.tolist()])


def spconv_kernel(weight, reshaped):
    """spconv reshapes a one-tap weight where it should transpose it."""
    outputs, *window, inputs = weight.shape
    return weight.reshape(*window, inputs, outputs) if reshaped else jnp.moveaxis(weight, 0, -1)


def check_case(case, run, plan):
    """`run(arrays)` maps the case's features, weights and biases to the output on `plan.out_grid`."""
    arrays = {name: array for name, array in case.items() if f"grad_{name}" in case}
    rows = rows_of(plan.out_grid, case["out_coords"])

    @jax.jit
    def evaluate(arrays):
        out, pullback = jax.vjp(lambda arrays: run(arrays)[rows], arrays)
        return out, pullback(case["cotangent"])[0]

    out, gradients = evaluate(arrays)
    assert_close(out, case["out"])
    assert {"features", "weight"} <= set(gradients)
    for name, gradient in gradients.items():
        assert_close(gradient, case[f"grad_{name}"])


@cases("spconv", "subm*", "conv*", "transpose*")
def test_spconv(path):
    spec, case = load(path)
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
        kernel = spconv_kernel(arrays["weight"], "pointwise_weight_view" in spec["quirks"])
        return sj.conv(arrays["features"], kernel, plan, bias=arrays.get("bias"))

    def both(arrays):
        return sj.conv(first(arrays), spconv_kernel(arrays["weight2"], False), last, bias=arrays.get("bias2"))

    last = plan.inverse() if spec["op"] == "conv_inverse" else plan
    assert list(last.out_grid.spatial_shape) == spec["out_spatial_shape"]
    if last is not plan:
        assert_close(np.asarray(first(case))[rows_of(plan.out_grid, case["mid_coords"])], case["mid"])
    check_case(case, first if last is plan else both, last)


@cases("fvdb", "conv*")
def test_fvdb(path):
    spec, case = load(path)
    grid, size, transposed = grid_of(case["coords"], spec), spec["kernel_size"], spec["op"] == "conv_transpose"
    generated = spec["target"] == "auto" and "legacy_topology" not in spec["quirks"]
    plan = (sj.conv_transpose_plan if transposed else sj.conv_plan)(
        grid,
        size,
        stride=spec["stride"],
        padding=[(k - 1) // 2 for k in size],
        out_grid=None if generated else grid_of(case["out_coords"], spec),
    )
    axes = (4, 3, 2, 0, 1) if transposed else (4, 3, 2, 1, 0)
    check_case(case, lambda a: sj.conv(a["features"], a["weight"].transpose(axes), plan, bias=a.get("bias")), plan)


def test_fvdb_batch_norm():
    spec, case = load(PEERS / "fvdb/batch_norm_train_c5_b2.npz")
    grid, start = grid_of(case["coords"], spec), (np.zeros(5, np.float32), np.ones(5, np.float32))

    def run(arrays):
        x = sj.SparseTensor(arrays["features"], grid)
        return sj.batch_norm(x, scale=arrays["weight"], bias=arrays["bias"], running=start, momentum=0.9)

    check_case(case, lambda arrays: run(arrays)[0].features, sj.submanifold_plan(grid, 1))
    for statistic, name in zip(run(case)[1], ("running_mean", "running_var"), strict=True):
        assert_close(statistic, case[name])


def test_spconv_unet():
    spec, case = load(PEERS / "spconv/unet3d_concat_k3_s2_p1.npz")
    kinds = {"subm": nn.SubMConv3d, "head": nn.SubMConv3d, "conv": nn.SparseConv3d, "inverse": nn.SparseInverseConv3d}
    grid = grid_of(case["coords"], spec, spec["spatial_shape"])

    def layer_of(entry, state):
        name, head = entry["name"], entry["type"] == "head"
        conv = kinds[entry["type"]](
            entry["in_channels"],
            entry["out_channels"],
            entry["kernel_size"],
            **{key: entry[key] for key in ("stride", "padding", "indice_key") if key in entry},
            use_bias=head,
            rngs=nnx.Rngs(0),
        )
        conv.kernel[...] = spconv_kernel(state[f"{name}.weight" if head else f"{name}.0.weight"], head)
        if head:
            conv.bias[...] = state["head.bias"]
            return conv
        norm = nn.BatchNorm(entry["out_channels"], epsilon=entry["bn_eps"], use_running_average=True, rngs=nnx.Rngs(0))
        norm.scale[...], norm.bias[...] = state[f"{name}.1.weight"], state[f"{name}.1.bias"]
        norm.mean[...], norm.var[...] = (case[f"state/{name}.1.running_{each}"] for each in ("mean", "var"))
        return nn.Sequential(conv, norm, nnx.relu)

    def network(features, state):
        values = {"input": sj.SparseTensor(features, grid)}
        for entry in spec["layers"]:
            if entry["type"] == "concat":
                values[entry["name"]] = sj.concat([values[name] for name in entry["inputs"]])
            else:
                values[entry["name"]] = layer_of(entry, state)(values[entry["input"]])
        return (values["head"].features * case["cotangent"]).sum(), (values["head"], values["enc2"])

    state = {name.removeprefix("grad/"): case[name.replace("grad/", "state/")] for name in case if "grad/" in name}
    (d_features, d_state), (out, mid) = jax.jit(jax.grad(network, (0, 1), has_aux=True))(case["features"], state)
    assert_close(out.features, case["out"])
    assert_close(np.asarray(mid.features)[rows_of(mid.grid, case["mid_coords"])], case["mid"])
    assert_close(d_features, case["grad_features"])
    for name, gradient in d_state.items():
        assert_close(gradient, case[f"grad/{name}"])
