"""How the library and the commands write to disk. It needs only NumPy and JAX's dtypes."""
