"""Attention within groups of rows."""

import math

import jax

from sparsejax import _kernels
from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.band import Band, Heads
from sparsejax._core.dtypes import promoted
from sparsejax._core.tracing import mesh_jit
from sparsejax._ops.conv import product_settings
from sparsejax._values.groups import Groups, single_groups
from sparsejax.backends._settings import Settings


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    groups: Groups,
    *,
    scale: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """For each row and head, the mean of its group's values, weighted by `softmax(scale * query · key)`.

    Scores are made and used a block at a time, so the memory of either pass grows with the rows alone.

    Args:
        query, key, value: floats `[groups.grid.capacity, heads, depth]`. Padding rows may hold anything.
        groups: from `patch_groups`, `window_groups` or `sample_groups`.
        scale: a static number, by default `1 / sqrt(depth)`.
        precision: as in `jax.lax`. Scores and sums are at least float32.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.

    Returns:
        `[capacity, heads, depth]` in the promoted dtype of the inputs, with zeros in the padding. Active rows are NaN
        if the groups have a fault.

    Example:
        >>> groups = sj.sample_groups(sj.make_grid([[0], [1], [0]], [0, 0, 1], batch_size=2))
        >>> values = np.float32([2, 4, 8]).reshape(3, 1, 1)
        >>> sj.attention(0 * values, values, values, groups).ravel().tolist()  # with equal scores, a mean
        [3.0, 3.0, 8.0]
    """
    grid = single_groups("groups", groups).grid
    query = _checked("query", query, (grid.capacity, "heads", "depth"))
    heads = Heads(query, _checked("key", key, query.shape), _checked("value", value, query.shape))
    scale = max(query.shape[2], 1) ** -0.5 if scale is None else arguments.number("scale", scale, -math.inf)
    return _attention(heads, grid._fault, groups._band, scale, product_settings(backend, precision))


def _checked(name: str, array: ArrayLike, shape: tuple[int | str, ...]) -> jax.Array:
    return arguments.whole_rows(name, arguments.floats(name, array, shape))


@mesh_jit("scale", "settings")
def _attention(heads: Heads, fault: jax.Array, band: Band, scale: float, settings: Settings) -> jax.Array:
    return _kernels.attend(Heads(*promoted(*heads)), fault, band, settings=settings, scale=scale).out
