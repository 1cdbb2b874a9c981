"""What the commands' arguments have in common."""

import argparse
import math
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

from iwarp._cli.output import complain
from iwarp._endpoint.options import Options, Settings
from iwarp.rdmap._tolerances import safe_reply_size


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, a new flag could break a script that shortens an old one.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see {self.prog} --help)")
        self.exit(2)

    def _match_arguments_partial(
        self, actions: Sequence[argparse.Action], pattern: str
    ) -> list[int]:
        """Lets options stand between optional positionals, as Python does from 3.13 on."""
        counts = super()._match_arguments_partial(actions, pattern)
        while counts and not counts[-1] and pattern[sum(counts) :].startswith("O"):
            counts.pop()
        return counts


if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Parser]
else:
    Commands = argparse.Action

_BRACKETED = re.compile(r"\[(.+)\](?::(.*))?")
_WITH_PORT = re.compile(r"([^:]*):([^:]*)")
_NEGOTIATION = (
    "revision",
    "crc",
    "markers",
    "rtr",
    "ird",
    "ord",
    "private_data",
    "mulpdu",
    "port_mapper",
    "timeout",
    "pcap",
)


def address(text: str, default_port: int) -> tuple[str, int]:
    """HOST, HOST:PORT, an IPv6 address, or [IPV6]:PORT."""
    text = text.strip()
    if text.isdecimal() and len(text) <= 5 and int(text):  # the resolver reads 7174 as 0.0.28.6
        raise ValueError(f"{text!r} is a port with no host; did you mean 127.0.0.1:{text}?")
    match = _BRACKETED.fullmatch(text) or _WITH_PORT.fullmatch(text)
    host, port = match.groups() if match else (text, None)
    if port is not None and not (port.isascii() and port.isdecimal()):
        raise ValueError(f"{text!r} is not HOST:PORT, since {port!r} is no port number")
    return host or "127.0.0.1", default_port if port is None else int(port)


def listen_address(text: str, default_port: int) -> tuple[str, int]:
    """As `address`, or a port alone."""
    return address(f":{text.strip()}" if text.strip().isdecimal() else text, default_port)


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if low <= int(text) <= high:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")

    return parse


def seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def hexadecimal(text: str) -> bytes:
    try:
        return bytes.fromhex(text.strip().lower().removeprefix("0x").replace(":", " "))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not pairs of hex digits") from None


def add_roles(parser: argparse.ArgumentParser, port: int) -> None:
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("target", nargs="?", metavar="HOST[:PORT]", help=f"default port: {port}")
    role.add_argument(
        "--listen",
        nargs="?",
        const=str(port),
        metavar="[HOST:]PORT",
        help="serve clients until interrupted, on 127.0.0.1 unless a HOST is given",
    )


def add_large_reply(parser: argparse.ArgumentParser) -> None:
    text = "with --listen, allow --private-data so long that it crashes a siw client's kernel"
    parser.add_argument("--large-reply", action="store_true", help=text)


@contextmanager
def until_interrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM end the block quietly, even in a shell's background job."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


def patience(arguments: argparse.Namespace) -> float:
    """How long to wait for each answer of the peer's, once connected."""
    return Settings(connection_options(arguments)).handshake_timeout


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    add = add_wire_options(parser, reads=16)
    add("--private-data", type=hexadecimal, metavar="HEX", help="for the MPA Request or Reply")


def add_wire_options(parser: argparse.ArgumentParser, *, reads: int) -> Callable[..., object]:
    """Returns the function that adds another to their group."""
    add = parser.add_argument_group("connection options").add_argument
    add("--revision", type=int, choices=(1, 2), help="MPA revision (default: 2, falling back to 1)")
    add("--crc", action=argparse.BooleanOptionalAction, help="ask for CRCs (default: yes)")
    add("--markers", action="store_true", default=None, help="ask the peer to send markers")
    add("--rtr", metavar="KINDS", help="any of send,write,read; or none (default: all three)")
    add("--ird", type=int, metavar="N", help=f"most Reads to serve at once (default: {reads})")
    add("--ord", type=int, metavar="N", help=f"most Reads to have outstanding (default: {reads})")
    add("--mulpdu", type=int, metavar="OCTETS", help="largest ULPDU (default: from TCP's MSS)")
    add_port_mapper(add)
    add("--timeout", type=float, metavar="SECONDS", help="for each wait on the peer (default: 10)")
    add("--pcap", metavar="FILE", help="record the traffic, for iwarp dissect or Wireshark")
    return add


def add_port_mapper(add: Callable[..., object]) -> None:
    text = "answer port mapper queries when listening; or never make one when connecting"
    add("--port-mapper", action=argparse.BooleanOptionalAction, help=text)


def connection_options(arguments: argparse.Namespace) -> Options:
    given = {name: getattr(arguments, name, None) for name in _NEGOTIATION}
    return cast(Options, {name: value for name, value in given.items() if value is not None})


def listening_options(arguments: argparse.Namespace) -> Options:
    """The library refuses a large Reply only when a client comes, which may be hours later."""
    size = len(arguments.private_data or b"")
    most = safe_reply_size(enhanced=arguments.revision != 1)
    if size > most and not arguments.large_reply:
        raise ValueError(
            f"a Reply with {size} octets of private data crashes the kernel of a Linux siw client:"
            f" give at most {most}, or pass --large-reply"
        )
    return {**connection_options(arguments), "large_reply": arguments.large_reply}
