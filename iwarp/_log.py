"""The loggers, all beneath "iwarp"."""

import logging
from logging import DEBUG, INFO, WARNING
from math import inf
from time import monotonic as now

__all__ = ["DEBUG", "INFO", "WARNING", "RateLimiter", "connections", "faults"]

# Whatever is logged here also reaches the application as a result or an error, so stay quiet.
connections = logging.getLogger("iwarp.connection")
connections.addHandler(logging.NullHandler())

# An exception that nobody can catch is shown even where logging is not set up.
faults = logging.getLogger("iwarp.fault")

_LINES, _PERIOD = 100, 60.0


class RateLimiter:
    """Bounds the warnings about one listener's clients, who could otherwise fill a disk."""

    def __init__(self) -> None:
        self._count, self._until = 0, -inf

    def warning(self, text: str, *values: object) -> None:
        if (moment := now()) >= self._until:
            if self._count > _LINES:
                connections.warning("%d warnings about clients were left out", self._count - _LINES)
            self._count, self._until = 0, moment + _PERIOD
        self._count = count = self._count + 1
        if count <= _LINES:
            connections.warning(text, *values)
        elif count == _LINES + 1:
            left = self._until - moment
            connections.warning("leaving out further warnings about clients for %.0f s", left)
