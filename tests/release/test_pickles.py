"""A new pickle names only public paths, so private modules are free to move."""

import functools
import importlib
import pickle
import pickletools
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from release import released
from release.released import RECORDED

import sparsejax as sj
from sparsejax import interop, lidar, models, nn, quant
from sparsejax._migrate import pickles

MODULES = (sj, nn, models, quant, interop, lidar)
PUBLIC = {f"{module.__name__} {name}" for module in MODULES for name in module.__all__}


def our_paths(value):
    """The library's classes and functions that a pickle names. Protocol 3 spells each one out in a single opcode."""
    named = {path for opcode, path, _ in pickletools.genops(pickle.dumps(value, 3)) if opcode.name == "GLOBAL"}
    return {path for path in named if path.startswith(("sparsejax", "pallas_kernels"))}


def tiny_tensor():
    return sj.sparse_tensor(np.ones((1, 1), "f"), [[0]])


def float_model():
    rngs = nnx.Rngs(0)
    others = [nn.AvgPool(2), nn.UpsamplingNearest(2), nn.GlobalPool(), nn.Prune(), nn.UnionAdd()]
    others += [nn.SyncBatchNorm(1, axis_name="i", rngs=rngs), nn.SparseConvTranspose1d(1, 1, rngs=rngs)]
    return nn.Sequential(released.build_model(0), nn.PointConv(1, 1, rngs=rngs), *others)


def int8_model():
    rngs = nnx.Rngs(0)
    return quant.quantize(nn.Sequential(nn.SubMConv1d(1, 1, rngs=rngs), nn.BatchNorm(1, rngs=rngs)), [tiny_tensor()])


# How to make each value, and one name that its pickle must hold.
VALUES = {
    "float model": (float_model, "sparsejax.models ResidualBlock"),
    "int8 model": (int8_model, "sparsejax.quant FoldedNorm"),
    "old int8 model": (lambda: pickle.loads((RECORDED / "int8_model.pickle").read_bytes()), "sparsejax.quant Int8"),
    "profile": (lambda: nn.profile(nn.MaxPool(2), tiny_tensor()), "sparsejax.nn Profile"),
    "tensor with plans": (lambda: nn.MaxPool(2, indice_key="pool")(tiny_tensor()), "sparsejax Plan"),
    "neighbour list": (
        lambda: sj.neighbor_plan([0], [0], [0, 1], num_inputs=1, kernel_volume=1),
        "sparsejax NeighborPlan",
    ),
    "errors": (lambda: [sj.CapacityError("9 rows are needed", 9), sj.GridError("twice")], "sparsejax GridError"),
    "partial": (lambda: functools.partial(sj.global_pool, reduce="max"), "sparsejax global_pool"),
    "status": (sj.backend_status, "sparsejax BackendStatus"),
}


@pytest.mark.parametrize(("make", "expected"), VALUES.values(), ids=VALUES)
def test_a_value_names_only_public_paths(make, expected):
    value = make()
    assert expected in our_paths(value) <= PUBLIC
    assert type(pickle.loads(pickle.dumps(value))) is type(value)


def test_every_public_name_pickles_as_itself():
    everything = [getattr(module, name) for module in MODULES for name in module.__all__]
    assert our_paths(everything) == PUBLIC
    assert pickle.loads(pickle.dumps(everything)) == everything


def test_the_modules_that_old_pickles_name_still_exist():
    for module in pickles.KEPT:
        importlib.import_module(f"sparsejax.{module}")


@pytest.mark.slow
def test_an_old_model_opens_in_a_program_that_has_imported_nothing():
    program = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb')).layers[0].stem))"
    printed = subprocess.check_output([sys.executable, "-c", program, RECORDED / "int8_model.pickle"], text=True)
    assert printed.strip() == "<class 'sparsejax.models.ConvNorm'>"


def test_a_plan_whose_edges_were_saved_without_their_window():
    plan = sj.submanifold_plan(sj.make_grid([[0, 0], [0, 1]]), (1, 3))
    state, loaded = plan.__getstate__(), object.__new__(sj.Plan)
    del state["_edges"]["kernel_size"]
    loaded.__setstate__(state)
    assert jax.tree.structure(loaded) == jax.tree.structure(plan)
