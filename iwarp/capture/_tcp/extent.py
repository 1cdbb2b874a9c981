"""Which packets of a capture belong to one TCP connection."""

import ipaddress

from iwarp._addresses import Address


def _fields(key: bytes) -> tuple[bytes, ...]:
    """A segment's key is its two addresses, its two ports, and perhaps a number of 8 octets."""
    size = 4 if len(key) < 36 else 16
    at = 2 * size
    return key[:size], key[size:at], key[at : at + 2], key[at + 2 : at + 4], key[at + 4 :]


def reverse(key: bytes) -> bytes:
    source, sink, source_port, sink_port, number = _fields(key)
    return sink + source + sink_port + source_port + number


class Extent:
    """The packets with this key or its reverse, from `first` until just before `stop`."""

    __slots__ = ("asked_port", "first", "key", "queries", "stop")

    def __init__(self, key: bytes, first: int) -> None:
        self.key, self.first = key, first
        self.stop: int | None = None  # until another connection takes its ports
        self.asked_port: int | None = None  # for which the port mapper gave the responder's
        self.queries: tuple[int, ...] = ()  # the packets of those exchanges with it

    @property
    def ports(self) -> tuple[int, int]:
        _, _, source, sink, _ = _fields(self.key)
        return int.from_bytes(source), int.from_bytes(sink)

    def addresses(self) -> tuple[Address, Address]:
        hosts, (source, sink) = _fields(self.key), self.ports
        return (
            (str(ipaddress.ip_address(hosts[0])), source),
            (str(ipaddress.ip_address(hosts[1])), sink),
        )
