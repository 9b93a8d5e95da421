"""Importing this raises, with the cause and the cure, unless Flax is installed and works with this JAX."""

import importlib.util

import jax

_COMMAND = 'pip install ".[flax]" in a clone, or "sparsejax[flax] @ git+<URL>", or "<wheel>[flax]"'

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(f"sparsejax's layers need Flax, which its extra `flax` installs: {_COMMAND}", name="flax")
try:
    importlib.import_module("flax.nnx")
except Exception as error:  # Flax uses JAX's private parts, so a new JAX can break it in any way
    raise ImportError(
        f"sparsejax's layers need Flax, and the installed one fails to import with JAX {jax.__version__} "
        f"({type(error).__name__}: {error}). The extra `flax` installs versions that work together: {_COMMAND}",
        name="flax",
    ) from None
