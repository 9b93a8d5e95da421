"""How a translation gives up."""


class Refused(Exception):
    """Its message follows "cannot export", and names an operation."""
