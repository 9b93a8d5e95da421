"""The kernels of the layers that treat each row alone.

An activation's slope needs the values that went into it. So under a derivative the linear layer writes those too, and
the layer norm runs again without it. `layer_change` and `shift_change` never run in a training step, where reverse mode
turns them into their transposes, `layer_slopes` and `shift_slopes`.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from sparsejax._core import faults
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import ROW_ACTIVATIONS, Epilogue
from sparsejax._kernels import examples
from sparsejax._kernels.kernel import Example, Kernel, add_all
from sparsejax._kernels.results import shaped_like, zeros_unless_faulty
from sparsejax.backends import reference
from sparsejax.backends._settings import Settings
from sparsejax.backends.reference._row_wise import LayerParts

Tangent = jax.Array | None
LinearOperands = tuple[jax.Array, jax.Array, Epilogue, jax.Array]
NormOperands = tuple[jax.Array, Epilogue, jax.Array]
_ROWS, _CHANNELS = 70, 19  # in the examples


def _mask() -> jax.Array:
    return examples.scattered_rows()[2]


def _epilogues(draw: examples.Numbers, scale: jax.Array | None) -> Iterator[Epilogue]:
    for activation, residual in (("identity", None), ("exact_gelu", None), ("silu", draw(_ROWS, _CHANNELS))):
        yield Epilogue(faults.NONE, scale, draw(_CHANNELS), residual, activation=activation)


def _empty_layer(result: ShapeDtypeStruct, *operands: object, **parameters: object) -> jax.Array:
    *_, epilogue, mask = operands
    assert isinstance(epilogue, Epilogue)
    return epilogue.finish(jnp.zeros(result.shape, accumulator_dtype(result.dtype)), jnp.asarray(mask)).astype(
        result.dtype
    )


def _unactivated(epilogue: Epilogue) -> Epilogue:
    return dataclasses.replace(epilogue, activation="identity")


def _ended_change(
    terms: list[jax.Array],
    residual: Tangent,
    values: jax.Array,
    epilogue: Epilogue,
    mask: jax.Array,
    settings: Settings,
) -> jax.Array:
    """A result's tangent, from the `terms` of that of its sums, and that of its `residual`."""
    change = add_all(*terms, *([] if residual is None else [Epilogue(epilogue.fault).finish(residual, mask)]))
    if epilogue.activation == "identity":
        return change
    return activation_change(change, values, epilogue.fault, mask, settings=settings, activation=epilogue.activation)


