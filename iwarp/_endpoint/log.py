"""The loggers, all beneath "iwarp"."""

import logging
from logging import INFO, WARNING

__all__ = ["INFO", "WARNING", "connections", "faults"]

# Whatever is logged here also reaches the application as a result or an error, so stay quiet.
connections = logging.getLogger("iwarp.connection")
connections.addHandler(logging.NullHandler())

# An exception that nobody can catch is shown even where logging is not set up.
faults = logging.getLogger("iwarp.fault")
