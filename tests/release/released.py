"""What a user's program looked like at format version 1, commit 3905fc3. The recorder and the tests share it."""

import inspect
from pathlib import Path

import numpy as np
from flax import nnx

import sparsejax as sj
from sparsejax import interop, models, nn, quant

RECORDED = Path(__file__).parent / "version_1"
# Only the library's functions build these, from private parts.
OPAQUE = (sj.Grid, sj.Plan, sj.NeighborPlan)


def build_model(seed):
    rngs = nnx.Rngs(seed)
    return nn.Sequential(
        models.UNet(2, 4, widths=(4, 4), blocks=1, ndim=2, rngs=rngs),
        nn.SparseConv2d(4, 4, 3, stride=2, padding=1, indice_key="down", groups=2, rngs=rngs),
        nn.BatchNorm(4, rngs=rngs),
        nn.SparseInverseConv2d(4, 4, 3, indice_key="down", rngs=rngs),
        nn.MaxPool(2),
        nn.GroupNorm(4, 2, rngs=rngs),
    )


def inputs():
    """Features, coordinates and samples, in no order."""
    rng = np.random.default_rng(0)
    batch, *columns = np.unravel_index(rng.choice(200, 60, replace=False), (2, 10, 10))
    return rng.standard_normal((60, 2)).astype("f"), np.stack(columns, 1) - 3, batch


def tensor():
    return sj.sparse_tensor(*inputs(), batch_size=2, capacity=64)


def run_plan(plan):
    """A convolution of fixed numbers on a lattice plan or a neighbour list."""
    if isinstance(plan, sj.NeighborPlan):
        convolve, rows, window = sj.neighbor_conv, plan.num_inputs, (plan.kernel_volume,)
    else:
        convolve, rows, window = sj.conv, plan.in_grid.capacity, plan.kernel_size
    rng = np.random.default_rng(1)
    return convolve(rng.standard_normal((rows, 2)).astype("f"), rng.standard_normal((*window, 2, 3)).astype("f"), plan)


def parameters(function):
    """The name, kind and default of each."""
    found = []
    for each in inspect.signature(function).parameters.values():
        default = None if each.default is each.empty else getattr(each.default, "__name__", repr(each.default))
        found.append([each.name, each.kind.name, default])
    return found


def public_surface():
    """By dotted name: the parameters of each function, constructor and method, or `None` for an attribute."""
    surface = {}
    for module in (sj, nn, models, quant, interop):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("sparsejax")]
            has_signature = not ours or (value not in OPAQUE and any("__init__" in vars(kind) for kind in ours))
            surface[path] = parameters(value.__init__ if ours else value) if has_signature else None
            for member in {member for kind in ours for member in vars(kind)}:
                if member in ("__call__", "__add__") or not member.startswith("_"):
                    method = getattr(value, member)
                    surface[f"{path}.{member}"] = parameters(method) if inspect.isfunction(method) else None
    return surface
