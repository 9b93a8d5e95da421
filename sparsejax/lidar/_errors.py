"""What is wrong with a file, and what is only doubtful. Each is one line."""

from pathlib import Path


class _AboutFile(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, " ".join(cause.split())

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class ScanError(_AboutFile, ValueError):
    """A file is damaged, is of an unknown format, or cannot hold what it is asked to.

    Args:
        path: the file at fault, kept as the attribute `path`.
        cause: what is wrong with it, kept as the attribute `cause`.
    """


class ScanWarning(_AboutFile, UserWarning):
    """A file could be read or copied, but something in it is doubtful.

    Args:
        path: the file, kept as the attribute `path`.
        cause: what is doubtful, kept as the attribute `cause`.
    """
