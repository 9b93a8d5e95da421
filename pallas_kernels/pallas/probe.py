"""The smallest of kernels, to find out whether any can be compiled and run."""

import jax
from jax.experimental import pallas as pl

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks
from pallas_kernels.pallas.buffers import Buffer

_BLOCK = 16


def copy(vector: jax.Array, compiler: Compiler) -> jax.Array:
    def program(vector_ref: Buffer, out_ref: Buffer) -> None:
        entries = blocks.block_of_rows(pl.program_id(0), _BLOCK, len(vector))
        blocks.store_vector(out_ref, entries, blocks.load_vector(vector_ref, entries, 0))

    return blocks.call(program, "copy", vector, (pl.cdiv(len(vector), _BLOCK),), compiler)(vector)
