"""The convolution, and the gradients for its features, its kernel and its edge weights.

All four are slopes of one sum over the pairs, `weight * (features[source] @ kernel[tap]) . cotangent[target]`, which
is linear in each of its four arrays. So the transposes of each are the others, and derivatives of every order follow.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from sparsejax._core import faults
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.jax_compat import vary_together
from sparsejax._kernels import examples
from sparsejax._kernels.kernel import Example, Kernel, Result, add_all, jvp_of
from sparsejax._kernels.results import zeros_unless_faulty
from sparsejax.backends import reference
from sparsejax.backends._settings import Settings

Weights = jax.Array | None  # [pairs], for a neighbour list


@dataclasses.dataclass(frozen=True)
class _Sum:
    """The sum above. Each method is its slope for one array, which it does not read."""

    features: jax.Array
    kernel: jax.Array
    cotangent: jax.Array
    weights: Weights
    fault: faults.Record
    edges: Edges
    settings: Settings
    groups: int = 1

    def for_cotangent(self) -> jax.Array:
        operands = self.features, self.kernel, self.weights, Epilogue(self.fault), self.edges
        return conv(*operands, settings=self.settings, groups=self.groups)

    def for_features(self) -> jax.Array:
        operands = self.cotangent, self.kernel, self.weights, self.fault, self.edges
        return feature_grad(*operands, settings=self.settings, groups=self.groups)

    def for_kernel(self) -> jax.Array:
        operands = self.features, self.cotangent, self.weights, self.fault, self.edges
        return kernel_grad(*operands, settings=self.settings, groups=self.groups)

    def for_weights(self) -> jax.Array:
        assert self.groups == 1, "a neighbour list has no groups"
        return edge_dots(self.features, self.kernel, self.cotangent, self.fault, self.edges, settings=self.settings)

    def for_epilogue(self) -> Epilogue:
        """The convolution's shift adds a term of its own, `shift . cotangent[target]` for each active target."""
        wide = accumulator_dtype(self.cotangent.dtype)
        active = jnp.where(self.edges.target.mask()[:, None], self.cotangent, 0).astype(wide)
        return Epilogue(self.fault, shift=Epilogue(self.fault).finish(active.sum(0)))


def _transposes(as_sum: Callable[..., _Sum], *slopes: Callable[[_Sum], object]) -> dict[int, Callable[..., object]]:
    """For the first operands in turn. `as_sum` names a kernel's cotangent and operands as the sum does."""
    return {
        operand: lambda *arrays, slope=slope, **options: slope(as_sum(*arrays, **options))
        for operand, slope in enumerate(slopes)
    }


def _conv_as_sum(
    cotangent: jax.Array,
    features: jax.Array,
    kernel: jax.Array,
    weights: Weights,
    epilogue: Epilogue,
    edges: Edges,
    **options: Any,
) -> _Sum:
    assert epilogue.only_shifts, "a convolution with more of an epilogue is not linear"
    return _Sum(features, kernel, cotangent.astype(features.dtype), weights, epilogue.fault, edges, **options)


def conv_jvp(operands: Sequence[Any], tangents: Sequence[Any], **options: Any) -> tuple[jax.Array, jax.Array]:
    features, kernel, weights, epilogue, edges = operands
    if not epilogue.only_shifts:
        return _unfused_jvp(operands, tangents, **options)
    unshifted = dataclasses.replace(epilogue, shift=None)
    terms = conv.linear_terms((features, kernel, weights, unshifted, edges), tangents[:3], **options)
    result = conv(*operands, **options)
    if (shift := tangents[3].shift) is not None:
        rows = jnp.broadcast_to(shift[None], result.shape)
        terms.append(Epilogue(epilogue.fault, dtype=result.dtype).finish(rows, edges.target.mask()))
    return result, add_all(*terms)


def _unfused_jvp(operands: Sequence[Any], tangents: Sequence[Any], **options: Any) -> tuple[jax.Array, jax.Array]:
    """Runs the epilogue apart from the sums, so that JAX can differentiate it."""

    def unfused(
        features: jax.Array, kernel: jax.Array, weights: Weights, epilogue: Epilogue, edges: Edges
    ) -> jax.Array:
        plain = Epilogue(epilogue.fault, dtype=accumulator_dtype(features.dtype))
        sums = conv(features, kernel, weights, plain, edges, **options)
        return epilogue.finish(sums, edges.target.mask()).astype(epilogue.dtype or features.dtype)

    return jvp_of(unfused, operands, tangents)


