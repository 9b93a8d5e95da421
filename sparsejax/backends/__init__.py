"""The ways to run the kernels, and the choice between them."""

from sparsejax.backends._gpu_options import gpu_tiles
from sparsejax.backends._select import BackendStatus, available_backends, backend_status, default_backend

__all__ = ["BackendStatus", "available_backends", "backend_status", "default_backend", "gpu_tiles"]
