"""What stops a run, and what only deserves a remark. Each is one line."""

import sys


class Refusal(Exception):
    """Names the file or option at fault, and the cause."""

    def __init__(self, subject: object, cause: object) -> None:
        super().__init__(f"{subject}: {' '.join(str(cause).split())}")


def warn(subject: object, remark: str) -> None:
    print(f"warning: {subject}: {remark}", file=sys.stderr)
