"""The attention layer."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from sparsejax._core import arguments
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._ops.attention import attention
from sparsejax._ops.ending import Activation, Residual
from sparsejax._values.grid import Grid, same_sites, with_fault
from sparsejax._values.groups import Groups, sample_groups, single_groups
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import Initializer, SparseModule, own_call, scoped, tensor_argument
from sparsejax.nn._parts import run_part, split_result

_ROTARY_BASE = 10_000.0


class Attention(SparseModule):
    """Self-attention with several heads, within groups of rows.

    It has two `nnx.Linear`s. `qkv` gives the queries, keys and values, in columns laid out `[3, heads, depth]`, and
    `proj` mixes the heads' results.

    Args:
        features: the channels of the input and the output.
        num_heads: it must divide `features`. A head's depth is the quotient.
        qkv_bias: whether `qkv` has a bias.
        scale: multiplies the scores, by default `1 / sqrt(depth)`.
        rotary: if true, turns queries and keys by their coordinates, so that scores depend on the offset between two
            sites. Each axis in turn gets `n = depth // (2 * ndim)` pairs of neighbouring channels, of which pair `i`
            turns by `coordinate / rotary_base ** (i / n)`. Any other channels stay as they are.
        rotary_base: see `rotary`.
        dtype: the dtype to compute in. By default, the promoted dtype of the input and the parameters.
        param_dtype: the dtype of the parameters.
        precision: of the matrix products, as in `jax.lax.dot`.
        kernel_init, bias_init: functions of `(key, shape, dtype)`, for both linear layers. By default Flax's.
        rngs: the `nnx.Rngs` that initialise the parameters.

    Example:
        >>> x = sj.sparse_tensor(np.ones((3, 8), "f"), [[0], [1], [4]])
        >>> layer = nn.Attention(8, 2, rngs=nnx.Rngs(0))
        >>> nnx.eval_shape(lambda layer: layer(x, sj.window_groups(x.grid, 4)).features, layer).shape
        (3, 8)
    """

    def __init__(
        self,
        features: int,
        num_heads: int,
        *,
        qkv_bias: bool = True,
        scale: float | None = None,
        rotary: bool | None = None,
        rotary_base: float = _ROTARY_BASE,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = arguments.integer("features", features, 1)
        self.num_heads = arguments.integer("num_heads", num_heads, 1)
        if features % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide features={features}")
        self.scale = None if scale is None else arguments.number("scale", scale, -math.inf)
        self.rotary, self.rotary_base = bool(rotary), arguments.number("rotary_base", rotary_base, 1)
        if self.rotary_base != _ROTARY_BASE and rotary is None:
            raise ValueError(f"rotary_base={rotary_base} needs rotary=True")
        self.precision = precision

        def linear(outputs: int, use_bias: bool) -> nnx.Linear:
            return nnx.Linear(
                self.features,
                outputs,
                use_bias=use_bias,
                dtype=None if dtype is None else arguments.float_dtype("dtype", dtype),
                param_dtype=arguments.float_dtype("param_dtype", param_dtype),
                precision=precision,  # type: ignore[arg-type]
                kernel_init=kernel_init or nnx.initializers.lecun_normal(),
                bias_init=bias_init or nnx.initializers.zeros,
                rngs=rngs,
            )

        self.qkv, self.proj = linear(3 * self.features, qkv_bias), linear(self.features, True)

    @own_call
    @scoped
    def __call__(
        self, x: SparseTensor, groups: Groups | None = None, residual: Residual = None, activation: Activation = None
    ) -> SparseTensor:
        """Features `[capacity, features]` on the grid of `x`, with its kept plans.

        Args:
            x: has features `[capacity, features]`.
            groups: of the sites of `x`, in the same rows. By default each whole sample is a group.
            residual: a tensor on the same sites, or floats `[capacity, features]`, to add to the result.
            activation: a function of each row or its name, applied last, as in `Linear`.

        Raises:
            GridError: the groups are of another grid. If only traced values show that, the result records it instead.
        """
        x = tensor_argument(x, self.features, "features")
        groups = sample_groups(x.grid) if groups is None else single_groups("groups", groups)
        grid = with_fault(x.grid, same_sites(x.grid, groups.grid, "x and groups"))
        x = x if grid is x.grid else SparseTensor(x.features, grid, x.plans)
        shape = grid.capacity, self.num_heads, self.features // self.num_heads
        query, key, value = (each.reshape(shape) for each in split_result(self.qkv, x, 3))
        if self.rotary:
            query, key = (_rotated(each, grid, self.rotary_base) for each in (query, key))
        mixed = attention(query, key, value, groups, scale=self.scale, precision=self.precision)
        return run_part(self.proj, x.with_features(mixed.reshape(x.shape)), residual=residual, activation=activation)


def _rotated(heads: jax.Array, grid: Grid, base: float) -> jax.Array:
    """`[capacity, heads, depth]`, with pairs of channels turned by the coordinates."""
    rows, count, depth = heads.shape
    pairs, dtype = depth // (2 * grid.ndim), accumulator_dtype(heads.dtype)
    if not pairs:
        raise ValueError(
            f"rotary needs two channels for each of {grid.ndim} axes, but features // num_heads is {depth}"
        )
    angles = _angles(grid.coords, base ** -(np.arange(pairs) / pairs), dtype).reshape(rows, 1, grid.ndim * pairs)
    turning = 2 * grid.ndim * pairs
    even, odd = jnp.unstack(heads[..., :turning].astype(dtype).reshape(rows, count, turning // 2, 2), axis=3)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], 3).reshape(rows, count, turning)
    return jnp.concatenate([turned.astype(heads.dtype), heads[..., turning:]], 2)


def _angles(coords: jax.Array, frequencies: np.ndarray, dtype: DTypeLike) -> jax.Array:
    """`coords [N, D]` times `frequencies [F]`, less whole turns, as `[N, D, F]`.

    Far from the origin a float product would lose the offsets between sites, which are all that matter. So most of it
    is taken in int32, in units of 2^-32 turns, where it wraps just as an angle does.
    """
    unit = 2 * np.pi / 2**32
    fraction, whole = (each[None, None] for each in np.modf(frequencies / unit))
    wrapped = coords[:, :, None] * whole.astype(np.int32)
    return (wrapped.astype(dtype) + coords[:, :, None].astype(dtype) * fraction.astype(dtype)) * np.array(unit, dtype)
