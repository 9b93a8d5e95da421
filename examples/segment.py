"""`sparsejax segment`, except that `--voxel-size` is in the unit of the training files rather than in metres."""

import sys
from collections.abc import Sequence

from sparsejax import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.main(["segment", "--file-units", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    main()
