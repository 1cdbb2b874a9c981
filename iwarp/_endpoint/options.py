"""The options of `connect`, `listen` and `accept`: their names, their defaults and their checks."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import ceil, inf
from typing import Any, Literal, TypedDict, TypeVar

import iwarp._sockets as sockets
from iwarp._addresses import Address
from iwarp._arguments import Buffer, integer, seconds
from iwarp._endpoint.queues.cq import MAX_DEPTH, BaseCompletionQueue
from iwarp._endpoint.queues.events import Event
from iwarp._endpoint.queues.rq import SharedReceiveQueue
from iwarp._pcap.writer import Recording, recording
from iwarp.ddp import ProtectionDomain
from iwarp.ddp._sources import MAX_MESSAGE
from iwarp.mpa import Offer, StartupFrame
from iwarp.mpa._framer import MAX_MULPDU, MIN_MULPDU
from iwarp.mpa._startup import UNNEGOTIATED
from iwarp.rdmap._connection import DEFAULT_MAX_MESSAGE

T = TypeVar("T")


class SetupOptions(TypedDict, total=False):
    """Those that a `Connection` which already exists can still be given."""

    revision: int | None
    crc: bool
    markers: bool
    rtr: str | Iterable[str] | None
    ird: int | Literal["peer"]
    ord: int | Literal["peer"]
    private_data: Buffer
    large_reply: bool
    send_first: bool
    source: str | tuple[str, int] | None
    port_mapper: bool | None
    timeout: float | None
    resolve_timeout: float | None
    connect_timeout: float | None
    handshake_timeout: float | None
    resolve_retries: int
    connect_retries: int
    keepalive: float | None
    pcap: str | os.PathLike[str] | None


class Options(SetupOptions, total=False):
    """docs/api.md explains each."""

    mulpdu: int | None
    pd: ProtectionDomain | None
    receives: Literal["auto", "posted", "paced", "none"]
    max_message: int
    max_unread: int
    cq: BaseCompletionQueue | None
    recv_cq: BaseCompletionQueue | None
    srq: SharedReceiveQueue | None
    send_depth: int
    recv_depth: int
    recv_size: int | None
    busy_poll: float
    on_event: Callable[[Event], object] | None


_OFFER = "revision", "crc", "markers", "rtr", "ird", "ord", "private_data"
_USUAL = Offer()


class Settings:
    """Options that have been checked, with the defaults filled in."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{min(unknown)!r} is not an option")
        get = options.get
        self.follows_peer = [name for name in ("ird", "ord") if get(name) == "peer"]
        offered = [name for name in _OFFER if name in options and name not in self.follows_peer]
        self.offer = Offer(**{name: options[name] for name in offered}) if offered else _USUAL
        # Keep what a one-shot iterator or a mutable buffer held, for those who inherit it.
        self.given = {**options, **{name: getattr(self.offer, name) for name in offered}}
        self.large_reply = bool(get("large_reply"))
        self.send_first = bool(get("send_first"))
        self.source = _source(get("source"))
        # Unless it is given, an initiator asks and a listener does not answer.
        self.port_mapper = None if get("port_mapper") is None else bool(get("port_mapper"))
        self.timeout = _timeout(options, "timeout", 10.0)
        self.resolve_timeout = _timeout(options, "resolve_timeout", self.timeout)
        self.connect_timeout = _timeout(options, "connect_timeout", self.timeout)
        self.handshake_timeout = _timeout(options, "handshake_timeout", self.timeout)
        self.resolve_retries = _retries(options, "resolve_retries")
        self.connect_retries = _retries(options, "connect_retries")
        self.keepalive = _keepalive(get("keepalive"))

        self.mulpdu: int | None = get("mulpdu")
        if self.mulpdu is not None:
            integer("mulpdu", self.mulpdu, MIN_MULPDU, MAX_MULPDU)
        self.pd = _resource(options, "pd", ProtectionDomain)
        self.cq = _resource(options, "cq", BaseCompletionQueue)
        self.recv_cq = _resource(options, "recv_cq", BaseCompletionQueue)
        self.srq = _resource(options, "srq", SharedReceiveQueue)
        self.has_resources = bool(self.pd or self.cq or self.recv_cq or self.srq)
        self.recv_size: int | None = get("recv_size")
        ring = self.recv_size is not None
        self.receives: str = get("receives", "posted" if self.srq or ring else "auto")
        if self.receives not in ("auto", "posted", "paced", "none"):
            kinds = "'auto', 'posted', 'paced' or 'none'"
            raise ValueError(f"receives must be {kinds}, not {self.receives!r}")
        if self.srq and (self.receives != "posted" or self.recv_cq):
            raise ValueError("with an srq, receives are posted and complete on the srq's own cq")
        if self.recv_size is not None:
            self.recv_size = integer("recv_size", self.recv_size, 0, MAX_MESSAGE)
            if self.srq or self.receives != "posted":
                raise ValueError("recv_size is for a connection's own posted receives")
        max_message = get("max_message", DEFAULT_MAX_MESSAGE)
        self.max_message = integer("max_message", max_message, 0, MAX_MESSAGE)
        self.max_unread = integer("max_unread", get("max_unread", 16 << 20), 1, 1 << 62)
        self.send_depth = integer("send_depth", get("send_depth", 1024), 1, MAX_DEPTH)
        self.recv_depth = integer("recv_depth", get("recv_depth", 1024), 1, MAX_DEPTH)
        self.busy_poll = seconds("busy_poll", get("busy_poll", 0))
        self.on_event: Callable[[Event], object] | None = get("on_event")
        if self.on_event is not None and not callable(self.on_event):
            raise TypeError("on_event must be callable")
        self.pcap: Recording | None = recording(get("pcap"), begin=False)
        if self.pcap:  # or its heirs would take a relative path anew, perhaps in another folder
            self.given["pcap"] = self.pcap

    def answer_to(self, request: StartupFrame) -> Offer:
        """A responder's offer. A depth that is to follow the peer's does so if the peer has one."""
        if not (self.follows_peer and (theirs := request.enhanced)):
            return self.offer
        mirrored = {"ird": theirs.ord, "ord": theirs.ird}
        depths = {n: mirrored[n] for n in self.follows_peer if mirrored[n] != UNNEGOTIATED}
        return replace(self.offer, **depths)  # type: ignore[arg-type]

    def for_set_up(self, overrides: Mapping[str, Any], inherited: "Settings | None") -> "Settings":
        """These settings, over a listener's if there is one, and under the overrides."""
        if fixed := overrides.keys() & Options.__optional_keys__ - SetupOptions.__optional_keys__:
            raise TypeError(f"{min(fixed)!r} is fixed when the Connection is made")
        if not overrides and inherited in (None, self):
            return self
        given = inherited.given if inherited else {}
        names = given.keys() & {*SetupOptions.__optional_keys__, "on_event"}
        passed_on = {name: given[name] for name in names}
        options = {**passed_on, **self.given, **overrides}
        return self if not overrides and len(options) == len(self.given) else Settings(options)


