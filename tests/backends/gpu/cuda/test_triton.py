"""The `triton` backend in Triton's interpreter, with every address checked. Needs TRITON_INTERPRET=1."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np
import pytest
from triton.runtime import interpreter

import sparsejax as sj
from sparsejax.backends._backend import always_available
from sparsejax.backends._registry import registered
from sparsejax.backends.gpu import TRITON
from support.batches import batch_with_gradients, mapped
from support.checks import check_against_oracle, check_second_derivatives
from support.gpu_cases import AWKWARD_LAYERS, AWKWARD_PLANS
from support.norms import check_measured_conv
from support.oracle import assert_close

ONE_AT_A_TIME = threading.Lock()
GAP = 1 << 16  # entries around each buffer, so that a stray address cannot land in another


class Buffer:
    def __init__(self, array):
        self.array = np.pad(np.ravel(array), GAP)[GAP:-GAP]
        self.dtype, self.writes = self.array.dtype, np.zeros(self.array.size, int)

    def data_ptr(self):
        return self.array.ctypes.data


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Sends launches to the interpreter, and lists their kernels."""
    buffers, names, builder = [], [], interpreter.InterpreterBuilder

    def entries(pointers, mask):
        live = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        for buffer in buffers:
            offsets = (live - buffer.data_ptr()) // buffer.dtype.itemsize
            if ((offsets >= 0) & (offsets < buffer.array.size)).all():
                return buffer, offsets
        raise IndexError("an unmasked address lies outside the buffers")

    def load(self, pointers, mask, *rest, original=builder.create_masked_load):
        entries(pointers, mask)
        return original(self, pointers, mask, *rest)

    def store(self, pointers, value, mask, *rest, original=builder.create_masked_store):
        buffer, offsets = entries(pointers, mask)
        np.add.at(buffer.writes, offsets, 1)
        return original(self, pointers, value, mask, *rest)

    def triton_call(*operands, kernel, out_shape, grid, compute_capability, **constants):
        def run(*arrays):
            with ONE_AT_A_TIME:
                buffers[:] = map(Buffer, (*arrays, np.zeros(out_shape.shape, out_shape.dtype)))
                kernel[grid](*buffers, **constants)
                names.append(kernel.fn.__name__)
                assert (buffers[-1].writes == 1).all()
                return buffers[-1].array.reshape(out_shape.shape)

        return jax.pure_callback(run, out_shape, *operands)

    monkeypatch.setattr(builder, "create_masked_load", load)
    monkeypatch.setattr(builder, "create_masked_store", store)
    monkeypatch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda self, args, kwargs: (args, kwargs))
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
    monkeypatch.setattr(jax_triton, "triton_call", triton_call)
    # A new backend each time, so that no test reuses a program that calls an earlier test's stand-ins.
    interpreted = dataclasses.replace(TRITON, name="triton-interpret", why_unavailable=always_available)
    with registered(interpreted), sj.default_backend(interpreted.name):
        yield
    assert set(names) == {"sparsejax_gather_matmul", "sparsejax_pair_products"}


@pytest.mark.parametrize("kind", ["submanifold", "uneven", "transposed", "inverse"])
def test_each_kind_of_plan(rng, plans, kind):
    check_against_oracle(rng, plans[kind], 3, 5)


def test_more_than_32_taps(rng):
    check_against_oracle(rng, sj.submanifold_plan(sj.make_grid(rng.permutation(60)[:40, None]), 37), 2, 3)


# The interpreter's bfloat16 product is wrong, so that dtype is only compiled.
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(48, 83, 1), (6, 51, 3), (19, 19, 19)])
def test_channels_groups_and_dtypes(rng, plans, inputs, outputs, groups, dtype):
    check_against_oracle(rng, plans["small"], inputs, outputs, groups, dtype)


def test_other_tiles(rng, plans):
    with sj.gpu_tiles(rows=32, inputs=16, outputs=16, splits=3):
        check_against_oracle(rng, plans["small"], 20, 18)


def test_a_convolution_with_its_moments(rng, plans):
    check_measured_conv(rng, plans["small"], 3, 5)
    check_against_oracle(rng, plans["small"], 3, 5)


def test_second_derivatives(rng, plans):
    check_second_derivatives(rng, plans["small"])


def test_vmap(rng):
    arguments, expected = batch_with_gradients(rng)
    jax.tree.map(assert_close, jax.jit(jax.grad(mapped, (0, 1)))(*arguments), expected)


@pytest.mark.parametrize("name", AWKWARD_PLANS)
def test_every_address_is_in_range_or_masked(name):
    plan = AWKWARD_PLANS[name]()
    for inputs, outputs, groups, tiles in AWKWARD_LAYERS:
        x, kernel = (
            np.ones((plan.in_grid.capacity, inputs), "f"),
            np.ones((*plan.kernel_size, inputs // groups, outputs), "f"),
        )
        with sj.gpu_tiles(**tiles):
            run = jax.jit(jax.value_and_grad(lambda x, k, g=groups: sj.conv(x, k, plan, groups=g).sum(), (0, 1)))
            total, _ = jax.block_until_ready(run(x, kernel))
        assert np.isfinite(total) == plan.out_grid.ok
