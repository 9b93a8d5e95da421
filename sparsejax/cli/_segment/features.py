"""What the network is told of a point, in NumPy or JAX."""

from collections.abc import Mapping, Sequence

import numpy as np

from sparsejax.cli._segment.design import POINT_INPUTS
from sparsejax.cli._segment.rasters import Array, module_of

INTENSITY_LIMIT = 4  # standard deviations
BANDS = {"colour": 3, "infrared": 1}  # the channels of each
# The scales at which the height above the terrain is told, in voxels, each with its gain. Grass is only a tenth of a
# metre above bare ground, and weights take long to grow so large that they could tell the two apart.
_HEIGHT_SCALES = ((0.7, 6.0), (4.0, 2.0), (25.0, 2.0))
_MIDDLE = 0.4  # roughly the mean of each such feature, before its gain


def point_features(positions: Array, columns: Mapping[str, Array], inputs: Sequence[str]) -> Array:
    """float32 `[n, features]`: the place in the voxel, its height squared, and what `columns` tell.

    Args:
        positions: `[n, 3]`, in voxels.
        columns: the standardised `intensity [n]`, the `echoes [n, 2]` of a `Scan`, and one for each of `inputs`:
            `terrain [n]` is the height above it in voxels, and `colour [n, 3]` and `infrared [n, 1]` go from 0 to 1.
        inputs: those of a `Design`.
    """
    xp = module_of(positions)
    place = 2 * (positions - xp.floor(positions)).astype(np.float32) - 1
    parts = [place, place[:, 2:] ** 2, columns["intensity"][:, None], columns["echoes"].astype(np.float32)]
    for name in filter(POINT_INPUTS.__contains__, inputs):
        if name == "terrain":
            parts += [gain * (xp.tanh(columns[name] / scale)[:, None] - _MIDDLE) for scale, gain in _HEIGHT_SCALES]
        else:
            # Black stands for a point that no picture shows.
            is_known = (columns[name] > 0).any(1, keepdims=True).astype(np.float32)
            parts += [is_known * (4 * columns[name] - 2), is_known]
    return xp.concatenate(parts, axis=1, dtype=np.float32)
