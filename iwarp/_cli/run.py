"""`iwarp run`: gives a verbs program an RDMA device."""

import argparse
import socket
from ipaddress import ip_address

import iwarp._sockets as sockets
from iwarp._cli import arguments as common
from iwarp._cli.output import complain
from iwarp._endpoint.options import Settings
from iwarp._mapper_answers import PortMapper

_MAX_READS = 128

_DESCRIPTION = """\
Runs a program that uses libibverbs and librdmacm, and gives it and all its descendants one iWARP
device. It needs no root and no kernel module. The exit status is the program's."""


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="give a verbs program an RDMA device",
        description=_DESCRIPTION,
        usage="%(prog)s [options] -- PROGRAM [ARGS]",
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add(
        "--address",
        default="127.0.0.1",
        metavar="IP",
        help="for queue pairs that do without the connection manager (default: 127.0.0.1)",
    )
    add("--fault", action="append", default=[], help="as for iwarp relay; may be repeated")
    add("--seed", type=int, default=0, metavar="N", help="for faults with a chance (default: 0)")
    common.add_wire_options(parser, reads=_MAX_READS)
    parser.set_defaults(run=_run)


def _checked_host(text: str) -> str:
    try:
        address = ip_address(text.strip())
    except ValueError:
        raise ValueError(f"--address must be an IP address, not {text!r}") from None
    if address.is_unspecified or address.is_multicast or "%" in text:
        raise ValueError(f"--address must be one that a peer can connect to, not {address}")
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        raise ValueError(f"cannot use the address {address}: {sockets.reason(error)}") from None
    return str(address)


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("name a program to run, as in: iwarp run -- ibv_devinfo")
    if not sockets.LINUX:
        raise ValueError("iwarp run works only on Linux")
    # These are imported only here, since the other commands need not wait for them.
    from iwarp._device.config import Config
    from iwarp._device.launcher import launch

    if arguments.fault:
        from iwarp.testing._relay.rules import Rules

        Rules(arguments.fault, None, arguments.seed)
    for name in ("ird", "ord"):
        if not 0 <= (getattr(arguments, name) or 0) <= _MAX_READS:
            raise ValueError(f"--{name} must be from 0 to {_MAX_READS}")
    host, settings = (
        _checked_host(arguments.address),
        Settings(common.connection_options(arguments)),
    )
    if settings.port_mapper:  # now, since the program could be told only that `listen` failed
        with socket.create_server(("127.0.0.1", 0)) as probe:
            PortMapper(probe).close()
    if settings.pcap:
        settings.pcap.begin()
    options = common.connection_options(arguments)
    return launch(command, Config(host, options, arguments.fault, arguments.seed, complain))
