"""With x64 off, `jit` narrows its 64-bit arguments without a word. This refuses those that it would spoil."""

import jax
import numpy as np

from sparsejax._fitting.calls import Call
from sparsejax._fitting.report import Outline


def refuse_narrowing(call: Call, outline: Outline) -> None:
    """Looks at the integers that the step reads, and at the floats that decide its sites."""
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return
    for place, leaf in enumerate(jax.tree.leaves(call[:2])):
        if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.itemsize != 8 or not leaf.size:
            continue
        if leaf.dtype.kind in "iu" and place in outline.read:
            harm = _wrapping(leaf)
        else:
            harm = _blurring(np.asarray(leaf)) if leaf.dtype.kind == "f" and place in outline.decide_sites else None
        if harm:
            (kind, *path), _ = jax.tree.leaves_with_path(call[:2])[place]
            name = ("args", "kwargs")[kind.idx] + jax.tree_util.keystr(tuple(path))
            raise ValueError(f"{name} is {leaf.dtype} and {harm}; subtract an origin first, or cast it yourself")


def _wrapping(integers: np.ndarray | np.generic) -> str | None:
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(integers.dtype))
    for extreme in (int(integers.min()), int(integers.max())):
        if not limits.min <= extreme <= limits.max:
            return f"holds {extreme}, which jit would wrap to {limits.dtype}"
    return None


def _blurring(points: np.ndarray) -> str | None:
    """Looks for positions that are far from 0 for their extent. The last axis is taken for their coordinates.

    Rounding to float32 always moves them a little, and the size of a voxel is not known here. So there are two signs.
    Metres on a map move by a millimetre or more, in a column that lies many times its extent from 0. Degrees move by
    less, but that is much beside the extent of the whole array.
    """
    columns = np.ascontiguousarray(points.reshape(-1, points.shape[-1] if points.ndim > 1 else 1).T)
    real = np.isfinite(columns) & (columns != 0)  # the others may be padding
    extents = columns.max(1, where=real, initial=-np.inf) - columns.min(1, where=real, initial=np.inf)
    with np.errstate(all="ignore"):
        moves = abs(columns.astype(np.float32) - columns).max(1, where=real, initial=0)
    like_metres = moves > np.maximum(2.0**-10, extents * 2.0**-20)
    like_degrees = moves > max(2.0**-20, extents.max() * 2.0**-14)
    for column in np.flatnonzero((like_metres | like_degrees) & (extents > 0))[:1]:
        return (
            f"spans {extents[column]:.3g} in column {column}, but jit would narrow it to float32, which moves its "
            f"values by up to {moves[column]:.3g}"
        )
    return None
