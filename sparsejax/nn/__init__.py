"""Flax NNX layers. `sparsejax.linen` has their twins for Linen.

The examples assume `import numpy as np`, `import sparsejax as sj`, `from flax import nnx` and
`from sparsejax import nn`.
"""

from sparsejax.nn import _needs_flax  # noqa: F401  # isort: skip  (first, since it explains why Flax cannot be used)
from sparsejax._core.publish import publish as _publish
from sparsejax.nn._attention import Attention
from sparsejax.nn._auto_jit import auto_jit
from sparsejax.nn._base import SparseModule
from sparsejax.nn._capacities import fit_capacities, get_capacities, set_capacities
from sparsejax.nn._conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from sparsejax.nn._norms import BatchNorm, GroupNorm, SyncBatchNorm, convert_sync_batchnorm
from sparsejax.nn._points import PointConv, PointConvTranspose
from sparsejax.nn._pool import AvgPool, GlobalPool, MaxPool, UpsamplingNearest
from sparsejax.nn._profile import LayerProfile, Profile, profile
from sparsejax.nn._row_wise import LayerNorm, Linear
from sparsejax.nn._sequential import Sequential
from sparsejax.nn._structure import Prune, UnionAdd

__all__ = [
    "Attention",
    "AvgPool",
    "BatchNorm",
    "GlobalPool",
    "GroupNorm",
    "LayerNorm",
    "LayerProfile",
    "Linear",
    "MaxPool",
    "PointConv",
    "PointConvTranspose",
    "Profile",
    "Prune",
    "Sequential",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseModule",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "SyncBatchNorm",
    "UnionAdd",
    "UpsamplingNearest",
    "auto_jit",
    "convert_sync_batchnorm",
    "fit_capacities",
    "get_capacities",
    "profile",
    "set_capacities",
]

_publish(__name__, *(globals()[name] for name in __all__))
