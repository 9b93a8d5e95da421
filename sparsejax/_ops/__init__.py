"""The public operations. Each checks its arguments, and then calls a kernel or computes in plain JAX."""
