"""The command's arguments, and its connections."""

import argparse
import itertools
import time
from contextlib import ExitStack

import iwarp
from iwarp._cli import arguments as common
from iwarp._cli.output import Output, complain
from iwarp._cli.perf.control import PORT, Control, PerfFailed
from iwarp._cli.perf.display import Display
from iwarp._cli.perf.plan import MAX_CONNECTIONS, MAX_COUNT, MAX_SIZE, OPS, Plan
from iwarp._cli.perf.script import play
from iwarp._cli.perf.traffic import Traffic

_SPIN = 0.01  # seconds of each wait
_MISMATCH = "a stock tool must be the same test, with -R and the same size, count and -q"
_RELISTENING = 0.1


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "perf",
        help="measure bandwidth or latency, against perftest -R or another iwarp perf",
        description="Speaks the protocol of ib_write_bw -R and its five siblings."
        " A listener follows another iwarp perf's choices, and must be given a stock client's.",
    )
    add = parser.add_argument
    add("op", nargs="?", choices=OPS, help="the operation; a listener's default is write")
    common.add_roles(parser, PORT)
    add("--latency", action="store_true", help="time round trips, one at a time")
    sizes = parser.add_mutually_exclusive_group().add_argument
    size = common.whole_number(1, MAX_SIZE)
    sizes("--size", type=size, metavar="OCTETS", help="default: 65536, or 2 for --latency")
    sizes("--sweep", action="store_true", help="each power of two from 2 octets to 8 MiB")
    count = common.whole_number(1, MAX_COUNT)
    add("--count", type=count, metavar="N", help="default: 1000, or 5000 for Write bandwidth")
    add(
        "-q",
        "--connections",
        type=common.whole_number(1, MAX_CONNECTIONS),
        default=1,
        metavar="N",
        help="data connections for bandwidth, each with --count messages (default: 1)",
    )
    add("--busy-poll", action="store_true", help="spin, not sleep, while waiting for the peer")
    common.add_large_reply(parser)
    common.add_connection_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    op, latency = arguments.op or "write", arguments.latency
    size = None if arguments.sweep else arguments.size or (2 if latency else 65536)
    count = arguments.count or (5000 if op == "write" and not latency else 1000)
    if latency and count < 2:
        raise ValueError("--latency needs a --count of 2 or more")
    if latency and arguments.connections > 1:
        raise ValueError("--latency uses one connection, as perftest does, so it takes no -q")
    run = _measure if arguments.listen is None else _listen
    run(arguments, Plan(op, latency, size, count, arguments.connections))
    return 0


def _measure(arguments: argparse.Namespace, plan: Plan) -> None:
    output, timeout = Output(arguments.json), common.patience(arguments)
    target, options = common.address(arguments.target, PORT), common.connection_options(arguments)
    with iwarp.connect(*target, **options) as conn, ExitStack() as stack:
        control = Control(conn, client=True, timeout=timeout)
        is_stock = control.open(plan) is None
        # A stock server stops listening in between, and listens again about now. siw never
        # accepts a connection that completes during that call, so we keep clear of it.
        if is_stock:
            time.sleep(_RELISTENING)
        # A Read stops the clock of a Write test, but a stock server asks for an IRD of 0. If its
        # device keeps to that, only a Read RTR makes it allow one (RFC 6581 section 9.1).
        is_write = (plan.op, plan.latency) == ("write", False)
        if is_stock and is_write and conn.negotiated.rtr and not conn.negotiated.ord:
            options.setdefault("rtr", "read")
        options.update({"connect_retries": 50, "max_message": max(plan.sizes)})
        options["busy_poll"] = _SPIN * arguments.busy_poll
        options["pd"] = pd = stack.enter_context(iwarp.ProtectionDomain())
        data = [
            stack.enter_context(iwarp.connect(*target, **options)) for _ in range(plan.connections)
        ]
        if (is_write or plan.op == "read") and not data[0].negotiated.ord:
            raise PerfFailed("this test needs Reads, and the ORD that was agreed is 0")
        output.connection(1, data[0], initiator=True)
        try:
            _perform(control, data, pd, plan, Display(output, plan, 1), timeout)
        except iwarp.Error as error:
            raise PerfFailed(f"{error}; {_MISMATCH}" if is_stock else error) from None


def _perform(
    control: Control,
    data: list[iwarp.Connection],
    pd: iwarp.ProtectionDomain,
    plan: Plan,
    display: Display,
    timeout: float,
) -> None:
    with display:
        for result in play(control, Traffic(data, pd, plan, timeout, display.progress), plan):
            display.add(result)


def _listen(arguments: argparse.Namespace, plan: Plan) -> None:
    """Serves one client at a time, since two would spoil each other's figures."""
    output, where = Output(arguments.json), common.listen_address(arguments.listen, PORT)
    with (
        common.until_interrupted(),
        iwarp.listen(*where, **common.listening_options(arguments)) as listener,
    ):
        output.listening(listener)
        for id in itertools.count(1):
            request = listener.next_request()
            try:
                _serve(id, listener, request, plan, arguments)
            except (iwarp.Error, ValueError, MemoryError) as error:
                complain(f"{request.peer[0]}: {str(error) or 'out of memory'}")


def _serve(
    id: int,
    listener: iwarp.Listener,
    request: iwarp.Request,
    plan: Plan,
    arguments: argparse.Namespace,
) -> None:
    output, timeout = Output(arguments.json), common.patience(arguments)
    with request.accept(max_message=4096) as conn, ExitStack() as stack:
        control = Control(conn, client=False, timeout=timeout)
        theirs = control.open(plan)
        plan = theirs or plan
        pd, data = stack.enter_context(iwarp.ProtectionDomain()), []
        try:
            for _ in range(plan.connections):
                while (another := listener.next_request(timeout)).peer[0] != request.peer[0]:
                    another.reject(b"another test is running")
                accepted = another.accept(
                    pd=pd,
                    max_message=max(plan.sizes),
                    busy_poll=_SPIN * arguments.busy_poll,
                    send_first=(plan.op, plan.latency) == ("write", True),
                )
                data.append(stack.enter_context(accepted))
            output.connection(id, data[0], initiator=False)
            _perform(control, data, pd, plan, Display(output, plan, id), timeout)
        except iwarp.Error as error:
            raise PerfFailed(error if theirs else f"{error}; {_MISMATCH}") from None
    output.say(f"finished: {plan.title}")
