"""The `iwarp` command. Exit status: 0 success, 1 the peer or the data failed, 2 a wrong call."""

import os
import sys
from collections.abc import Sequence

import iwarp
from iwarp._cli import check, demo, dissect, perf, ping, relay, run
from iwarp._cli.arguments import Parser
from iwarp._cli.output import complain


def make_parser() -> Parser:
    parser = Parser(prog="iwarp", description="RDMA over ordinary TCP: an iWARP endpoint.")
    version = f"iwarp {iwarp.__version__} (backend: {iwarp.accel.BACKEND})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, run, ping, perf, dissect, check, relay):
        command.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except (ValueError, iwarp.ListenError) as error:
        complain(error)
        return 2
    except iwarp.Error as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:  # our output failed, so drop the rest, or the exit would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as after `| head`
            return 141
        complain(error)
        return 2
