"""Sparse convolution for JAX: `coordinates --make_grid--> Grid --*_plan--> Plan --conv--> features`.

The Flax layers are in `sparsejax.nn` and the U-Net in `sparsejax.models`; both need the extra `flax`.
"""

import importlib
from types import ModuleType

from sparsejax._conv import conv, conv_kernel_grad
from sparsejax._convert import collate, from_dense, uncollate
from sparsejax._faults import CapacityError, GridError
from sparsejax._grid import Grid, check
from sparsejax._make_grid import make_grid
from sparsejax._norms import batch_norm
from sparsejax._plan import Plan, capacity_bound, conv_plan, conv_transpose_plan, submanifold_plan
from sparsejax._tensor import SparseTensor, concat, sparse_tensor
from sparsejax._voxelize import voxelize
from sparsejax.backends import BackendStatus, available_backends, backend_status, default_backend, gpu_tiles

__version__ = "0.1.0"

__all__ = [
    "BackendStatus",
    "CapacityError",
    "Grid",
    "GridError",
    "Plan",
    "SparseTensor",
    "available_backends",
    "backend_status",
    "batch_norm",
    "capacity_bound",
    "check",
    "collate",
    "concat",
    "conv",
    "conv_kernel_grad",
    "conv_plan",
    "conv_transpose_plan",
    "default_backend",
    "from_dense",
    "gpu_tiles",
    "make_grid",
    "sparse_tensor",
    "submanifold_plan",
    "uncollate",
    "voxelize",
]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that importing sparsejax needs no Flax.
    if name in ("nn", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
