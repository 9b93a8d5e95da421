"""Benchmarks. Run them from the project's root: `python -m benchmarks.cpu` or `python -m benchmarks.gpu`."""
