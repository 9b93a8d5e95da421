"""A residual U-Net for segmentation."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from sparsejax import nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

from sparsejax._core import arguments
from sparsejax._values.tensor import SparseTensor, concat

_MOMENTUM = 0.9  # sparse networks often train for hundreds of steps, too few for Flax's 0.99 to settle


class _Unit(nn.SparseModule):
    """A convolution and its norm."""

    def __init__(self, kind: str, ndim: int, inputs: int, outputs: int, size: int, **options: Any) -> None:
        self.conv = getattr(nn, f"{kind}{ndim}d")(inputs, outputs, size, use_bias=False, **options)
        self.norm = nn.BatchNorm(outputs, momentum=_MOMENTUM, rngs=options["rngs"])

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self.norm(self.conv(x))


def _relu(x: SparseTensor) -> SparseTensor:
    return x.with_features(jax.nn.relu(x.features))


class _Block(nn.SparseModule):
    """Two submanifold convolutions around a shortcut."""

    def __init__(self, ndim: int, level: int, inputs: int, outputs: int, **options: Any) -> None:
        self.first = _Unit("SubMConv", ndim, inputs, outputs, 3, indice_key=f"level{level}", **options)
        self.second = _Unit("SubMConv", ndim, outputs, outputs, 3, indice_key=f"level{level}", **options)
        self.shortcut = nnx.data(None if inputs == outputs else _Unit("SubMConv", ndim, inputs, outputs, 1, **options))

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return _relu(self.second(_relu(self.first(x))) + (x if self.shortcut is None else self.shortcut(x)))


class UNet(nn.SparseModule):
    """A residual U-Net from features `[capacity, in_features]` to logits `[capacity, num_classes]` on the same grid.

    Each level has `blocks` residual blocks on the way down and again on the way up, where it is joined by its skip
    connection. Levels are linked by convolutions of size 2 and stride 2, which never add sites, so the model runs
    under `jit` as it is. `nn.fit_capacities` shrinks the lower levels, which saves time and memory.

    Args:
        in_features: the input's channels.
        num_classes: the output's channels.
        widths: the channels of each level, finest first.
        blocks: residual blocks in each level and direction.
        ndim: spatial axes, 1 to 4.
        dtype: the dtype to compute in. Parameters are float32.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        widths: Sequence[int] = (32, 64, 96, 128),
        blocks: int = 2,
        ndim: int = 3,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(widths, Sequence) or not widths:
            raise ValueError(f"widths must be a sequence with the channels of each level; got {widths!r}")
        widths = [arguments.integer("widths", width, 1) for width in widths]
        blocks = arguments.integer("blocks", blocks, 1)
        ndim = arguments.integer("ndim", ndim, 1, 4)
        num_classes = arguments.integer("num_classes", num_classes, 1)
        options: dict[str, Any] = {"dtype": dtype, "rngs": rngs}

        def stage(level: int, inputs: int) -> nn.Sequential:
            width = widths[level]
            return nn.Sequential(
                *(_Block(ndim, level, width if i else inputs, width, **options) for i in range(blocks))
            )

        def link(kind: str, level: int, inputs: int, outputs: int, **geometry: int) -> _Unit:
            return _Unit(kind, ndim, inputs, outputs, 2, indice_key=f"down{level}", **geometry, **options)

        upper = range(len(widths) - 1)
        self.stem = _Unit("SubMConv", ndim, in_features, widths[0], 3, indice_key="level0", **options)
        self.encoders = nnx.List(stage(level, width) for level, width in enumerate(widths))
        self.downs = nnx.List(link("SparseConv", i, widths[i], widths[i + 1], stride=2) for i in upper)
        self.ups = nnx.List(link("SparseInverseConv", i, widths[i + 1], widths[i]) for i in upper)
        self.decoders = nnx.List(stage(i, 2 * widths[i]) for i in upper)
        self.head = getattr(nn, f"SubMConv{ndim}d")(widths[0], num_classes, 1, **options)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """The logits, on the sites and rows of `x` and with its `plans`."""
        given = arguments.instance("x", x, SparseTensor)
        with jax.named_scope(type(self).__name__):
            # The model's own keys stay inside it.
            x = self.encoders[0](_relu(self.stem(SparseTensor(x.features, x.grid))))
            skips = []
            for down, encoder in zip(self.downs, self.encoders[1:], strict=True):
                skips.append(x)
                x = encoder(_relu(down(x)))
            for up, decoder, skip in reversed(list(zip(self.ups, self.decoders, skips, strict=True))):
                x = decoder(concat([_relu(up(x)), skip]))
            x = self.head(x)
        return SparseTensor(x.features, x.grid, given.plans)
