"""How far into each connection the caller wants to see."""

from collections.abc import Callable
from typing import NamedTuple

PROTOCOLS = "nvme", "rpc", "smbd", "iser"


class Detail(NamedTuple):
    keep: int = 0  # octets of each message's payload
    commands: bool = False
    protocol: str | None = None  # of every connection, in place of the one that is recognised
    messages: bool = True  # without them, most of the work for each one is saved
    closings: bool = False  # a `Closing` for each FIN and RST
    # Given a finding's time and duration, says whether it counts. It is asked before the limit on
    # a rule's reports, since those beyond it have no record by which to leave them out.
    is_timely: Callable[[float, float], bool] = lambda time, duration: True
