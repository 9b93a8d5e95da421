"""Every primitive of ordinary JAX that can be exported, but for those of `control_flow`."""

from sparsejax.interop._export import (
    arithmetic,
    bits,
    casts,
    comparisons,
    elementary,
    error_function,
    indexing,
    products,
    reductions,
    selection,
    shapes,
)
from sparsejax.interop._export.rewrite import Rewrite

REWRITES: dict[str, Rewrite] = {
    **arithmetic.REWRITES,
    **bits.REWRITES,
    **casts.REWRITES,
    **comparisons.REWRITES,
    **elementary.REWRITES,
    **error_function.REWRITES,
    **indexing.REWRITES,
    **products.REWRITES,
    **reductions.REWRITES,
    **selection.REWRITES,
    **shapes.REWRITES,
}
