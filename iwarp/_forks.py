"""The one hook through which a forked child sheds what is its parent's."""

import os
from collections.abc import Callable

_duties: list[Callable[[], None]] = []


def after_fork(duty: Callable[[], None]) -> Callable[[], None]:
    """Has every forked child call `duty` before it does anything else."""
    _duties.append(duty)
    return duty


def _in_child() -> None:
    for duty in _duties:
        duty()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
