"""The command's start and end."""

import argparse
import sys

from sparsejax.cli._errors import Refusal, interruptible, reporting_on_files
from sparsejax.cli._tune.options import checked_options


def tune(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    """Returns the exit status, or ends the program with one line."""
    options = checked_options(parser, given)
    from sparsejax.cli._tune.run import INTERRUPTED, run  # which imports the GPU kernels' package

    try:
        with interruptible(), reporting_on_files():
            return run(options)
    except (Refusal, ModuleNotFoundError) as error:  # the library's message names the extra to install
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {Refusal(error.filename or options.out, error.strerror or error)}")
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        return INTERRUPTED
