"""Compiles the default U-Net's training step for an H100 with each lowering, and times that. It needs no GPU."""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
RUNS = {"`pallas`": "pallas", "`triton`": "triton", "`triton`, with its kernels in the cache": "triton"}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "triton", "jax-triton"))
    print(f"{versions}; {len(os.sched_getaffinity(0))} cores\n")
    print(f"| | operations | MB | seconds to trace and lower | seconds in XLA | in all |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as cache:
        settings = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "SPARSEJAX_CACHE_DIR": cache}
        for title, backend in RUNS.items():
            command = [sys.executable, "-m", "benchmarks.launches", "step", "--backend", backend]
            text = subprocess.check_output(command, cwd=ROOT, env=os.environ | settings, text=True)
            launches, lowering, compiling = json.loads(text.splitlines()[-1])
            counts = f"{len(launches)} | {sum(moved for _, moved in launches) / 1e6:,.0f}"
            print(f"| {title} | {counts} | {lowering:.1f} | {compiling:.1f} | {lowering + compiling:.1f} |", flush=True)


if __name__ == "__main__":
    main()
