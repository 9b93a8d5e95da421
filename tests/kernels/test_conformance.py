"""Every backend in the registry gives what the definition does, for every kernel's examples.

Nothing here names a kernel or one of the library's backends, so new ones are picked up by themselves.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from sparsejax import _kernels
from sparsejax._core import faults
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends import reference
from sparsejax.backends._backend import Call
from sparsejax.backends._registry import all_backends, backend_named, registered
from sparsejax.backends._settings import Settings
from support.checks import check_against_oracle
from support.oracle import assert_close, assert_equal
from support.toy_backend import TOY

KERNELS = {each.name: each for each in vars(_kernels).values() if isinstance(each, _kernels.Kernel)}
FAULT = faults.record(faults.Kind.MISMATCH, True)
with registered(TOY):
    # A kernel that is not in a backend's table runs on a fallback, which has its own turn.
    CASES = [
        (backend.name, name)
        for backend in all_backends()
        if not backend.why_unavailable(None)
        for name, kernel in KERNELS.items()
        if kernel.definition in backend.kernels()
    ]


@pytest.fixture(autouse=True)
def toy():
    with registered(TOY):
        yield


@functools.cache
def examples_of(name):
    return list(KERNELS[name].examples())


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def three_samples(operands):
    """The example, then other numbers in its first operand, then a fault: the operands and their mapped axes."""

    def thrice(first):
        first = np.asarray(first)
        return np.stack([first, first[::-1] if is_float(first) else first, first])

    stacked, axes = [jax.tree.map(thrice, operands[0]), *operands[1:]], [0]
    records = np.stack([faults.NONE, faults.NONE, FAULT])
    for index, operand in enumerate(operands[1:], 1):
        if isinstance(operand, Epilogue):
            stacked[index] = dataclasses.replace(operand, fault=records)
            axes.append(dataclasses.replace(jax.tree.map(lambda _: None, operand), fault=0))
        else:
            stacked[index] = records if operand is faults.NONE else operand
            axes.append(0 if operand is faults.NONE else None)
    return tuple(stacked), tuple(axes)


@functools.cache
def results_on(backend, name):
    """One program runs all of a kernel's examples, each on three samples."""
    batches = [three_samples(operands) for operands, _ in examples_of(name)]

    def run(all_operands):
        calls = (functools.partial(KERNELS[name], settings=Settings(backend), **p) for _, p in examples_of(name))
        return [jax.vmap(call, axes)(*each) for call, (_, axes), each in zip(calls, batches, all_operands, strict=True)]

    return jax.device_get(jax.jit(run)([operands for operands, _ in batches]))


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if not is_float(expected):
        return assert_equal(result, expected)
    assert_equal(np.isnan(result), np.isnan(expected))
    assert_close(np.nan_to_num(result), np.nan_to_num(expected))


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_a_backend_agrees_with_the_definition(backend, name):
    jax.tree.map(assert_same, results_on(backend_named(backend), name), results_on(reference.BACKEND, name))


@pytest.mark.parametrize("name", KERNELS)
def test_the_examples_show_something(name):
    for (operands, _), results in zip(examples_of(name), results_on(reference.BACKEND, name), strict=True):
        sound, _, faulty = jax.tree.leaves(results)[0]
        assert len(np.unique(sound)) > 2 and np.isfinite(sound).all(), "an example must give varied, finite numbers"
        if is_float(faulty) and any(leaf is faults.NONE for leaf in jax.tree.leaves(operands)):
            assert np.isnan(faulty).any() and not np.nan_to_num(faulty).any(), "after a fault, a float must be NaN"


@pytest.mark.parametrize("name", [name for name, kernel in KERNELS.items() if kernel.differentiable])
def test_a_kernels_rules_agree_with_jax_on_its_definition(name, rng):
    kernel = KERNELS[name]
    for operands, parameters in examples_of(name):
        leaves, structure = jax.tree.flatten(operands)
        floats = {index: leaf for index, leaf in enumerate(leaves) if is_float(leaf)}
        ours = functools.partial(kernel, settings=Settings(None), **parameters)
        results = jax.eval_shape(ours, *operands)
        defined = functools.partial(kernel.definition, Call("cpu", False, np.float32, None, (), results), **parameters)

        def both_modes(function, floats, tangents, leaves=leaves, structure=structure):
            def first_result(floats):
                return jax.tree.leaves(function(*structure.unflatten((dict(enumerate(leaves)) | floats).values())))[0]

            out, change = jax.jvp(first_result, (floats,), (tangents,))
            return change, jax.vjp(first_result, floats)[1](jnp.cos(out))

        tangents = {index: rng.standard_normal(leaf.shape, np.float32) for index, leaf in floats.items()}
        run = jax.jit(lambda *arrays, pair=(ours, defined): [both_modes(each, *arrays) for each in pair])
        jax.tree.map(assert_close, *run(floats, tangents))


def test_every_table_holds_only_kernels():
    definitions = {kernel.definition for kernel in KERNELS.values()}
    assert definitions == {getattr(reference, name) for name in reference.__all__}
    assert all(set(each.kernels()) <= definitions for each in all_backends() if not each.why_unavailable(None))
    assert ("toy", "conv") in CASES


def test_a_backend_from_outside_serves_the_public_functions(rng, plans):
    assert sj.backend_status()["toy"] == sj.BackendStatus(True, "any platform")
    plan, features = plans["small"], np.ones((181, 2), "f")
    for groups, runs_there in ((1, True), (2, False)):
        run = functools.partial(
            sj.conv, kernel=np.ones((1, 2, 2, 2 // groups, 2), "f"), plan=plan, groups=groups, backend="toy"
        )
        assert ("4x181x181" in jax.jit(run).lower(features).as_text()) == runs_there
    with sj.default_backend("toy"):
        check_against_oracle(rng, plan, 2, 3)


def test_a_name_is_taken_once():
    with pytest.raises(ValueError, match="already a backend named 'toy'"), registered(TOY):
        pass
