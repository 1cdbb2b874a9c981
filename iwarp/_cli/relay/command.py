"""`iwarp relay`: stands between two peers, and makes faults in what passes."""

import argparse
import json
import signal
import sys
import threading
from contextlib import ExitStack
from typing import Any

from iwarp._addresses import show
from iwarp._cli import arguments as common
from iwarp._cli.output import complain, printable
from iwarp._cli.ping import rping

_EXIT_TIMEOUT = 5

_DESCRIPTION = """\
Stands between two iWARP peers until it is interrupted, and makes the faults that you name.
With no fault it changes no octet. Point the initiator at the address that --listen gives."""
_EPILOG = """\
A FAULT is ACTION[:key=value,...], such as bad-crc:op=write,nth=3.

actions, with their own keys:
  bad-crc                  give the FPDU a wrong CRC
  corrupt at=0             invert that octet of the payload, under a good CRC
  drop, duplicate          leave the FPDU out, or send it twice
  delay seconds=0.1        hold it back, with all that follows it
  stall at=0 seconds=      stop that direction, for good unless seconds is given
  cut at= seconds=0.02     split the TCP segment at that octet (default: the middle)
  reset, close at=0        end both legs in its place, or after that many of its octets
  terminate code=0/0/0     send a Terminate in its place; to=receiver, sender or both
  set FIELD=N, +N or -N    change stag, offset, msn, queue, last, opcode, ddp_version,
                           rdmap_version, or a Read's length, sink_stag or sink_offset; or in a
                           Request or Reply, revision, markers, crc, rejected, enhanced,
                           pd_length, ird or ord

keys that choose the place (with none, every message gets the fault):
  op=                      send, write, read, read_response, atomic, immediate, rtr, ...;
                           or request or reply, for the frames of the handshake
  sender=                  initiator or responder
  nth=N, every=N           the Nth such message of the whole run, or every Nth
  chance=P                 with this probability, from 0 to 1
  connection=N or each     only on that connection, or count anew on each
  fpdu=N, last or all      which FPDU of a long message (default: the first)"""


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "relay",
        help="stand between two peers, and make faults",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("target", metavar="HOST[:PORT]", help=f"the responder (default port: {rping.PORT})")
    add(
        "--listen",
        required=True,
        metavar="[HOST:]PORT",
        help="where initiators connect, on 127.0.0.1 unless a HOST is given",
    )
    add("--fault", action="append", default=[], help="a fault to make; may be repeated")
    add("--seed", type=int, default=0, metavar="N", help="for faults with a chance (default: 0)")
    add("--json", action="store_true", help="print JSON Lines")
    add("--pcap", metavar="FILE", help="record both legs, for iwarp dissect or Wireshark")
    add(
        "--timeout",
        type=common.seconds,
        default=10,
        metavar="SECONDS",
        help="to connect to the responder, and for a side to close after a fault (default: 10)",
    )
    common.add_port_mapper(add)
    add = parser.add_argument_group("rewriting the handshake").add_argument
    add("--revision", type=int, choices=(1, 2), help="the highest to let pass; 1 refuses 2")
    add("--rtr", metavar="KINDS", help="leave only these of send,write,read; or none")
    add("--ird", type=int, metavar="N", help="lower the initiator's IRD to N")
    add("--ord", type=int, metavar="N", help="lower the initiator's ORD to N")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from iwarp.testing import Relay  # only here, since the other commands need not wait for it

    output_failed = threading.Event()

    def report(event: dict[str, Any]) -> None:
        try:
            line = printable(f"connection {event['connection']}: {event['text']}")
            print(json.dumps(event) if arguments.json else line, flush=True)
        except OSError:
            output_failed.set()
            raise  # and the relay's `close` raises it again

    names = "seed", "revision", "rtr", "ird", "ord", "pcap", "timeout"
    # Closing prints the last events, which would wait for good on a pipe that nobody reads.
    watchdog = threading.Timer(_EXIT_TIMEOUT, signal.raise_signal, [signal.SIGTERM])
    with (
        common.until_interrupted(),
        ExitStack() as after_closing,
        Relay(
            *common.address(arguments.target, rping.PORT),
            listen=common.listen_address(arguments.listen, rping.PORT),
            faults=arguments.fault,
            on_event=report,
            port_mapper=arguments.port_mapper,
            **{name: getattr(arguments, name) for name in names},
        ) as relay,
    ):
        stream = sys.stderr if arguments.json else sys.stdout
        try:
            print(f"listening on {show(relay.address)}", file=stream, flush=True)
            while not output_failed.wait(1):  # an endless wait ignores Ctrl-C on Windows
                pass
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            after_closing.callback(watchdog.cancel)
            watchdog.start()
    for text in relay.unmade:
        complain(f"the fault {text} was never made")
    return 0
