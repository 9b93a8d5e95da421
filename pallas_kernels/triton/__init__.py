"""The two busiest kernels in Triton, which needs the extra `triton`."""
