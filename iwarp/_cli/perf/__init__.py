"""`iwarp perf`: bandwidth and latency, against itself or the stock tools of `perftest -R`."""

from iwarp._cli.perf.command import add_to

__all__ = ["add_to"]
