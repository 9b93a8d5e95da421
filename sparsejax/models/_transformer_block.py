"""The block of Point Transformer V3."""

import functools
from typing import Any

from jax.typing import DTypeLike

from sparsejax import nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

from sparsejax._core import arguments
from sparsejax._values.groups import Groups
from sparsejax._values.tensor import Key, SparseTensor
from sparsejax.models import _checks
from sparsejax.models._blocks import upstream_linear
from sparsejax.nn._base import has_own_call
from sparsejax.nn._initialisers import uniform
from sparsejax.nn._parts import run_part

GELU = "exact_gelu"


class TransformerBlock(nn.SparseModule):
    """The block of `PointTransformerV3`. It adds three branches to its input in turn.

    They are `cpe`, a 3×3×3 convolution that encodes positions, `attn` after the layer norm `norm1`, and `mlp` after
    `norm2`.

    Args:
        features: the channels of the input and the output.
        num_heads: it must divide `features`.
        mlp_ratio: the hidden channels of `mlp`, over `features`.
        qkv_bias: whether the queries, keys and values have a bias.
        qk_scale: multiplies the scores, by default `1 / sqrt(features / num_heads)`.
        pre_norm: if false, each layer norm comes after its branch's sum instead.
        drop_path: in training, the chance that a row skips `attn`, and that it skips `mlp`.
        indice_key: under which the convolution shares its plan with other blocks on the same sites.
        dtype: the dtype to compute in. Parameters are float32.
        rngs: the `nnx.Rngs` that initialise the parameters. Dropping draws from its `dropout` stream.
    """

    def __init__(
        self,
        features: int,
        num_heads: int,
        *,
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        pre_norm: bool = True,
        drop_path: float = 0.0,
        indice_key: Key | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.pre_norm, qkv_bias = _checks.flag("pre_norm", pre_norm), _checks.flag("qkv_bias", qkv_bias)
        scale = None if qk_scale is None else arguments.number("qk_scale", qk_scale, 0)
        as_torch = uniform(arguments.integer("features", features, 1))
        self.attn = nn.Attention(
            features,
            num_heads,
            qkv_bias=qkv_bias,
            scale=scale,
            dtype=dtype,
            kernel_init=as_torch,
            bias_init=as_torch,
            rngs=rngs,
        )
        hidden = int(features * arguments.number("mlp_ratio", mlp_ratio, 1 / features))
        rate = arguments.number("drop_path", drop_path, 0, 1)

        linear = functools.partial(upstream_linear, dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, features, epsilon=1e-5, use_fast_variance=False, dtype=dtype, rngs=rngs)
        conv = nn.SubMConv3d(features, features, 3, indice_key=indice_key, dtype=dtype, rngs=rngs)
        self.cpe = nnx.List[Any]([conv, linear(features, features), norm()])
        self.norm1, self.norm2 = nnx.List([norm()]), nnx.List([norm()])
        self.mlp = nnx.List([nnx.Dict(fc1=linear(features, hidden), fc2=linear(hidden, features))])
        self.drop_path = nnx.Dropout(rate, broadcast_dims=(1,), rngs=rngs if rate else None)

    def __call__(self, x: SparseTensor, groups: Groups, conv_input: SparseTensor | None = None) -> SparseTensor:
        """Features `[capacity, features]` on the grid of `x`.

        Args:
            x: has features `[capacity, features]`, and three spatial axes.
            groups: the rows that attend to each other.
            conv_input: a tensor like `x`, for `cpe` to read in its place.
        """
        (conv, linear, norm), (norm1,), (norm2,), (mlp,) = self.cpe, self.norm1, self.norm2, self.mlp

        def before(norm: nnx.LayerNorm, x: SparseTensor) -> SparseTensor:
            return run_part(norm, x) if self.pre_norm else x

        def after(norm: nnx.LayerNorm, x: SparseTensor) -> SparseTensor:
            return x if self.pre_norm else run_part(norm, x)

        x = run_part(norm, run_part(linear, conv(x if conv_input is None else conv_input)), residual=x)
        x = after(norm1, self._plus_attention(x, before(norm1, x), groups))
        hidden = run_part(mlp["fc1"], before(norm2, x), activation=GELU)
        if self._drops_rows():
            return after(norm2, x + self._dropped(run_part(mlp["fc2"], hidden)))
        return after(norm2, run_part(mlp["fc2"], hidden, residual=x))

    def _plus_attention(self, x: SparseTensor, given: SparseTensor, groups: Groups) -> SparseTensor:
        if self._drops_rows() or not has_own_call(self.attn):
            return x + self._dropped(self.attn(given, groups))
        return self.attn(given, groups, residual=x)

    def _drops_rows(self) -> bool:
        """If it does not, a branch's last layer can add the shortcut itself."""
        drop = self.drop_path
        return type(drop) is not nnx.Dropout or bool(drop.rate and not drop.deterministic)

    def _dropped(self, change: SparseTensor) -> SparseTensor:
        if type(self.drop_path) is not nnx.Dropout:
            return run_part(self.drop_path, change)
        return change.with_features(self.drop_path(change.features))  # which spares `map` its passes over the rows
