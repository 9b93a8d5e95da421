"""The commands of `sparsejax`, which is also `python -m sparsejax`."""

import argparse
import functools
from collections.abc import Sequence

from sparsejax.cli._doctor import doctor
from sparsejax.cli._segment import options
from sparsejax.cli._segment.command import segment
from sparsejax.cli._tune import options as tune_options
from sparsejax.cli._tune.command import tune


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status.

    Args:
        arguments: the words after `sparsejax`, by default this process's own.

    Raises:
        SystemExit: an option or a file is at fault.
    """
    parser = argparse.ArgumentParser(prog="sparsejax", description="Sparse convolution for JAX.")
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "check and time each backend on this machine, and print a report"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=lambda _: doctor())
    segmenting = commands.add_parser("segment", help=options.SUMMARY, description=options.SUMMARY)
    options.add_options(segmenting)
    segmenting.set_defaults(run=functools.partial(segment, segmenting))
    tuning = commands.add_parser("tune", help=tune_options.SUMMARY, description=tune_options.SUMMARY)
    tune_options.add_options(tuning)
    tuning.set_defaults(run=functools.partial(tune, tuning))
    given = parser.parse_args(arguments)
    return given.run(given)
