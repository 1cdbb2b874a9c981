"""The socket calls that differ between systems, or that need a reason."""

import errno
import os
import selectors
import socket
import struct
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

from iwarp._addresses import Address, show
from iwarp._arguments import integer
from iwarp._errors import ListenError
from iwarp._forks import after_fork
from iwarp.mpa._framer import DEFAULT_EMSS

if sys.platform == "linux":  # now, since a later import would fail for want of a descriptor
    import fcntl
    import termios

AddressInfo: TypeAlias = tuple[socket.AddressFamily, socket.SocketKind, int, str, Any]
Resolution: TypeAlias = Sequence[AddressInfo] | OSError

LINUX = sys.platform == "linux"
# MSG_EOR keeps TCP from putting the next record into the same segment.
SEND_FLAGS = int(socket.MSG_EOR | socket.MSG_NOSIGNAL) if LINUX else 0

# For each family, Linux's option that reads a route's MTU, and the size of IP and TCP headers.
_ROUTE_MTU = {
    socket.AF_INET: (socket.IPPROTO_IP, 14, 40),
    socket.AF_INET6: (socket.IPPROTO_IPV6, 24, 60),
}
_LARGEST_CLAMP = 32767
_IP_RECVERR, _IPV6_RECVERR = 11, 25  # Linux's, for which Python 3.11 has no names
_LOOPBACK = "127.0.0.1", "::1"  # whose MSS is larger than that
_PROBES = 5
MIN_KEEPALIVE, MAX_KEEPALIVE = 2, 32767  # TCP counts whole seconds, and Linux no more than this
_NOT_HERE = errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT

_ours: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_children(sock: socket.socket) -> socket.socket:
    """A forked child's copy would hide our reset or death from the peer, and keep a port open."""
    _ours.add(sock)
    return sock


@after_fork
def _let_go() -> None:
    for sock in _ours:
        with suppress(OSError):
            os.close(sock.detach())  # `close` may be put off, or recorded by a subclass


def checked_address(host: str, port: int, *, lowest_port: int) -> Address:
    if not isinstance(host, str):
        hint = "; pass a socket as sock=" if isinstance(host, socket.socket) else ""
        raise TypeError(f"host must be a string, not {type(host).__name__}{hint}")
    try:
        host.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name") from None
    if "\0" in host:
        raise ValueError(f"{host!r} is not a host name")
    return host, integer("port", port, lowest_port, 65535)


def checked_target(
    host: str | None, port: int | None, sock: socket.socket | None, *, lowest_port: int
) -> Address | socket.socket:
    if sock is None:
        if host is None or (port is None and isinstance(host, str)):
            raise TypeError("give a host and a port, or sock")
        return checked_address(host, port or 0, lowest_port=lowest_port)
    if host is not None or port is not None:
        raise TypeError("give a host and a port, or sock, but not both")
    if not isinstance(sock, socket.socket):
        raise TypeError(f"sock must be a socket, not {type(sock).__name__}")
    if sock.fileno() < 0 or sock.type != socket.SOCK_STREAM:
        raise ValueError("sock must be an open stream socket")
    if hasattr(sock, "getpeercert"):
        raise ValueError("sock must be a plain socket: iWARP runs directly on TCP, not on TLS")
    return sock


def listen_target(
    host: str | None, port: int | None, sock: socket.socket | None
) -> Address | socket.socket:
    if sock is None:
        host, port = "127.0.0.1" if host is None else host, port or 0
    return checked_target(host, port, sock, lowest_port=0)


def peer_of(sock: socket.socket) -> Address:
    try:
        return short(sock.getpeername())
    except OSError:
        raise ValueError("sock is not connected") from None


def _is_connected(sock: socket.socket) -> bool:
    try:
        return bool(sock.getpeername())
    except OSError:
        return False


def bound_to(sock: socket.socket) -> Any:
    """Its socket address, or None if it has not been bound."""
    with suppress(OSError):  # Windows refuses to name an unbound socket
        if (address := sock.getsockname())[1]:
            return address
    return None


def short(address: Any) -> Address:
    """A socket address as a host and a port, whatever its family."""
    if not isinstance(address, tuple):
        return str(address), 0
    if len(address) == 4 and address[3]:  # a link-local address is nothing without its scope
        return socket.getnameinfo(address, socket.NI_NUMERICHOST)[0], address[1]
    return address[0], address[1]


def reason(error: OSError) -> str:
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


@lru_cache(64)
def _numeric(host: str, port: int) -> Sequence[AddressInfo] | None:
    try:
        flags = socket.AI_NUMERICHOST | socket.AI_PASSIVE
        return socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=flags)
    except socket.gaierror:
        return None


def numeric(host: str, port: int) -> Sequence[AddressInfo] | None:
    """Resolves an address that needs no name server. Only a scope's number can change."""
    return _numeric.__wrapped__(host, port) if "%" in host else _numeric(host, port)


def look_up(host: str, port: int) -> Resolution:
    try:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        return error


def listening(address: Address, resolved: Resolution) -> socket.socket:
    """Listens on the first of a name's addresses that this machine has."""
    error = resolved if isinstance(resolved, OSError) else OSError("no address")
    for family, _, _, _, where in () if isinstance(resolved, OSError) else resolved:
        try:
            dual = where[0] == "::" and socket.has_dualstack_ipv6()
            backlog = socket.SOMAXCONN
            sock = socket.create_server(where, family=family, backlog=backlog, dualstack_ipv6=dual)
            return close_in_children(sock)
        except OSError as failure:
            error = OSError(failure.errno, os.strerror(failure.errno or 0))
            if failure.errno not in _NOT_HERE:
                break
    refusal = ListenError(f"cannot listen on {show(address)}: {reason(error)}")
    refusal.errno = error.errno
    raise refusal


