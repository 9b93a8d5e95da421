"""The parts that networks are made of."""

import jax

from sparsejax import nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

from sparsejax._values.tensor import SparseTensor


def relu(x: SparseTensor) -> SparseTensor:
    return x.with_features(jax.nn.relu(x.features))


class ConvNorm(nn.SparseModule):
    """A convolution and then its norm, as in `UNet`.

    Args:
        conv: a layer from `[rows in, I]` to `[rows out, O]`.
        norm: a layer that normalises `[rows out, O]`.
    """

    def __init__(self, conv: nn.SparseModule, norm: nn.SparseModule) -> None:
        self.conv, self.norm = conv, norm

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """`norm(conv(x))`, with features `[rows out, O]`.

        Args:
            x: has features `[rows in, I]`.
        """
        return self.norm(self.conv(x))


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
        return relu(self.second(relu(self.first(x))) + (x if self.shortcut is None else self.shortcut(x)))
