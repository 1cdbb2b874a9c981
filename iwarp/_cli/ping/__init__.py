"""`iwarp ping`."""

from iwarp._cli.ping.command import add_to

__all__ = ["add_to"]
