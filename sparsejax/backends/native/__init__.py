"""The CPU backend: C++ kernels, called through `jax.ffi`."""
