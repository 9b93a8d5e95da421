"""How densely a cloud's points lie, and whether a model has been trained for that."""

import numpy as np

from sparsejax.cli._errors import warn
from sparsejax.cli._segment.clouds import Cloud
from sparsejax.cli._segment.design import Design
from sparsejax.lidar._scan import chunks

SPARSER, DENSER = 16, 8  # how many times its training files' density a model is good for
_SQUARE = 16  # voxels


def density_of(cloud: Cloud, voxel_size: float) -> float:
    """The points in a square metre, as the median over the squares that have any, so that lakes do not count."""
    parts = []
    for rows in chunks(len(cloud)):
        x, y = (cloud.positions(rows)[:, :2].T / _SQUARE).astype(np.int64)
        parts.append(np.unique(x * 2**32 + y, return_counts=True))
    keys, counts = (np.concatenate(each) for each in zip(*parts, strict=True))
    totals = np.bincount(np.unique(keys, return_inverse=True)[1], counts)
    # A cloud that is smaller than a square fills only a part of it.
    area = np.prod(np.clip(cloud.size[:2], 1, _SQUARE) * voxel_size)
    return float(np.median(totals) / area)


def warn_of_density(name: object, cloud: Cloud, design: Design) -> None:
    if not design.densities:
        return
    density, (least, most) = density_of(cloud, design.voxel_size), design.densities
    if not least / SPARSER <= density <= most * DENSER:
        warn(
            name,
            f"it is far {'sparser' if density < least else 'denser'} than the training files, so its classes may be "
            f"poor: its density is {density:.3g} points/m2, and the model is made for {least / SPARSER:.3g} to "
            f"{most * DENSER:.3g}; fine-tune it on files like this one",
        )
