"""An id's TCP port, which is reserved from when the id is bound."""

import errno
import socket
from ipaddress import ip_address
from typing import Any

import iwarp._sockets as sockets
from iwarp._addresses import Address
from iwarp._device.files import require

SocketAddress = tuple[Any, ...]  # as the module `socket` has them


def _family(address: SocketAddress) -> socket.AddressFamily:
    return socket.AF_INET if len(address) == 2 else socket.AF_INET6


def is_wildcard(address: SocketAddress) -> bool:
    return ip_address(address[0]).is_unspecified


def in_full(address: Address) -> SocketAddress:
    """An IPv4 client of an IPv6 listener has a mapped address, which the verbs would not show."""
    host = address[0].removeprefix("::ffff:") if "." in address[0] else address[0]
    return socket.getaddrinfo(host, address[1], flags=socket.AI_NUMERICHOST)[0][4]


def route(target: SocketAddress) -> tuple[SocketAddress, SocketAddress]:
    """Our address, with no port, and the target's. A wildcard stands for loopback."""
    with socket.socket(_family(target), socket.SOCK_DGRAM) as probe:
        probe.connect((target[0], target[1] or 1, *target[2:]))  # which sends nothing
        ours, theirs = probe.getsockname(), probe.getpeername()
    return (ours[0], 0, *ours[2:]), (theirs[0], target[1], *theirs[2:])


class Port:
    def __init__(self) -> None:
        self.sock: socket.socket | None = None
        self.address: SocketAddress | None = None
        self.v6_only: bool | None = None

    def bind(self, address: SocketAddress, others: list["Port"]) -> None:
        """The socket lets its port be shared, with the one that is to connect and with those that
        are still closing. So a clash with another id is found here, and not by TCP."""
        require(not self.address)
        require(not any(other._clashes(address) for other in others), errno.EADDRINUSE)
        sock = socket.socket(_family(address))
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if sock.family == socket.AF_INET6 and self.v6_only is not None:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, self.v6_only)
            sock.bind(address)
        except OSError:
            sock.close()
            raise
        self.sock, self.address = sock, sock.getsockname()

    def _clashes(self, address: SocketAddress) -> bool:
        if not (ours := self.address) or (ours[1], len(ours)) != (address[1], len(address)):
            return False
        return ours[0] == address[0] or is_wildcard(ours) or is_wildcard(address)

    def listen(self) -> socket.socket:
        """Gives the socket away."""
        assert self.sock
        self.sock.listen(socket.SOMAXCONN)
        sock, self.sock = self.sock, None
        return sockets.close_in_children(sock)

    def close(self) -> None:
        if self.sock:
            self.sock.close()
        self.sock = self.address = None
