"""What each kernel is: its shapes, its empty case and its derivatives. `backends` has the ways to run it."""

from sparsejax._kernels.convolution import conv, convolve, edge_dots, integer_conv, kernel_grad
from sparsejax._kernels.kernel import Kernel
from sparsejax._kernels.plans import find_neighbors, link, reach_sites, sort_sites
from sparsejax._kernels.pooling import max_pool, pick, unpool

__all__ = [
    "Kernel",
    "conv",
    "convolve",
    "edge_dots",
    "find_neighbors",
    "integer_conv",
    "kernel_grad",
    "link",
    "max_pool",
    "pick",
    "reach_sites",
    "sort_sites",
    "unpool",
]
