"""Every exported primitive gives JAX's results, in each dtype that JAX allows it, on edge values and random ones."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparsejax import interop
from sparsejax._core import jax_compat
from sparsejax.interop._export import control_flow, elementary, error_function
from sparsejax.interop._export.table import REWRITES
from support.exporting import running_in_both
from support.primitives import CASES, DTYPES, is_float, operands_of

pytestmark = pytest.mark.usefixtures("standard_promotion")

# All others must be equal to the last bit.
ROUNDED = {*elementary.REWRITES, *error_function.REWRITES, "pow", "integer_pow", "div", "one_minus_square"}
TOLERANCE = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5, "float64": 1e-12}  # of each entry's own size
# Which zero these give depends on the order of their operands.
ANY_ZERO = {"clamp", *(form.format(end) for end in ("max", "min") for form in ("{}", "cum{}", "scatter-{}"))}
ANY_ZERO |= {f"{form}_{end}" for form in ("reduce", "reduce_window") for end in ("max", "min")}
NOT_IN_EVERY_JAX = {"closed_call", "log2", "one_minus_square"}


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def portable(array):
    """In a dtype that onnxruntime takes from NumPy."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32 if is_float(array.dtype) else np.int32)


def allowed_cases(operands):
    """The jaxprs of those that JAX allows for the dtype, by primitive and number."""
    traced = {}
    for name, cases in CASES.items():
        for number, case in enumerate(cases):
            with contextlib.suppress(TypeError):
                traced[name, number] = jax.make_jaxpr(case)(operands)
    return traced


def primitives_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax_compat.inner_jaxprs(equation):
            yield from primitives_in(inner)


def differences(name, result, expected):
    dtype, expected = expected.dtype, portable(np.asarray(expected))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if not is_float(dtype):
        return result != expected
    with np.errstate(invalid="ignore"):  # some bits make a signalling NaN
        result, expected = result.astype(np.float64), expected.astype(np.float64)
    # XLA takes subnormal numbers for 0, also on the way to a result.
    tolerances = TOLERANCE[dtype.name] if name in ROUNDED else 0, 2 * float(jnp.finfo(dtype).tiny)
    other_zero = (result == 0) & (expected == 0) & (np.signbit(result) != np.signbit(expected))
    return ~np.isclose(result, expected, *tolerances, equal_nan=True) | (other_zero & (name not in ANY_ZERO))


def check(run, reference, operands):
    """The two functions give dicts whose keys begin with the name of a primitive."""

    def on_portable(*given):
        own = (each.astype(like.dtype) for each, like in zip(given, operands, strict=True))
        return jax.tree.map(portable, run(*own))

    given, expected, wrong = list(map(portable, operands)), jax.tree.leaves_with_path(reference(*operands)), []
    for version, results in running_in_both(interop.export_onnx(on_portable, *given))(*given).items():
        for ((case, *_), wanted), result in zip(expected, results, strict=True):
            if (differs := differences(case.key[0], result, wanted)).any():
                found, right = result[differs][:4], np.asarray(wanted)[differs][:4]
                wrong.append(f"{case.key} in the {version} runtime: {found} instead of {right}")
    assert not wrong, "\n".join(wrong)


def test_no_primitive_lacks_a_case_that_reaches_it(rng):
    assert CASES.keys() == REWRITES.keys() | control_flow.WRITERS.keys()
    traced = allowed_cases(operands_of(rng, np.dtype(np.int32))) | allowed_cases(operands_of(rng, np.dtype("f4")))
    assert traced.keys() == {(name, number) for name, cases in CASES.items() for number in range(len(cases))}
    reached = {name for (name, _), case in traced.items() if name in primitives_in(case.jaxpr)}
    assert CASES.keys() - reached <= NOT_IN_EVERY_JAX


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_primitive(rng, dtype):
    operands = operands_of(rng, dtype)
    cases = allowed_cases(operands)

    def run(*operands):
        return {key: jax.core.eval_jaxpr(case.jaxpr, case.consts, *operands) for key, case in cases.items()}

    def reference(*given):
        """A narrow float is rounded once. Some versions of JAX round inside a primitive too."""
        results = run(*given)
        if is_float(dtype) and dtype.itemsize < 4:
            wide = operands._make(each.astype(np.float32) if is_float(each.dtype) else each for each in given)
            for name, number in results:
                if name in ROUNDED:
                    results[name, number] = [CASES[name][number](wide).astype(dtype)]
        return results

    check(run, jax.jit(reference), operands)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32, np.int32, np.uint64])
def test_a_cast_there_and_back_is_not_dropped(rng, dtype):
    """A runtime merges casts as it loads the file."""
    operands = operands_of(rng, np.dtype(dtype))[:1]

    def run(many):
        return {("cast", str(to)): many.astype(to).astype(dtype) for to in DTYPES}

    check(run, lambda many: run(jnp.asarray(many)), operands)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_floats_of_a_byte(rng, dtype):
    """Against NumPy, since XLA rounds some of these twice, and makes NaN of a -0 that a dtype lacks."""
    many = np.append(operands_of(rng, np.dtype(np.float32)).many, np.float32([464, 465, 61439, 61440, -65535]))

    def run(many):
        byte = many.astype(jnp.dtype(dtype))
        return {("cast",): byte.astype(np.float32), ("mul",): (byte * byte[::-1]).astype(np.float32)}

    with np.errstate(all="ignore"):
        check(run, run, [many])


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_integers_of_half_a_byte(rng, dtype):
    def run(floats, integers):
        rounded, wrapped = floats.astype(dtype), integers.astype(dtype)
        return {("cast", 0): rounded, ("cast", 1): wrapped, ("mul", 0): wrapped * wrapped[::-1]}

    check(run, jax.jit(run), [operands_of(rng, np.dtype(each)).many for each in (np.float32, np.int32)])
