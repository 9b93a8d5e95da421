"""The two ways in which a trial ends without a time."""

_LONGEST_CAUSE = 200


class Rejected(Exception):
    """The sizes cannot be used. If a kernel `has_run` with them, it may have damaged its process."""

    def __init__(self, cause: str, has_run: bool = True) -> None:
        super().__init__(cause)
        self.has_run = has_run


class OutOfTime(Exception):
    """The command's time limit has come, which says nothing about the sizes."""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_CAUSE]}"
