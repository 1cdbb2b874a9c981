"""Which packets of a capture belong to one TCP connection."""

import ipaddress

from iwarp._addresses import Address


def reverse(key: bytes) -> bytes:
    """A segment's key is its source and destination addresses, and then its two ports."""
    size = len(key) // 2 - 2
    return key[size:-4] + key[:size] + key[-2:] + key[-4:-2]


class Extent:
    """The packets with this key or its reverse, from `first` until just before `stop`."""

    __slots__ = ("first", "key", "stop")

    def __init__(self, key: bytes, first: int) -> None:
        self.key, self.first = key, first
        self.stop: int | None = None  # until another connection takes its ports

    @property
    def ports(self) -> tuple[int, int]:
        return int.from_bytes(self.key[-4:-2]), int.from_bytes(self.key[-2:])

    def addresses(self) -> tuple[Address, Address]:
        key, size, (source, sink) = self.key, len(self.key) // 2 - 2, self.ports
        return (
            (str(ipaddress.ip_address(key[:size])), source),
            (str(ipaddress.ip_address(key[size:-4])), sink),
        )