def _from_environment(name: str, convert: Callable[[str], T]) -> tuple[str, T] | None:
    variable = f"IWARP_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    try:
        return (variable, convert(text)) if text else None
    except ValueError:
        kind = "a whole number" if convert is int else "a number of seconds"
        raise ValueError(f"{variable} must be {kind}, not {text!r}") from None


def _timeout(options: Mapping[str, Any], name: str, default: float) -> float:
    """An argument goes before the environment, and a stage's own timeout before the general one."""
    if name in options:
        return inf if options[name] is None else seconds(name, options[name])
    found = None if "timeout" in options else _from_environment(name, float)
    return seconds(*found) if found else default


def _retries(options: Mapping[str, Any], name: str) -> int:
    found = (name, options[name]) if name in options else _from_environment(name, int)
    return integer(found[0], found[1], 0, 1_000_000) if found else 0


def _keepalive(given: float | None) -> int | None:
    if given is None:
        return None
    low, high = sockets.MIN_KEEPALIVE, sockets.MAX_KEEPALIVE
    if not low <= seconds("keepalive", given) <= high:
        raise ValueError(f"keepalive must be from {low} to {high} seconds, or None, not {given}")
    return ceil(given)


def _source(source: str | tuple[str, int] | None) -> Address | None:
    if source is None:
        return None
    host, port = source[:2] if isinstance(source, tuple) else (source, 0)
    address = sockets.checked_address(host, port, lowest_port=0)
    if not sockets.numeric(*address):
        raise ValueError(f"source must be an IP address, not {host!r}")
    return address


def _resource(options: Mapping[str, Any], name: str, kind: type[T]) -> T | None:
    resource = options.get(name)
    if resource is not None and not isinstance(resource, kind):
        wanted = kind.__name__.removeprefix("Base")
        raise TypeError(f"{name} must be a {wanted}, not {type(resource).__name__}")
    if getattr(resource, "closed", False):
        raise ValueError(f"the {name} is closed")
    return resource
