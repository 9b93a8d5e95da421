"""Pointcept's Point Transformer V3."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparsejax import nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

from sparsejax._core import arguments, curves
from sparsejax._ops.ending import apart
from sparsejax._ops.pool import sum_pool
from sparsejax._values.grid import Grid, with_fault
from sparsejax._values.groups import Groups, default_depth, one_of, patch_groups
from sparsejax._values.make_grid import make_grid
from sparsejax._values.tensor import SparseTensor
from sparsejax.models import _checks
from sparsejax.models._blocks import upstream_linear, upstream_norm
from sparsejax.models._recording import saveable
from sparsejax.models._transformer_block import GELU, TransformerBlock
from sparsejax.nn._parts import run_part


@saveable
class PointTransformerV3(nn.SparseModule):
    """Pointcept's `PT-v3m1`, from features `[capacity, in_features]` to `[capacity, dec_channels[0]]`. It has no head.

    Its layers have upstream's names, so `interop.load_state_dict(model, state, source="spconv")` loads upstream's
    weights. Patches are those of upstream's flash attention: see `patch_groups`. Its pools never add sites, so it runs
    under `jit` as it is, but far faster with `nn.auto_jit` or `nn.fit_capacities`.

    Args:
        in_features: the input's channels.
        order: the curves that a stage's blocks take in turn, as in `serialize`.
        stride: a power of two for each pool between two stages.
        enc_depths, enc_channels, enc_num_head, enc_patch_size: the blocks, their channels, their heads and the rows
            in their patches, for each stage on the way down. There is one more stage than there are strides.
        dec_depths, dec_channels, dec_num_head, dec_patch_size: the same on the way up, for all but the coarsest stage.
            They too start with the finest.
        mlp_ratio, qkv_bias, qk_scale, pre_norm: as in `TransformerBlock`.
        drop_path: the `drop_path` of the blocks rises from 0 to this on the way down, and falls again on the way up.
        shuffle_orders: whether, in training, each stage takes the curves in a random order.
        enc_mode: leaves out the way up, so that the output is the coarsest stage's.
        depth: the first stage's curves fill `2**depth` cells on each axis, and a coordinate beyond that is a fault. By
            default it follows from the batch's greatest coordinate, as upstream. With a depth, a sample's result in
            evaluation does not depend on the rest of its batch.
        dtype: the dtype to compute in. Parameters are float32.
        rngs: the `nnx.Rngs` that initialise the parameters. Dropping and shuffling draw from its `dropout` stream.

    Example:
        >>> model = nnx.eval_shape(lambda: models.PointTransformerV3(6, rngs=nnx.Rngs(0)))
        >>> model.enc["enc4"]["block1"].attn.qkv.kernel.shape
        (512, 1536)
    """

    depth: int | None = None

    def __init__(
        self,
        in_features: int,
        *,
        order: str | Sequence[str] = ("z", "z-trans"),
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_num_head: Sequence[int] = (2, 4, 8, 16, 32),
        enc_patch_size: Sequence[int] = (48, 48, 48, 48, 48),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_num_head: Sequence[int] = (4, 4, 8, 16),
        dec_patch_size: Sequence[int] = (48, 48, 48, 48),
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        pre_norm: bool = True,
        drop_path: float = 0.3,
        shuffle_orders: bool = True,
        enc_mode: bool = False,
        depth: int | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.order = arguments.integer("in_features", in_features, 1), _orders(order)
        self.stride, self.enc_mode = _strides(stride), _checks.flag("enc_mode", enc_mode)
        if depth is not None:
            self.depth = arguments.integer("depth", depth, 0, curves.deepest(3, 1))
        pools, drop_path = len(self.stride), arguments.number("drop_path", drop_path, 0, 1)
        down = _stages("enc", pools + 1, enc_depths, enc_channels, enc_num_head, enc_patch_size)
        up = [] if enc_mode else _stages("dec", pools, dec_depths, dec_channels, dec_num_head, dec_patch_size)
        self.enc_patch_size, self.dec_patch_size = (tuple(stage.patch_size for stage in way) for way in (down, up))
        shuffles = _checks.flag("shuffle_orders", shuffle_orders) and len(self.order) > 1
        self.rngs, self.deterministic = nnx.data(rngs["dropout"].fork() if shuffles else None), False

        dtype = None if dtype is None else arguments.float_dtype("dtype", dtype)
        linear = functools.partial(upstream_linear, dtype=dtype, rngs=rngs)
        block = functools.partial(
            TransformerBlock,
            mlp_ratio=mlp_ratio,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            pre_norm=pre_norm,
            dtype=dtype,
            rngs=rngs,
        )

        def blocks(s: int, stage: _Stage, rates: list[float]) -> dict[str, TransformerBlock]:
            return {
                f"block{i}": block(stage.channels, stage.heads, drop_path=rates.pop(0), indice_key=f"stage{s}")
                for i in range(stage.depth)
            }

        def projection(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(linear(inputs, outputs), upstream_norm(outputs, rngs))

        stem = nn.SubMConv3d(in_features, down[0].channels, 5, use_bias=False, dtype=dtype, rngs=rngs)
        self.embedding = nnx.Dict(stem=nnx.Dict(conv=stem, norm=upstream_norm(down[0].channels, rngs)))
        self.enc, self.dec = nnx.Dict[Any](), nnx.Dict[Any]()
        rates = np.linspace(0, drop_path, sum(stage.depth for stage in down)).tolist()
        for s, stage in enumerate(down):
            self.enc[f"enc{s}"] = nnx.Dict(blocks(s, stage, rates))
            if s:
                self.enc[f"enc{s}"]["down"] = nnx.Dict(
                    proj=linear(down[s - 1].channels, stage.channels),
                    pool=nn.MaxPool(self.stride[s - 1], indice_key=f"down{s}"),
                    norm=nn.Sequential(upstream_norm(stage.channels, rngs)),
                )
        rates = np.linspace(0, drop_path, sum(stage.depth for stage in up)).tolist()[::-1]
        for s, (stage, coarser) in reversed(list(enumerate(itertools.pairwise([*up, down[-1]])))):
            self.dec[f"dec{s}"] = nnx.Dict(blocks(s, stage, rates))
            self.dec[f"dec{s}"]["up"] = nnx.Dict(
                proj=projection(coarser.channels, stage.channels),
                proj_skip=projection(down[s].channels, stage.channels),
            )

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """Features `[capacity, dec_channels[0]]`, on the sites and rows of `x` and with its `plans`.

        With `enc_mode` they are `[rows out, enc_channels[-1]]`, on the coarsest stage's sites.

        Args:
            x: has features `[capacity, in_features]`, and three spatial axes with no negative coordinate.
        """
        given = _checks.voxels(x, self.in_features)
        with jax.named_scope(type(self).__name__):
            # With a border, a pool would drop the last cells of an odd extent. The model's keys stay inside it.
            x = SparseTensor(x.features, dataclasses.replace(x.grid, spatial_shape=None))
            depth = default_depth(x.grid) if self.depth is None else jnp.int32(self.depth)
            stem, levels = self.embedding["stem"], []
            x = stem["norm"](stem["conv"](x), activation=GELU)
            for s, size in enumerate(self.enc_patch_size):
                stage = self.enc[f"enc{s}"]
                if s:
                    x, depth = _pooled(stage["down"], x, depth, self.stride[s - 1])
                patches = functools.cache(functools.partial(self._patches, x.grid, depth, self._shuffle()))
                x = _blocks(stage, x, patches(size))
                levels.append((x, patches))
            for s, size in reversed(list(enumerate(self.dec_patch_size))):
                stage, (skip, patches) = self.dec[f"dec{s}"], levels[s]
                coarse, skip = _projected(stage["up"]["proj"], x), _projected(stage["up"]["proj_skip"], skip)
                copies = sum_pool(coarse.features, levels[s + 1][0].plans[f"down{s + 1}"].inverse())
                x = _blocks(stage, skip + copies, patches(size), first_reads=skip)
        grid = x.grid if self.enc_mode else with_fault(given.grid, levels[-1][0].grid._fault)
        return SparseTensor(x.features, grid, given.plans)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch the mode.

        Args:
            deterministic: true to keep the curves in their order, or `None` to leave the mode as it is.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _shuffle(self) -> jax.Array | None:
        return None if self.rngs is None or self.deterministic else jax.random.permutation(self.rngs(), len(self.order))

    def _patches(self, grid: Grid, depth: jax.Array, shuffle: jax.Array | None, size: int) -> list[Groups]:
        along = [patch_groups(grid, size, order=order, depth=depth) for order in self.order]
        return along if shuffle is None else [one_of(along, number) for number in shuffle]


def _projected(layers: nn.Sequential, x: SparseTensor) -> SparseTensor:
    """The layers in turn, and GELU."""
    for layer in layers.layers if type(layers) is nn.Sequential else [layers]:
        x = run_part(layer, x)
    return apart(x, None, GELU)


def _blocks(
    stage: nnx.Dict, x: SparseTensor, patches: list[Groups], first_reads: SparseTensor | None = None
) -> SparseTensor:
    """Upstream's first convolution after a way up reads the skip alone, and its weights were trained so."""
    for i in range(sum(name.startswith("block") for name in stage)):
        x = stage[f"block{i}"](x, patches[i % len(patches)], conv_input=None if i else first_reads)
    return x


