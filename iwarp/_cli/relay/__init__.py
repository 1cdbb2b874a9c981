"""`iwarp relay`."""

from iwarp._cli.relay.command import add_to

__all__ = ["add_to"]
