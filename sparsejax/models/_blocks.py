"""The parts that networks are made of."""

from collections.abc import Callable

from sparsejax import nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import has_own_call, own_call
from sparsejax.nn._folding import folded


class ConvNorm(nn.SparseModule):
    """A convolution and then its norm, as in `UNet`.

    Args:
        conv: a layer from `[rows in, I]` to `[rows out, O]`.
        norm: a layer that normalises `[rows out, O]`.
    """

    def __init__(self, conv: nn.SparseModule, norm: nn.SparseModule) -> None:
        self.conv, self.norm = conv, norm

    @own_call
    def __call__(self, x: SparseTensor) -> SparseTensor:
        """`norm(conv(x))`, with features `[rows out, O]`.

        Args:
            x: has features `[rows in, I]`.
        """
        run = folded(self.conv, self.norm)
        return run(x, None, None) if run else self.norm(self.conv(x))


def then_relu(
    layer: nn.SparseModule, x: SparseTensor, shortcut: Callable[[], SparseTensor] | None = None
) -> SparseTensor:
    """`relu(layer(x) + shortcut())`, in the convolution's own kernel if the layer's norm can be folded into that."""
    if isinstance(layer, ConvNorm) and has_own_call(layer) and (run := folded(layer.conv, layer.norm)):
        return run(x, shortcut() if shortcut else None, nnx.relu)
    return (layer(x) + shortcut() if shortcut else layer(x)).map(nnx.relu)


class ResidualBlock(nn.SparseModule):
    """Two layers around a shortcut, as in `UNet`. Each must keep its input's sites.

    Args:
        first: a layer from `[capacity, I]` to `[capacity, H]`.
        second: a layer from `[capacity, H]` to `[capacity, O]`.
        shortcut: a layer from `[capacity, I]` to `[capacity, O]`, or `None` to add the input itself.
    """

    def __init__(
        self, first: nn.SparseModule, second: nn.SparseModule, shortcut: nn.SparseModule | None = None
    ) -> None:
        self.first, self.second, self.shortcut = first, second, nnx.data(shortcut)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """`relu(second(relu(first(x))) + shortcut(x))`, with features `[capacity, O]`.

        Args:
            x: has features `[capacity, I]`.
        """
        return then_relu(
            self.second, then_relu(self.first, x), lambda: x if self.shortcut is None else self.shortcut(x)
        )
