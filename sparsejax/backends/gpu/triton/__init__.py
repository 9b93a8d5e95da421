"""Our own lowering of Pallas programs to Triton.

`_printer` writes a program as Triton source. `_compiling` finds that in `_cache`, or has one of the `_workers` compile
it with jax-triton. `_lowering` puts the launch into the program that JAX is lowering.
"""
