"""Pallas's own lowering to Triton. JAX removed it in 0.12.2, and from then on this module cannot be imported."""

import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton as pltriton
from jax.typing import ArrayLike

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas.buffers import Buffer

# MLIR tries to import a module for Triton's dialect whenever it meets one of its types, and never remembers that there
# is none. Those searches would take a quarter of the time to lower a network.
_DIALECT = "jaxlib.mlir.dialects.tt"
if _DIALECT not in sys.modules and importlib.util.find_spec(_DIALECT) is None:
    sys.modules[_DIALECT] = ModuleType(_DIALECT)


def compiler(capability: int) -> Compiler:
    return Compiler(capability, _params, _Buffer)


def _params(capability: int, warps: int, stages: int) -> pltriton.CompilerParams:
    return pltriton.CompilerParams(num_warps=warps, num_stages=stages)


class _Buffer(Buffer):
    @staticmethod
    def can_index(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
        """Pallas counts an array's entries with a signed 32-bit number if it has no more than 2^32 bytes."""
        return array.size <= 2**31 or array.size * array.dtype.itemsize > 2**32

    def __getitem__(self, indices: ArrayLike | tuple[ArrayLike, ...]) -> jax.Array:
        return self.ref[indices]

    def load(self, indices: Sequence[ArrayLike], mask: ArrayLike, other: ArrayLike, *, matrix: bool) -> jax.Array:
        return pltriton.load(self.ref.at[tuple(indices)], mask=jnp.asarray(mask), other=other)

    def store(self, indices: Sequence[ArrayLike], mask: jax.Array, values: jax.Array, *, matrix: bool) -> None:
        pltriton.store(self.ref.at[tuple(indices)], values, mask=mask)
