"""The command line: ``python -m numcol`` with ``info``, ``demo [IMAGE]`` or ``verify``."""


class CommandError(Exception):
    """A command cannot start, for a reason that fits on one line."""