def conv_shapes(
    features: jax.Array, kernel: jax.Array, weights: Weights, epilogue: Epilogue, edges: Edges, *, groups: int
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((edges.target.capacity, kernel.shape[2]), epilogue.dtype or features.dtype)


def empty_conv(result: ShapeDtypeStruct, features: jax.Array, *operands: Any, groups: int) -> jax.Array:
    *_, epilogue, edges = operands
    sums = jnp.zeros(result.shape, accumulator_dtype(features.dtype))
    return epilogue.finish(sums, edges.target.mask()).astype(result.dtype)


def _conv_examples() -> Iterator[Example]:
    draw, lattice, listed = examples.Numbers(), examples.lattice_edges(), examples.listed_edges()
    rows, sound = lattice.source.capacity, faults.NONE
    features, kernel = draw(rows, 6), draw(lattice.taps, 3, 4)
    yield (features, kernel, None, Epilogue(sound, shift=draw(4)), lattice), {"groups": 2}
    for activation, residual in (("relu", None), ("h_swish", draw(lattice.target.capacity, 4))):
        epilogue = Epilogue(sound, draw(4), draw(4), residual, activation=activation)
        yield (features, kernel, None, epilogue, lattice), {"groups": 2}
    yield (draw(rows, 3), kernel, draw(listed.capacity), Epilogue(sound), listed), {"groups": 1}


conv: Kernel[jax.Array] = Kernel(
    reference.conv,
    shapes=conv_shapes,
    empty=empty_conv,
    examples=_conv_examples,
    transposes=_transposes(_conv_as_sum, _Sum.for_features, _Sum.for_kernel, _Sum.for_weights, _Sum.for_epilogue),
    jvp=conv_jvp,
)


class Remake(Protocol):
    """A pytree from which some features can be written again."""

    def run(self, *after: jax.Array) -> jax.Array: ...


def convolve(
    features: jax.Array,
    kernel: jax.Array,
    weights: Weights,
    epilogue: Epilogue,
    edges: Edges,
    remake: Remake | None = None,
    *,
    settings: Settings,
    groups: int,
) -> jax.Array:
    """`conv` as the public functions call it: under a `jax.custom_vjp`, unless forward mode was asked for.

    The kernel's own rules give the same gradients. The wrapper states the backward pass outright, so that training does
    not depend on how a release of JAX splits and transposes those rules. It keeps any `remake` in the features' place.
    """
    return with_backward_pass(conv, (features, kernel, weights, epilogue, edges), remake, settings, groups)


Operands = tuple[jax.Array, jax.Array, Weights, Epilogue, Edges]


def with_backward_pass(
    run: Kernel[Result], operands: tuple[Any, ...], remake: Remake | None, settings: Settings, groups: int
) -> Result:
    """`convolve` for any kernel whose operands and results begin with those of `conv`. The rest get no gradient."""
    if settings.forward_mode or not operands[3].only_shifts:
        return run(*operands, settings=settings, groups=groups)
    operands = vary_together(operands)
    return _conv_with_vjp(run, settings, groups, operands[:5], operands[5:], remake)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _conv_with_vjp(
    run: Kernel[Any], settings: Settings, groups: int, operands: Operands, more: tuple[Any, ...], remake: Remake | None
) -> Any:
    return run(*operands, *more, settings=settings, groups=groups)


def _forward(
    run: Kernel[Any], settings: Settings, groups: int, operands: Operands, more: tuple[Any, ...], remake: Remake | None
) -> tuple[Any, Any]:
    # It calls the kernel itself, whose own rules then serve any derivative around this one.
    results = run(*operands, *more, settings=settings, groups=groups)
    return results, (remake, None if remake else operands[0], *operands[1:])


def _backward(run: Kernel[Any], settings: Settings, groups: int, kept: Any, cotangents: Any) -> tuple[object, ...]:
    (remake, features, kernel, weights, epilogue, edges), cotangent = kept, jax.tree.leaves(cotangents)[0]
    if remake:  # waiting for the cotangent keeps the compiler from doing it in the forward pass
        features = remake.run(cotangent).astype(kernel.dtype)
    total = _conv_as_sum(cotangent, features, kernel, weights, epilogue, edges, settings=settings, groups=groups)
    weights = None if weights is None else total.for_weights()
    no_slopes = jax.tree.map(lambda _: None, epilogue)
    slopes = no_slopes if epilogue.shift is None else dataclasses.replace(no_slopes, shift=total.for_epilogue().shift)
    return (total.for_features(), total.for_kernel(), weights, slopes, None), None, None


_conv_with_vjp.defvjp(_forward, _backward)


def _feature_grad_as_sum(
    features: jax.Array, cotangent: jax.Array, kernel: jax.Array, *rest: Any, **options: Any
) -> _Sum:
    return _Sum(features, kernel, cotangent, *rest, **options)


def _feature_grad_shapes(
    cotangent: jax.Array, kernel: jax.Array, weights: Weights, fault: jax.Array, edges: Edges, *, groups: int
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((edges.source.capacity, groups * kernel.shape[1]), cotangent.dtype)


def _empty_feature_grad(result: ShapeDtypeStruct, *operands: Any, groups: int) -> jax.Array:
    *_, fault, edges = operands
    return Epilogue(fault).finish(jnp.zeros_like(result), edges.source.mask())


def _feature_grad_examples() -> Iterator[Example]:
    draw, lattice, listed = examples.Numbers(), examples.lattice_edges(), examples.listed_edges()
    cotangent, kernel = draw(lattice.target.capacity, 4), draw(lattice.taps, 3, 4)
    yield (cotangent, kernel, None, faults.NONE, lattice), {"groups": 2}
    yield (cotangent, kernel, draw(listed.capacity), faults.NONE, listed), {"groups": 1}


feature_grad: Kernel[jax.Array] = Kernel(
    reference.feature_grad,
    shapes=_feature_grad_shapes,
    empty=_empty_feature_grad,
    examples=_feature_grad_examples,
    transposes=_transposes(_feature_grad_as_sum, _Sum.for_cotangent, _Sum.for_kernel, _Sum.for_weights),
)


def _kernel_grad_as_sum(
    kernel: jax.Array, features: jax.Array, cotangent: jax.Array, *rest: Any, **options: Any
) -> _Sum:
    return _Sum(features, kernel, cotangent, *rest, **options)


def _kernel_grad_shapes(
    features: jax.Array, cotangent: jax.Array, weights: Weights, fault: jax.Array, edges: Edges, *, groups: int
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((edges.taps, features.shape[1] // groups, cotangent.shape[1]), features.dtype)


def _kernel_grad_examples() -> Iterator[Example]:
    draw, lattice, listed = examples.Numbers(), examples.lattice_edges(), examples.listed_edges()
    rows, cotangent = lattice.source.capacity, draw(lattice.target.capacity, 4)
    yield (draw(rows, 6), cotangent, None, faults.NONE, lattice), {"groups": 2}
    yield (draw(rows, 3), cotangent, draw(listed.capacity), faults.NONE, listed), {"groups": 1}


kernel_grad: Kernel[jax.Array] = Kernel(
    reference.kernel_grad,
    shapes=_kernel_grad_shapes,
    empty=zeros_unless_faulty,
    examples=_kernel_grad_examples,
    transposes=_transposes(_kernel_grad_as_sum, _Sum.for_features, _Sum.for_cotangent, _Sum.for_weights),
)


def _edge_dots_as_sum(
    weights: jax.Array, features: jax.Array, kernel: jax.Array, cotangent: jax.Array, *rest: Any, **options: Any
) -> _Sum:
    return _Sum(features, kernel, cotangent, weights, *rest, **options)


def _edge_dots_shapes(
    features: jax.Array, kernel: jax.Array, cotangent: jax.Array, fault: jax.Array, edges: Edges
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((edges.capacity,), accumulator_dtype(features.dtype))


def _edge_dots_examples() -> Iterator[Example]:
    draw, edges = examples.Numbers(), examples.listed_edges()
    arrays = draw(edges.source.capacity, 3), draw(edges.taps, 3, 4), draw(edges.target.capacity, 4)
    yield (*arrays, faults.NONE, edges), {}


edge_dots: Kernel[jax.Array] = Kernel(
    reference.edge_dots,
    shapes=_edge_dots_shapes,
    empty=zeros_unless_faulty,
    examples=_edge_dots_examples,
    transposes=_transposes(_edge_dots_as_sum, _Sum.for_features, _Sum.for_kernel, _Sum.for_cotangent),
)


def _integer_conv_shapes(
    codes: jax.Array, kernel: jax.Array, epilogue: Epilogue, edges: Edges, *, groups: int
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((edges.target.capacity, kernel.shape[2]), np.int32 if epilogue.scale is None else np.int8)


def _integer_conv_examples() -> Iterator[Example]:
    draw, edges = examples.Numbers(), examples.lattice_edges()
    arrays = draw.codes(edges.source.capacity, 6), draw.codes(edges.taps, 3, 4)
    shift, scale = 99 * draw.codes(4).astype(np.int32), abs(draw(4)) / 200
    yield (*arrays, Epilogue(faults.NONE, shift=shift), edges), {"groups": 2}
    yield (
        (*arrays, Epilogue(faults.NONE, scale, shift, gate_scale=scale / 30, activation="h_swish"), edges),
        {"groups": 2},
    )


integer_conv: Kernel[jax.Array] = Kernel(
    reference.integer_conv, shapes=_integer_conv_shapes, empty=empty_conv, examples=_integer_conv_examples
)


def _quantised_conv_shapes(
    features: jax.Array, gains: jax.Array, kernel: jax.Array, epilogue: Epilogue, edges: Edges, *, groups: int
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((edges.target.capacity, kernel.shape[2]), epilogue.dtype)


def _quantised_conv_examples() -> Iterator[Example]:
    draw, edges = examples.Numbers(), examples.lattice_edges()
    for groups, outputs, activation in ((2, 4, "relu"), (6, 6, "identity")):
        vectors, residual = (draw(outputs) / 9999, draw(outputs)), draw(edges.target.capacity, outputs)
        epilogue = Epilogue(faults.NONE, *vectors, residual, activation=activation, dtype=np.float32)
        arrays = draw(edges.source.capacity, 6), 70 * abs(draw(6)), draw.codes(edges.taps, 6 // groups, outputs)
        yield (*arrays, epilogue, edges), {"groups": groups}


quantised_conv: Kernel[jax.Array] = Kernel(
    reference.quantised_conv,
    shapes=_quantised_conv_shapes,
    empty=empty_conv,
    examples=_quantised_conv_examples,
    jvp="definition",
)
