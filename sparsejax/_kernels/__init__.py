"""What each kernel is: its shapes, its empty case and its derivatives. `backends` has the ways to run it."""

from sparsejax._kernels.convolution import conv, convolve, edge_dots, integer_conv, kernel_grad
from sparsejax._kernels.kernel import Kernel
from sparsejax._kernels.plans import find_neighbors, link, reach_sites, sort_sites
from sparsejax._kernels.pooling import max_pool, pick, unpool
from sparsejax._kernels.rows import best_rows, sum_rows, take_rows

__all__ = [
    "Kernel",
    "best_rows",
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
    "sum_rows",
    "take_rows",
    "unpool",
]
