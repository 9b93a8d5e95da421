"""The kernels of the norms.

`affine_change` and `row_change` never run in a training step. `_ops/normalise.py` writes its tangents with them, and
reverse mode then turns them into their transposes, `affine_slopes` and `row_slopes`.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from sparsejax._core import faults
from sparsejax._core.affine import Affine, Pair, Statistics
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.sample_rows import SampleRows
from sparsejax._kernels import examples
from sparsejax._kernels.kernel import Example, Kernel
from sparsejax._kernels.results import shaped_like, zeros_unless_faulty
from sparsejax.backends import reference
from sparsejax.backends._settings import Settings

RowPair = tuple[jax.Array, jax.Array | None]  # for the features and any residual


def _sums_of(features: jax.Array, rows: SampleRows) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((rows.samples, features.shape[1]), accumulator_dtype(features.dtype))


def _affine_examples() -> Iterator[tuple[Affine, SampleRows]]:
    draw, (_, batch, mask) = examples.Numbers(), examples.scattered_rows()
    order = jnp.asarray(np.argsort(np.where(mask, batch, 3), stable=True), jnp.int32)
    whole, by_sample = SampleRows(mask), SampleRows(mask, batch, order, samples=3)  # the last sample has no row
    features = draw(len(mask), 19)
    for rows, activation, given in (
        (whole, "identity", ()),
        (by_sample, "relu", ("scale", "bias")),
        (whole, "relu", ("scale", "result")),
        (by_sample, "h_swish", ("bias", "residual")),
    ):
        centre, drift, spread = (draw(rows.samples, 19) for _ in range(3))
        size = jnp.broadcast_to(rows.counts()[:, None], centre.shape).astype(centre.dtype)
        statistics = Statistics(centre, drift / 8, 0.5 + abs(spread), size)
        scale, bias, residual, result = (
            draw(*shape) if name in given else None
            for name, shape in {
                "scale": [19],
                "bias": [19],
                "residual": features.shape,
                "result": features.shape,
            }.items()
        )
        yield Affine(features, statistics, scale, bias, residual, result, activation=activation, epsilon=0.25), rows


def _some_sums(affine: Affine) -> Pair:
    return jnp.cos(affine.statistics.centre), jnp.sin(affine.statistics.var)


def _moments_shapes(features: jax.Array, fault: jax.Array, rows: SampleRows) -> object:
    return Statistics._make([_sums_of(features, rows)] * len(Statistics._fields))


def _moments_examples() -> Iterator[Example]:
    for affine, rows in list(_affine_examples())[:2]:
        yield (affine.features + 2, faults.NONE, rows), {}


moments: Kernel[Statistics] = Kernel(
    reference.moments, shapes=_moments_shapes, empty=zeros_unless_faulty, examples=_moments_examples
)


def _follow_examples() -> Iterator[Example]:
    affine, _ = next(_affine_examples())
    yield ((affine.features[0], abs(affine.features[1])), affine.statistics), {"momentum": 0.75}


follow_statistics: Kernel[Pair] = Kernel(
    reference.follow_statistics,
    shapes=lambda running, statistics, momentum: jax.tree.map(shaped_like, running),
    empty=lambda results, running, statistics, momentum: running,
    examples=_follow_examples,
    jvp="definition",
)


def _normalise_examples() -> Iterator[Example]:
    for affine, rows in _affine_examples():
        yield (affine, None, faults.NONE, rows), {}


normalise: Kernel[jax.Array] = Kernel(
    reference.normalise,
    shapes=lambda affine, *_: shaped_like(affine.features),
    empty=zeros_unless_faulty,
    examples=_normalise_examples,
    jvp="definition",
)


def _affine_slopes_examples() -> Iterator[Example]:
    for affine, rows in _affine_examples():
        yield (jnp.sin(9 * affine.features) / 8, affine, faults.NONE, rows), {}


affine_slopes: Kernel[Pair] = Kernel(
    reference.affine_slopes,
    shapes=lambda cotangent, affine, fault, rows: (_sums_of(cotangent, rows),) * 2,
    empty=zeros_unless_faulty,
    examples=_affine_slopes_examples,
    transposes={0: lambda changes, _, *rest, settings: affine_change(changes, *rest, settings=settings)},
    jvp="definition",
)


def _affine_change_examples() -> Iterator[Example]:
    for affine, rows in _affine_examples():
        yield (_some_sums(affine), affine, faults.NONE, rows), {}


affine_change: Kernel[jax.Array] = Kernel(
    reference.affine_change,
    shapes=lambda changes, affine, *_: shaped_like(affine.features),
    empty=zeros_unless_faulty,
    examples=_affine_change_examples,
    transposes={0: lambda cotangent, _, *rest, settings: affine_slopes(cotangent, *rest, settings=settings)},
    jvp="definition",
)


def _row_slopes_shapes(cotangents: object, affine: Affine, *rest: object, with_residual: bool) -> object:
    return shaped_like(affine.features), shaped_like(affine.features) if with_residual else None


def _row_slopes_examples() -> Iterator[Example]:
    for index, (affine, rows) in enumerate(_affine_examples()):
        cotangents = jnp.cos(affine.features), _some_sums(affine)
        yield (cotangents, affine, faults.NONE, rows), {"with_residual": index > 1}


def _transposed_row_slopes(
    changes: RowPair, _: object, *rest: object, settings: Settings, with_residual: bool
) -> tuple[jax.Array, Pair]:
    return row_change(changes, *rest, settings=settings)


row_slopes: Kernel[RowPair] = Kernel(
    reference.row_slopes,
    shapes=_row_slopes_shapes,
    empty=zeros_unless_faulty,
    examples=_row_slopes_examples,
    transposes={0: _transposed_row_slopes},
    jvp="definition",
)


def _row_change_shapes(changes: RowPair, affine: Affine, fault: jax.Array, rows: SampleRows) -> object:
    return shaped_like(affine.features), (_sums_of(affine.features, rows),) * 2


def _row_change_examples() -> Iterator[Example]:
    for index, (affine, rows) in enumerate(_affine_examples()):
        changes = jnp.cos(affine.features), jnp.sin(affine.features) if index > 1 else None
        yield (changes, affine, faults.NONE, rows), {}


def _transposed_row_change(cotangents: object, changes: RowPair, *rest: object, settings: Settings) -> RowPair:
    return row_slopes(cotangents, *rest, settings=settings, with_residual=changes[1] is not None)


row_change: Kernel[tuple[jax.Array, Pair]] = Kernel(
    reference.row_change,
    shapes=_row_change_shapes,
    empty=zeros_unless_faulty,
    examples=_row_change_examples,
    transposes={0: _transposed_row_change},
    jvp="definition",
)
