"""Turns a kernel into a JAX primitive, whose backend is chosen when a program is lowered."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from sparsejax._core import jax_compat
from sparsejax._core.jax_compat import AbstractArray, Lowering
from sparsejax._kernels import sharding
from sparsejax._kernels.batching import Mapped
from sparsejax.backends._backend import Backend, Call, Declined
from sparsejax.backends._registry import candidates, warn_of_decline
from sparsejax.backends._settings import Settings

Result = TypeVar("Result")
Example = tuple[tuple[object, ...], dict[str, Hashable]]  # operands and parameters
KERNELS: dict[str, "Kernel[Any]"] = {}  # by the name of their primitive


class _Use(NamedTuple):
    """The static side of one call. The primitive's operands are the leaves of the kernel's."""

    structure: jax.tree_util.PyTreeDef
    parameters: tuple[tuple[str, Hashable], ...]
    settings: Settings
    mapped: Mapped

    def apply(self, function: Callable[..., Result], leaves: Iterable[object], **more: object) -> Result:
        return function(*self.structure.unflatten(leaves), **dict(self.parameters), **more)

    def one_sample(self, arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        return [self.mapped.one_sample(leaf, array) for leaf, array in enumerate(arrays)]

    def __repr__(self) -> str:
        return repr(dict(self.parameters, settings=self.settings, vmaps=len(self.mapped.levels)))


class Kernel(Generic[Result]):
    """A function `kernel(*operands, settings, **parameters)` of array pytrees and hashable parameters.

    Each function below is written for one element of a `vmap`. Batching and sharding are done here, for all kernels.

    Args:
        definition: its function in `backends.reference`, which also stands for it in the other backends' tables.
        shapes: `(*operands, **parameters)` to the result's `jax.ShapeDtypeStruct`s.
        empty: `(results' shapes, *operands, **parameters)` to the result, if any array has no entries. No backend
            sees such a call.
        examples: small calls that cover its cases. The conformance tests run them on every backend.
        transposes: for each operand in which it is linear, `(cotangent, *operands, settings, **parameters)` to that
            operand's cotangent. The operand itself is then only a shape. They give derivatives of every order.
            The cotangents are pytrees like the result and the operand.
        jvp: `(operands, tangents, settings, **parameters)` to the result and its tangent, if the kernel is not just
            linear in each of those operands. A tangent that is zero is `None`. With `"definition"`, JAX
            differentiates that, which suits a kernel that only second derivatives go through.
        builds_plans: every backend gives the same bits, so one that was named but cannot run is passed over.
    """

    def __init__(
        self,
        definition: Callable[..., Result],
        *,
        shapes: Callable[..., object],
        empty: Callable[..., Result],
        examples: Callable[[], Iterable[Example]],
        transposes: Mapping[int, Callable[..., object]] | None = None,
        jvp: Callable[..., tuple[Result, object]] | Literal["definition"] | None = None,
        builds_plans: bool = False,
    ) -> None:
        self.name, self.definition, self.examples = definition.__name__, definition, examples
        self.transposes, self.builds_plans = transposes or {}, builds_plans
        self._shapes, self._empty = shapes, empty
        self._jvp = self._defined_jvp if jvp == "definition" else jvp or self._linear_jvp
        self.differentiable = bool(transposes or jvp)
        self._primitive = jax_compat.define_primitive(
            f"sparsejax_{self.name}",
            abstract_eval=self._abstract_eval,
            batch=self._batch,
            lower=self._lower,
            jvp=self._differentiate if self.differentiable else None,
            transpose=self._transpose,
        )
        KERNELS[self._primitive.name] = self

    def __call__(self, *operands: object, settings: Settings, **parameters: Hashable) -> Result:
        leaves, structure = jax.tree.flatten(jax_compat.vary_together(operands))
        results = self._primitive.bind(*leaves, use=_Use(structure, tuple(parameters.items()), settings, Mapped()))
        return jax.tree.unflatten(jax.tree.structure(self._shapes(*operands, **parameters)), results)

    def linear_terms(self, operands: Sequence[object], tangents: Sequence[object], **options: Any) -> list[Result]:
        """The kernel with each operand in turn replaced by its tangent, unless that is `None`."""
        return [
            self(*operands[:index], tangent, *operands[index + 1 :], **options)
            for index, tangent in enumerate(tangents)
            if jax.tree.leaves(tangent)
        ]

    def exported_by(self, backend: Backend, *leaves: jax.Array, use: _Use) -> Sequence[jax.Array]:
        """What one of the primitive's equations becomes in a file for a CPU, whichever backend its caller named."""
        use = use._replace(settings=use.settings._replace(backend=backend))
        return self._lower(Lowering("cpu", exporting=True, partitioned=False), *leaves, use=use)

    def _linear_jvp(
        self, operands: Sequence[object], tangents: Sequence[object], **options: Any
    ) -> tuple[Result, object]:
        changing = {index for index, tangent in enumerate(tangents) if jax.tree.leaves(tangent)}
        assert changing <= set(self.transposes), f"{self.name} is not linear in all of the operands {changing}"
        return self(*operands, **options), jax.tree.map(add_all, *self.linear_terms(operands, tangents, **options))

    def _defined_jvp(
        self, operands: Sequence[object], tangents: Sequence[object], *, settings: Settings, **parameters: Hashable
    ) -> tuple[Result, object]:
        results, leaves = self._shapes(*operands, **parameters), jax.tree.leaves(operands)
        call = Call("other", False, leaves[0].dtype, settings.precision, settings.tiles, results)
        defined = (
            functools.partial(self._empty, results)
            if _any_empty(leaves, results)
            else functools.partial(self.definition, call)
        )
        change = jvp_of(functools.partial(defined, **parameters), operands, tangents)[1]
        return self(*operands, settings=settings, **parameters), change

    def _abstract_eval(self, *arrays: AbstractArray, use: _Use) -> list[AbstractArray]:
        sizes, axes = use.mapped.sizes([array.shape for array in arrays]), sharding.mesh_axes(use.mapped, arrays)
        results = jax.tree.leaves(use.apply(self._shapes, use.one_sample(arrays)))
        return [jax_compat.abstract_result(arrays, sizes + each.shape, each.dtype, axes) for each in results]

    def _batch(self, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, use: _Use) -> Sequence[jax.Array]:
        moved = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes, strict=True)]
        return self._primitive.bind(*moved, use=use._replace(mapped=use.mapped.with_outer(axes)))

    def _differentiate(
        self, leaves: Sequence[jax.Array], tangents: Sequence[jax.Array | None], *, use: _Use
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array | None]]:
        def one_sample(*pairs: tuple[jax.Array, jax.Array | None]) -> tuple[list[jax.Array], list[jax.Array | None]]:
            operands, changes = (use.structure.unflatten(part) for part in zip(*pairs, strict=True))
            result, change = self._jvp(operands, changes, settings=use.settings, **dict(use.parameters))
            return jax.tree.leaves(result), tangent_leaves(result, change)

        return use.mapped.vectorised(one_sample)(*zip(leaves, tangents, strict=True))

    def _transpose(
        self, cotangents: Sequence[jax.Array], leaves: Sequence[Any], wanted: Sequence[int], *, use: _Use
    ) -> list[jax.Array]:
        """The cotangents of the `wanted` leaves, which are only shapes."""
        shapes = use.one_sample(leaves)
        result = jax.tree.structure(use.apply(self._shapes, shapes))
        places = [(i, leaf) for i, part in enumerate(use.structure.children()) for leaf in range(part.num_leaves)]

        def one_sample(cotangents: Sequence[jax.Array], *known: jax.Array | None) -> list[jax.Array]:
            given = [shape if leaf is None else leaf for leaf, shape in zip(known, shapes, strict=True)]

            @functools.cache
            def slopes_of(operand: int) -> list[jax.Array]:
                rule = functools.partial(self.transposes[operand], jax.tree.unflatten(result, cotangents))
                return jax.tree.leaves(use.apply(rule, given, settings=use.settings))

            return [slopes_of(operand)[leaf] for operand, leaf in (places[index] for index in wanted)]

        with_cotangents = Mapped(tuple((True, *flags) for flags in use.mapped.levels))
        known = [None if index in wanted else leaf for index, leaf in enumerate(leaves)]
        results = with_cotangents.vectorised(one_sample)(cotangents, *known)
        # An operand that the samples share gets the sum of their cotangents.
        shared = [tuple(i for i, flags in enumerate(use.mapped.levels) if not flags[leaf]) for leaf in wanted]
        return [result.sum(axes) if axes else result for result, axes in zip(results, shared, strict=True)]

    def _lower(self, lowering: Lowering, *leaves: jax.Array, use: _Use) -> Sequence[jax.Array]:
        shapes, settings = use.one_sample(leaves), use.settings
        results = use.apply(self._shapes, shapes)
        call = Call(lowering.platform, lowering.exporting, shapes[0].dtype, settings.precision, settings.tiles, results)
        if settings.backend and not self.builds_plans and (reason := settings.backend.why_unavailable(call)):
            raise ValueError(f"backend={settings.backend.name!r} cannot run: {reason}. backend='xla' runs everywhere.")
        run = functools.partial(self._run, call, use)
        return (sharding.on_each_device(run, use.mapped, leaves) if lowering.partitioned else run)(*leaves)

    def _run(self, call: Call, use: _Use, *leaves: jax.Array) -> Sequence[jax.Array]:
        def on_leaves(function: Callable[..., Result], first: object) -> Callable[..., Sequence[jax.Array]]:
            return lambda *leaves: jax.tree.leaves(use.apply(functools.partial(function, first), leaves))

        if _any_empty(leaves, call.results):
            return use.mapped.vectorised(on_leaves(self._empty, call.results))(*leaves)
        for backend, function in candidates(self.definition, use.settings.backend, call):
            over_samples = use.mapped.vectorised if backend.takes_batches else use.mapped.looped
            try:
                return over_samples(on_leaves(function, call))(*leaves)
            except Declined as reason:
                if backend is use.settings.backend and reason.args:
                    warn_of_decline(backend, self.name, str(reason))
        raise AssertionError("a kernel's definition never declines")


def _any_empty(*trees: object) -> bool:
    return any(array.size == 0 for array in jax.tree.leaves(trees))


def jvp_of(
    function: Callable[..., Result], operands: Sequence[object], tangents: Sequence[object]
) -> tuple[Result, Result]:
    """`jax.jvp`, for tangents that are `None` where they are zero."""
    leaves, structure = jax.tree.flatten(operands)
    changes = {index: change for index, change in enumerate(tangent_leaves(operands, tangents)) if change is not None}

    def of_changing(changing: dict[int, jax.Array]) -> Result:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | changing).values()))

    return jax.jvp(of_changing, ({index: leaves[index] for index in changes},), (changes,))


def tangent_leaves(tree: object, tangent: object) -> list[jax.Array | None]:
    """The tangent of each leaf of `tree`, with `None` for those that are zero."""
    found: list[jax.Array | None] = []
    jax.tree.map(lambda _, change: found.append(change), tree, tangent)
    return found


def add_all(*terms: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, terms)
