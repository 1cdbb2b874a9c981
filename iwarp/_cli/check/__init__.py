"""`iwarp check`."""

from iwarp._cli.check.command import add_to

__all__ = ["add_to"]
