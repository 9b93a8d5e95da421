"""The same as `_calls.py`, for the layers that treat each row alone. Their handlers are in `row_handlers.cc`."""

import jax
import numpy as np

from sparsejax._core.epilogue import ROW_ACTIVATIONS, Epilogue
from sparsejax.backends import reference
from sparsejax.backends._backend import Call, Declined, Table
from sparsejax.backends.native._handlers import ABSENT, run
from sparsejax.backends.reference._row_wise import LayerParts


def linear(
    isa: str, call: Call, features: jax.Array, kernel: jax.Array, epilogue: Epilogue, mask: jax.Array, *, flipped: bool
) -> jax.Array:
    both = call._replace(results=(call.results, ABSENT))
    return linear_with_values(isa, both, features, kernel, epilogue, mask, flipped=flipped)[0]


def linear_with_values(
    isa: str, call: Call, features: jax.Array, kernel: jax.Array, epilogue: Epilogue, mask: jax.Array, *, flipped: bool
) -> tuple[jax.Array, jax.Array]:
    operands = epilogue.fault, mask, _narrow(features), kernel, epilogue.shift, epilogue.residual
    activation = ROW_ACTIVATIONS.index(epilogue.activation)
    return run("linear", call.results, *operands, isa=isa, activation=activation, flipped=flipped)


def linear_grad(
    isa: str, call: Call, features: jax.Array, cotangent: jax.Array, fault: jax.Array, mask: jax.Array
) -> jax.Array:
    return run("linear_grad", call.results, fault, mask, _narrow(features), cotangent, isa=isa)


def layer_norm(
    isa: str, call: Call, features: jax.Array, epilogue: Epilogue, mask: jax.Array, *, epsilon: float
) -> jax.Array:
    operands = epilogue.fault, mask, _narrow(features), epilogue.scale, epilogue.shift, epilogue.residual
    activation = ROW_ACTIVATIONS.index(epilogue.activation)
    return run("layer_norm", call.results, *operands, isa=isa, activation=activation, epsilon=np.float32(epsilon))


def layer_slopes(
    isa: str,
    call: Call,
    cotangent: jax.Array,
    features: jax.Array,
    scale: jax.Array,
    fault: jax.Array,
    mask: jax.Array,
    *,
    epsilon: float,
) -> LayerParts:
    operands = fault, mask, _narrow(features), scale, cotangent
    return run("layer_slopes", call.results, *operands, isa=isa, epsilon=np.float32(epsilon))


def activate(
    isa: str, call: Call, values: jax.Array, fault: jax.Array, mask: jax.Array, *, activation: str
) -> jax.Array:
    return activation_change(isa, call, None, values, fault, mask, activation=activation)


def activation_change(
    isa: str,
    call: Call,
    change: jax.Array | None,
    values: jax.Array,
    fault: jax.Array,
    mask: jax.Array,
    *,
    activation: str,
) -> jax.Array:
    number = ROW_ACTIVATIONS.index(activation)
    return run("activate", call.results, fault, mask, _narrow(values), change, isa=isa, activation=number)


def _narrow(features: jax.Array) -> jax.Array:
    """The vector code's exponentials have only the digits of float32."""
    if features.dtype == np.float64:
        raise Declined("it has no float64 linear layers or layer norms")
    return features


TABLE: Table = {
    reference.linear: linear,
    reference.linear_with_values: linear_with_values,
    reference.linear_grad: linear_grad,
    reference.layer_norm: layer_norm,
    reference.layer_slopes: layer_slopes,
    reference.activate: activate,
    reference.activation_change: activation_change,
}
