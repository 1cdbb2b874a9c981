"""The values of the filters, as people type them."""

import argparse
import ipaddress
import math
from datetime import datetime, time
from typing import NamedTuple

from iwarp.rdmap._headers import Opcode

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

OPS = [opcode.name.lower() for opcode in Opcode]
PAIRS = {kind: (f"{kind}_request", f"{kind}_response") for kind in ("read", "atomic")}

_EPOCH = 1e9  # seconds: 2001 as a date, and 31 years as the length of a capture


class Moment(NamedTuple):
    given: float | datetime | time

    def resolve(self, start: float) -> float:
        """Seconds since 1970, in a capture whose first packet came at `start`."""
        given = self.given
        if isinstance(given, float):
            return given if given >= _EPOCH else start + given
        try:
            if isinstance(given, datetime):
                return given.timestamp()
            day = datetime.fromtimestamp(start, given.tzinfo).date()
            found = datetime.combine(day, given).timestamp()
        except (OverflowError, OSError, ValueError):
            raise ValueError(f"the time {given} cannot be placed in this capture") from None
        return found + 86400 * (found < start - 43200)  # the capture may run past midnight


def moment(text: str) -> Moment:
    text = text.strip()
    try:
        if ":" not in text and "-" not in text[4:5]:
            if 0 <= (seconds := float(text.removesuffix("s"))) < math.inf:
                return Moment(seconds)
        elif ":" in text[:3]:
            return Moment(time.fromisoformat("0" * (text[1:2] == ":") + text))
        else:
            return Moment(datetime.fromisoformat(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a time such as 1.5 (seconds), 14:03:22 or 2026-01-31T14:03:22Z"
    )


def network(text: str) -> Network:
    try:
        bare = text.strip().removeprefix("[").removesuffix("]").partition("%")[0]
        return ipaddress.ip_network(bare, strict=False)
    except ValueError:
        problem = f"{text!r} is not an IP address or network (a port goes in --port)"
        raise argparse.ArgumentTypeError(problem) from None


def stag(text: str) -> int:
    """Text shows STags in hex, and JSON in decimal."""
    try:
        value = int(text, 10 if text.strip().isdecimal() and text.strip()[0] != "0" else 16)
    except ValueError:
        value = -1
    if not 0 <= value < 1 << 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not an STag, such as 0x1a2b3c00")
    return value


def op(text: str) -> str:
    return "_".join(text.lower().replace("-", " ").split())
