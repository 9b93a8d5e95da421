"""The ways to run the kernels, a folder for each, and the choice between them."""

from sparsejax.backends._registry import BackendStatus, available_backends, backend_status
from sparsejax.backends._settings import default_backend, forward_mode
from sparsejax.backends.gpu import gpu_tiles

__all__ = ["BackendStatus", "available_backends", "backend_status", "default_backend", "forward_mode", "gpu_tiles"]
