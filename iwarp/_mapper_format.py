"""The messages of the iWARP port mapper, as rdma-core's `iwpmd` sends them over UDP.

An adapter has a TCP stack of its own, so its host gives each RDMA listener another port than the
one that its program named. A client asks the host's port mapper which one that is.
"""

import struct
from dataclasses import dataclass, replace
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Self

from iwarp._addresses import Address

PORT = 3935

_VERSION = 0
_MESSAGE = struct.Struct(">BBHHHQ16s16s")
_ADDRESS_SIZES = {4: 4, 6: 16}  # by IP version
_REQUEST_SIZE = _MESSAGE.size + 16  # it ends with the connecting peer's mapped address

Host = IPv4Address | IPv6Address


class Kind(IntEnum):
    REQUEST = 0
    ACCEPT = 1
    ACKNOWLEDGE = 2
    REJECT = 3  # no RDMA listener has that port, so the client uses the port as named


def host_of(address: Address) -> Host:
    """As a message has it: with no scope, and IPv4 where a dual-stack socket hides that."""
    host = ip_address(address[0].partition("%")[0])
    return (host.ipv4_mapped or host) if isinstance(host, IPv6Address) else host


@dataclass(frozen=True, slots=True, kw_only=True)
class MapperMessage:
    kind: Kind
    handle: int  # the answers repeat the request's
    connecting_host: Host
    connecting_port: int
    accepting_host: Host
    accepting_port: int  # an accept has the real one here
    lifetime: int = 0

    def answer(self, kind: Kind) -> Self:
        return replace(self, kind=kind)

    def pack(self) -> bytes:
        """We map nothing, so a request's mapped address and port are the plain ones."""
        first = _VERSION << 6 | self.kind << 4 | self.accepting_host.version
        mapped_port = self.connecting_port if self.kind is Kind.REQUEST else 0
        ports = mapped_port, self.accepting_port, self.connecting_port
        hosts = self.connecting_host.packed, self.accepting_host.packed
        data = _MESSAGE.pack(first, self.lifetime, *ports, self.handle, *hosts)
        if self.kind is Kind.REQUEST:
            data += self.connecting_host.packed.ljust(16, b"\0")
        return data

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """None if the datagram is no such message. Older daemons' requests have the short size."""
        if len(data) not in (_MESSAGE.size, _REQUEST_SIZE):
            return None
        first, lifetime, _, accepting_port, connecting_port, handle, connecting, accepting = (
            _MESSAGE.unpack_from(data)
        )
        if first >> 6 != _VERSION or not (size := _ADDRESS_SIZES.get(first & 0xF)):
            return None
        return cls(
            kind=Kind(first >> 4 & 3),
            handle=handle,
            connecting_host=ip_address(connecting[:size]),
            connecting_port=connecting_port,
            accepting_host=ip_address(accepting[:size]),
            accepting_port=accepting_port,
            lifetime=lifetime,
        )
