"""The kernels that have a Pallas version. `backends.reference` defines them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from pallas_kernels.pallas import conv as conv_programs
from pallas_kernels.pallas import pool as pool_programs
from pallas_kernels.tiles import conv_tiling
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends import reference
from sparsejax.backends._backend import Call, Declined, Table
from sparsejax.backends.gpu import _launch, _schedule
from sparsejax.backends.reference._conv import transposed
from sparsejax.backends.reference._quantised import by_way_of

Result = TypeVar("Result")


def table(interpret: bool) -> Table:
    functions: Table = {
        reference.conv: conv,
        reference.integer_conv: integer_conv,
        reference.kernel_grad: kernel_grad,
        reference.edge_dots: edge_dots,
        reference.max_pool: max_pool,
        reference.unpool: unpool,
    }
    bound = {definition: functools.partial(function, interpret) for definition, function in functions.items()}
    return bound | {
        reference.feature_grad: functools.partial(transposed, bound[reference.conv]),
        reference.quantised_conv: functools.partial(by_way_of, bound[reference.integer_conv]),
    }


def conv(
    interpret: bool,
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    weights: jax.Array | None,
    epilogue: Epilogue,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    if epilogue.residual is not None:
        raise Declined
    sums_dtype = accumulator_dtype(features.dtype)
    epilogue = epilogue.with_fault_in_shift(kernel.shape[2], sums_dtype)
    # The program rounds as it stores, and passes back a block of each vector.
    factors, structure = jax.tree.flatten(dataclasses.replace(epilogue, shift=None, dtype=None))

    def finish(sums: jax.Array, shift: jax.Array, *factors: jax.Array) -> jax.Array:
        return dataclasses.replace(jax.tree.unflatten(structure, factors), shift=shift).arithmetic(sums)

    assert epilogue.shift is not None
    return _launch.gather_matmul(
        functools.partial(conv_programs.gather_matmul, finish=finish, interpret=interpret),
        *(call, features, kernel, epilogue.shift, edges, groups),
        None if weights is None else _schedule.runs(edges, weights),
        tuple(factors),
        may_split=epilogue.only_shifts and sums_dtype != jnp.int32,
    )


def integer_conv(
    interpret: bool, call: Call, codes: jax.Array, kernel: jax.Array, epilogue: Epilogue, edges: Edges, *, groups: int
) -> jax.Array:
    return conv(interpret, call, codes, kernel, None, epilogue, edges, groups=groups)


def kernel_grad(
    interpret: bool,
    call: Call,
    features: jax.Array,
    cotangent: jax.Array,
    weights: jax.Array | None,
    fault: jax.Array,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    program = functools.partial(conv_programs.pair_products, interpret=interpret)
    return _launch.pair_products(program, call, features, cotangent, fault, edges, groups, weights)


def edge_dots(
    interpret: bool,
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    cotangent: jax.Array,
    fault: jax.Array,
    edges: Edges,
) -> jax.Array:
    dots = _launch.launch(
        conv_programs.pair_dots,
        *(features, kernel.reshape(-1, kernel.shape[2]), cotangent, *_schedule.pair_rows(edges), *edges.spans()),
        out=jax.ShapeDtypeStruct((edges.capacity, 1), call.results.dtype),
        tiling=conv_tiling(call.dtype, kernel.shape, 1, edges.capacity, _launch.capability(), dict(call.tiles)),
        precision=call.precision,
        interpret=interpret,
    )
    return Epilogue(fault).finish(jnp.where(edges.pair_taps() < edges.taps, dots[:, 0], 0))


def max_pool(
    interpret: bool, call: Call, features: jax.Array, fault: jax.Array, edges: Edges, *, with_winners: bool
) -> tuple[jax.Array, jax.Array | None]:
    program = functools.partial(pool_programs.gather_max, with_winners=with_winners, interpret=interpret)
    return _pool(program, call, fault, edges, features)


def unpool(
    interpret: bool, call: Call, values: jax.Array, winners: jax.Array, fault: jax.Array, edges: Edges
) -> jax.Array:
    return _pool(functools.partial(pool_programs.gather_won, interpret=interpret), call, fault, edges, values, winners)


def _pool(program: Callable[..., Result], call: Call, fault: jax.Array, edges: Edges, *operands: jax.Array) -> Result:
    channels = operands[0].shape[1]
    tiling, schedule = _launch.tiled_schedule(call, (edges.taps, 1, channels), channels, edges, may_split=False)
    gain = Epilogue(fault).finish(jnp.ones(1, jnp.float32))
    out = jax.ShapeDtypeStruct((edges.target.capacity, channels), call.dtype)
    return _launch.launch(program, *operands, gain, schedule, edges.target.active[None], out=out, tiling=tiling)