def _pooled(down: nnx.Dict, x: SparseTensor, depth: jax.Array, stride: int) -> tuple[SparseTensor, jax.Array]:
    """The next stage's input, and the depth of its curves."""
    x, levels = run_part(down["proj"], x), stride.bit_length() - 1
    too_small = levels > depth
    if levels > 1:  # Upstream then keeps the sites, which takes no care if only the origin can be one.
        grid = x.grid
        spread = jnp.where(too_small, grid.coords * stride, grid.coords)
        spread_grid = make_grid(spread, grid.batch, batch_size=grid.batch_size, mask=grid.mask, capacity=grid.capacity)
        x = SparseTensor(x.features, with_fault(spread_grid, grid._fault))
    return _projected(down["norm"], down["pool"](x)), jnp.where(too_small, depth, depth - levels)


@dataclasses.dataclass
class _Stage:
    depth: int
    channels: int
    heads: int
    patch_size: int


def _stages(way: str, count: int, *columns: Sequence[int]) -> list[_Stage]:
    names = [f"{way}_{name}" for name in ("depths", "channels", "num_head", "patch_size")]
    checked = list(map(_checks.integers, names, columns, (0, 1, 1, 1)))
    for name, column in zip(names, checked, strict=True):
        if len(column) != count:
            raise ValueError(f"{name} must have {count} entries, to go with stride; got {column}")
    stages = list(map(_Stage, *checked))
    for s, stage in enumerate(stages):
        if stage.channels % stage.heads:
            raise ValueError(f"{way}_num_head[{s}]={stage.heads} must divide {way}_channels[{s}]={stage.channels}")
    return stages


def _strides(stride: Sequence[int]) -> tuple[int, ...]:
    strides = _checks.integers("stride", stride, 1)
    if any(each.bit_count() > 1 for each in strides):
        raise ValueError(f"stride must hold powers of two; got {strides}")
    return strides


def _orders(order: str | Sequence[str]) -> tuple[str, ...]:
    orders = order if isinstance(order, Sequence) and order and not isinstance(order, str) else [order]
    return tuple(arguments.choice("order", each, curves.ORDERS) for each in orders)