def _linear_shape(
    features: jax.Array, kernel: jax.Array, epilogue: Epilogue, mask: jax.Array, *, flipped: bool
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((len(mask), kernel.shape[not flipped]), features.dtype)


def _linear_examples() -> Iterator[Example]:
    draw = examples.Numbers()
    for epilogue in _epilogues(draw, None):
        yield (draw(_ROWS, 6), draw(6, _CHANNELS), epilogue, _mask()), {"flipped": False}
    yield (draw(_ROWS, 6), draw(_CHANNELS, 6), Epilogue(faults.NONE), _mask()), {"flipped": True}


def _linear_jvp(
    operands: LinearOperands, tangents: tuple[Tangent, Tangent, Epilogue, None], *, settings: Settings, flipped: bool
) -> tuple[jax.Array, jax.Array]:
    features, kernel, epilogue, mask = operands
    bare = Epilogue(epilogue.fault)
    terms = linear.linear_terms((features, kernel, bare, mask), tangents[:2], settings=settings, flipped=flipped)
    if (shift := tangents[2].shift) is not None:
        terms.append(shift_change(shift, epilogue.fault, mask, settings=settings, dtype=features.dtype))
    if epilogue.activation == "identity":
        result = values = linear(*operands, settings=settings, flipped=flipped)
    else:
        result, values = linear_with_values(*operands, settings=settings, flipped=flipped)
    return result, _ended_change(terms, tangents[2].residual, values, epilogue, mask, settings)


def _for_features(
    cotangent: jax.Array,
    _: object,
    kernel: jax.Array,
    bare: Epilogue,
    mask: jax.Array,
    *,
    settings: Settings,
    flipped: bool,
) -> jax.Array:
    return linear(cotangent, kernel, bare, mask, settings=settings, flipped=not flipped)


def _for_kernel(
    cotangent: jax.Array,
    features: jax.Array,
    _: object,
    bare: Epilogue,
    mask: jax.Array,
    *,
    settings: Settings,
    flipped: bool,
) -> jax.Array:
    sides = (cotangent, features) if flipped else (features, cotangent)
    return linear_grad(*sides, bare.fault, mask, settings=settings)


linear: Kernel[jax.Array] = Kernel(
    reference.linear,
    shapes=_linear_shape,
    empty=_empty_layer,
    examples=_linear_examples,
    transposes={0: _for_features, 1: _for_kernel},
    jvp=_linear_jvp,
)


def _empty_with_values(
    results: tuple[ShapeDtypeStruct, ...],
    features: jax.Array,
    kernel: jax.Array,
    epilogue: Epilogue,
    mask: jax.Array,
    *,
    flipped: bool,
) -> tuple[jax.Array, jax.Array]:
    return _empty_layer(results[0], epilogue, mask), _empty_layer(results[1], _unactivated(epilogue), mask)


linear_with_values: Kernel[tuple[jax.Array, jax.Array]] = Kernel(
    reference.linear_with_values,
    shapes=lambda *operands, flipped: (_linear_shape(*operands, flipped=flipped),) * 2,
    empty=_empty_with_values,
    examples=_linear_examples,
    jvp="definition",
)


def _linear_grad_shape(features: jax.Array, cotangent: jax.Array, *rest: object) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((features.shape[1], cotangent.shape[1]), features.dtype)


def _linear_grad_examples() -> Iterator[Example]:
    draw = examples.Numbers()
    yield (draw(_ROWS, 6), draw(_ROWS, _CHANNELS), faults.NONE, _mask()), {}


def _transposed_grad(
    kernel: jax.Array,
    features: jax.Array,
    cotangent: jax.Array,
    fault: jax.Array,
    mask: jax.Array,
    *,
    settings: Settings,
    flipped: bool,
) -> jax.Array:
    return linear(cotangent if flipped else features, kernel, Epilogue(fault), mask, settings=settings, flipped=flipped)


linear_grad: Kernel[jax.Array] = Kernel(
    reference.linear_grad,
    shapes=_linear_grad_shape,
    empty=zeros_unless_faulty,
    examples=_linear_grad_examples,
    transposes={
        0: functools.partial(_transposed_grad, flipped=True),
        1: functools.partial(_transposed_grad, flipped=False),
    },
)


def _shift_change_examples() -> Iterator[Example]:
    yield (examples.Numbers()(_CHANNELS), faults.NONE, _mask()), {"dtype": np.dtype(np.float32)}


shift_change: Kernel[jax.Array] = Kernel(
    reference.shift_change,
    shapes=lambda shift, fault, mask, dtype: ShapeDtypeStruct((len(mask), shift.shape[0]), dtype),
    empty=zeros_unless_faulty,
    examples=_shift_change_examples,
    transposes={0: lambda cotangent, _, *rest, settings, dtype: shift_slopes(cotangent, *rest, settings=settings)},
)


def _shift_slopes_examples() -> Iterator[Example]:
    yield (examples.Numbers()(_ROWS, _CHANNELS), faults.NONE, _mask()), {}


shift_slopes: Kernel[jax.Array] = Kernel(
    reference.shift_slopes,
    shapes=lambda cotangent, *_: ShapeDtypeStruct(cotangent.shape[1:], accumulator_dtype(cotangent.dtype)),
    empty=zeros_unless_faulty,
    examples=_shift_slopes_examples,
    transposes={
        0: lambda shift, rows, *rest, settings: shift_change(shift, *rest, settings=settings, dtype=rows.dtype)
    },
)


def _layer_norm_examples() -> Iterator[Example]:
    draw = examples.Numbers()
    for epilogue in _epilogues(draw, draw(_CHANNELS)):
        yield (draw(_ROWS, _CHANNELS) + 2, epilogue, _mask()), {"epsilon": 0.25}


def _layer_norm_jvp(
    operands: NormOperands, tangents: tuple[Tangent, Epilogue, None], *, settings: Settings, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    features, epilogue, mask = operands
    assert epilogue.scale is not None and epilogue.shift is not None
    given, terms = (tangents[0], tangents[1].scale, tangents[1].shift), []
    if jax.tree.leaves(given):
        parts = zip(given, (features, epilogue.scale, epilogue.shift), strict=True)
        changes = LayerParts._make(jnp.zeros_like(part) if change is None else change for change, part in parts)
        terms = [
            layer_change(changes, features, epilogue.scale, epilogue.fault, mask, settings=settings, epsilon=epsilon)
        ]
    result = values = layer_norm(*operands, settings=settings, epsilon=epsilon)
    if epilogue.activation != "identity":
        values = layer_norm(features, _unactivated(epilogue), mask, settings=settings, epsilon=epsilon)
    return result, _ended_change(terms, tangents[1].residual, values, epilogue, mask, settings)


layer_norm: Kernel[jax.Array] = Kernel(
    reference.layer_norm, shapes=shaped_like, empty=_empty_layer, examples=_layer_norm_examples, jvp=_layer_norm_jvp
)


def _layer_change_examples() -> Iterator[Example]:
    draw = examples.Numbers()
    changes = LayerParts(draw(_ROWS, _CHANNELS), draw(_CHANNELS), draw(_CHANNELS))
    yield (changes, draw(_ROWS, _CHANNELS), draw(_CHANNELS), faults.NONE, _mask()), {"epsilon": 0.25}


layer_change: Kernel[jax.Array] = Kernel(
    reference.layer_change,
    shapes=lambda changes, *_, epsilon: shaped_like(changes.features),
    empty=zeros_unless_faulty,
    examples=_layer_change_examples,
    transposes={0: lambda cotangent, _, *rest, **options: layer_slopes(cotangent, *rest, **options)},
    jvp="definition",
)


def _layer_slopes_examples() -> Iterator[Example]:
    for (changes, *rest), parameters in _layer_change_examples():
        yield (jax.tree.leaves(changes)[0], *rest), parameters


layer_slopes: Kernel[LayerParts] = Kernel(
    reference.layer_slopes,
    shapes=lambda cotangent, features, scale, *_, epsilon: LayerParts._make(map(shaped_like, (features, scale, scale))),
    empty=zeros_unless_faulty,
    examples=_layer_slopes_examples,
    transposes={0: lambda changes, _, *rest, **options: layer_change(changes, *rest, **options)},
    jvp="definition",
)


def _activation_examples(arrays: int) -> Iterator[Example]:
    draw = examples.Numbers()
    for activation in ROW_ACTIVATIONS[1:]:
        yield (*(3 * draw(_ROWS, _CHANNELS) for _ in range(arrays)), faults.NONE, _mask()), {"activation": activation}


def _activate_jvp(
    operands: tuple[jax.Array, ...], tangents: tuple[Tangent, ...], *, settings: Settings, activation: str
) -> tuple[jax.Array, jax.Array]:
    result = activate(*operands, settings=settings, activation=activation)
    return result, activation_change(tangents[0], *operands, settings=settings, activation=activation)


activate: Kernel[jax.Array] = Kernel(
    reference.activate,
    shapes=shaped_like,
    empty=zeros_unless_faulty,
    examples=functools.partial(_activation_examples, 1),
    jvp=_activate_jvp,
)

activation_change: Kernel[jax.Array] = Kernel(
    reference.activation_change,
    shapes=shaped_like,
    empty=zeros_unless_faulty,
    examples=functools.partial(_activation_examples, 2),
    transposes={0: lambda cotangent, _, *rest, **options: activation_change(cotangent, *rest, **options)},
    jvp="definition",
)
