"""All the sizes that a launch ends up with, when some of them are given."""

from collections.abc import Mapping

from pallas_kernels.tiles import Tiling, conv_tiling, pair_tiling
from sparsejax.backends.gpu._tile_table import Work


def tiling_for(work: Work, pairs: int, given: Mapping[str, int]) -> Tiling:
    """`pairs` is the room that the edges have for each tap, on average."""
    layer = work.dtype, work.kernel_shape, work.groups
    if work.kind in ("kernel_grad", "edge_dots"):
        return pair_tiling(*layer, pairs, work.capability, dict(given))
    return conv_tiling(*layer, work.rows, work.capability, dict(given))


def all_sizes(work: Work, pairs: int, given: Mapping[str, int]) -> dict[str, int]:
    """The same, under the names of `gpu_tiles`. If these are given, no default has a say."""
    tiling = tiling_for(work, pairs, given)
    sizes = {"rows": tiling.rows, "inputs": tiling.inputs, "outputs": tiling.width}
    return sizes | {"warps": tiling.warps, "stages": tiling.stages, "splits": tiling.splits}
