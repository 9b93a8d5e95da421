"""The commands of `python -m sparsejax`."""

import argparse
from collections.abc import Sequence

from sparsejax.cli._doctor import doctor


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status.

    Args:
        arguments: the words after `python -m sparsejax`, by default this process's own.
    """
    parser = argparse.ArgumentParser(prog="python -m sparsejax", description="Sparse convolution for JAX.")
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "check and time each backend on this machine, and print a report"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=doctor)
    return parser.parse_args(arguments).run()
