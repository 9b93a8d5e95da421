"""Gives public classes and functions the path that users know them by."""

import inspect


def publish(module: str, *values: object) -> None:
    """Makes `module`, which exports these classes and functions, the one that pickles, `help` and tracebacks name.

    Stored objects then survive a move of the private module that defines them. The price is that
    `inspect.getsource` finds the source of functions and methods, but no longer that of a whole class.
    """
    for value in values:
        for method in filter(inspect.isfunction, vars(value).values() if inspect.isclass(value) else ()):
            if method.__module__ == value.__module__:
                method.__module__ = module
        value.__module__ = module
