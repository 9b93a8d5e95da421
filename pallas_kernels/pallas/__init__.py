"""The kernels in Pallas, which needs nothing but JAX."""
