"""`iwarp dissect`: its arguments, the run, and the ways of showing the records."""

from iwarp._cli.dissect.command import add_to

__all__ = ["add_to"]
