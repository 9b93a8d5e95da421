"""The command's start and end: what must be installed, and how a run stops."""

import argparse
import importlib.util
import io
import sys

from sparsejax.cli._errors import Refusal, interruptible, refusal_of, reporting_on_files
from sparsejax.cli._segment.failures import FilesFailed
from sparsejax.cli._segment.options import checked_options

_EXTRA = ("flax", "laspy", "lazrs", "matplotlib", "optax", "orbax", "pyproj", "scipy", "tqdm")


def segment(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    """Returns 0, or ends the program with one line for each cause."""
    options = checked_options(parser, given)
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        sys.exit(
            f"error: segment needs sparsejax's extra `lidar` ({', '.join(missing)} not found): "
            'pip install ".[lidar]" in a clone, or "sparsejax[lidar] @ git+<URL>", or "<wheel>[lidar]"'
        )
    try:
        importlib.import_module("sparsejax.nn")  # which says why Flax cannot be used
    except ImportError as error:
        sys.exit(f"error: {error}")
    from sparsejax.cli._segment.run import run

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name must not stop a run
    try:
        with interruptible(), reporting_on_files():
            run(options)
    except (Refusal, OSError) as error:
        sys.exit(f"error: {refusal_of(error, options.out)}")
    except FilesFailed as failed:
        sys.exit("\n".join(f"error: {cause}" for cause in failed.args))
    except KeyboardInterrupt:
        sys.exit("stopped" + ("; the same command with --resume goes on" if options.trains else ""))
    return 0