def is_dual_stack(sock: socket.socket) -> bool:
    if sock.family != socket.AF_INET6:
        return False
    return not sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)


def datagrams_beside(listener: socket.socket, port: int, purpose: str) -> socket.socket:
    """A UDP socket on a listener's address. This user's other listeners can share its port."""
    host, _, *scope = listener.getsockname()
    try:
        with socket.socket(listener.family, socket.SOCK_DGRAM) as sock:
            _set(sock, socket.SOL_SOCKET, "SO_REUSEPORT", 1)
            _set(sock, socket.IPPROTO_IPV6, "IPV6_V6ONLY", not is_dual_stack(listener))
            sock.bind((host, port, *scope))
            bound = close_in_children(socket.socket(fileno=sock.detach()))
    except OSError as error:
        refusal = ListenError(f"cannot use UDP {show((host, port))} {purpose}: {reason(error)}")
        refusal.errno = error.errno
        raise refusal from None
    bound.setblocking(False)
    return bound


def source_for(family: int, address: Any) -> Any:
    """The socket address, with port 0, from which this host would send to `address`."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        host, _, *scope = probe.getsockname()
    return host, 0, *scope


def hear_refusals(sock: socket.socket) -> None:
    """On Linux, has a UDP socket raise ICMP's errors although it is not connected."""
    sock.setsockopt(socket.IPPROTO_IP, _IP_RECVERR, 1)
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_RECVERR, 1)


def is_listening(sock: socket.socket) -> bool:
    try:
        return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except (AttributeError, OSError):  # macOS will not say, so go by whether it has a peer
        return not _is_connected(sock)


def stop_listening(sock: socket.socket) -> None:
    """Frees the port now, even if a child that is starting still has the descriptor.

    A socket that the application made is only closed, since other processes may listen on it too.
    """
    try:
        if sock in _ours:
            sock.shutdown(socket.SHUT_RDWR)
    except OSError:
        pass
    sock.close()


def prepare(sock: socket.socket) -> None:
    close_in_children(sock).setblocking(False)
    _set(sock, socket.IPPROTO_TCP, "TCP_NODELAY", 1)  # RFC 5044 section 5.1


def keep_alive(sock: socket.socket, timeout: int) -> None:
    """Has TCP give up on a peer after so many seconds of silence, the later ones spent probing."""
    interval = max(1, timeout // (2 * _PROBES))
    probes = min(_PROBES, (timeout - 1) // interval)
    idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # as on macOS
    _set(sock, socket.IPPROTO_TCP, idle, timeout - probes * interval)
    _set(sock, socket.IPPROTO_TCP, "TCP_KEEPINTVL", interval)
    _set(sock, socket.IPPROTO_TCP, "TCP_KEEPCNT", probes)
    # No probe is sent while data is unacknowledged, so that needs a bound of its own.
    _set(sock, socket.IPPROTO_TCP, "TCP_USER_TIMEOUT", timeout * 1000)
    _set(sock, socket.SOL_SOCKET, "SO_KEEPALIVE", 1)


def _set(sock: socket.socket, level: int, name: str, value: int) -> None:
    try:
        sock.setsockopt(level, getattr(socket, name), value)
    except (AttributeError, OSError):
        pass  # not every system has every option, and the caller's own socket need not be TCP


def round_mss(sock: socket.socket, address: Any) -> None:
    """Before connecting, makes the MSS a multiple of 4, so that FPDUs can go in large records."""
    if not LINUX or address[0] in _LOOPBACK or sock.family not in _ROUTE_MTU:
        return
    level, option, headers = _ROUTE_MTU[sock.family]
    try:
        with socket.socket(sock.family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # looks the route up, and sends nothing
            mss = probe.getsockopt(level, option) - headers
        if mss % 4 and mss <= _LARGEST_CLAMP:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mss - mss % 4)
    except OSError:
        pass  # then records are smaller: slower, and as correct


def emss(sock: socket.socket) -> int:
    try:
        return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) or DEFAULT_EMSS
    except (AttributeError, OSError):
        return DEFAULT_EMSS


def unacknowledged(sock: socket.socket) -> int:
    """What TCP has taken from us and the peer's TCP has not, a FIN included; 0 if unknown."""
    if not LINUX or sock.family not in _ROUTE_MTU:
        return 0
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def has_input(sock: socket.socket, timeout: float = 0) -> bool:
    """It leaves the socket's error for its next reader, as a peek would not."""
    # Unlike the default kind, these need no descriptor of their own.
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(timeout))


def reset(sock: socket.socket) -> None:
    try:
        linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    except OSError:
        pass  # it is dead already
    sock.close()


def close_quietly(sock: socket.socket, final_data: bytes = b"") -> None:
    """Closes with a FIN. Unread input would turn that into a reset, so it is read first."""
    try:
        if final_data:
            sock.send(final_data, SEND_FLAGS)
        sock.shutdown(socket.SHUT_WR)
        sock.recv(1 << 16)
    except OSError:
        pass
    sock.close()
