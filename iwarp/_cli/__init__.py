"""The `iwarp` command. Exit status: 0 success, 1 the peer or the data failed, 2 a wrong call."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

import iwarp
from iwarp._cli.arguments import Parser
from iwarp._cli.output import complain

_COMMANDS = "demo", "run", "ping", "perf", "dissect", "check", "relay"


def make_parser(names: Sequence[str] = _COMMANDS) -> Parser:
    parser = Parser(prog="iwarp", description="RDMA over ordinary TCP: an iWARP endpoint.")
    version = f"iwarp {iwarp.__version__} (backend: {iwarp.accel.BACKEND})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        import_module(f"iwarp._cli.{name}").add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    named = [word for word in words[:1] if word in _COMMANDS]  # it need not wait for the others
    arguments = make_parser(named or _COMMANDS).parse_args(words)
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
