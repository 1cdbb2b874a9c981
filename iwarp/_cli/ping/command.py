"""`iwarp ping`: checks a link with verified Reads and Writes, against itself or a stock rping."""

import argparse
import itertools
import mmap
import threading
import time
from contextlib import suppress
from functools import partial

import iwarp
import iwarp._sockets as sockets
from iwarp._addresses import show
from iwarp._cli import arguments as common
from iwarp._cli.output import Output, complain
from iwarp._cli.ping import rping
from iwarp._cli.ping.storm import MAX_CONNECTIONS, Storm
from iwarp._cli.ping.tally import Tally
from iwarp._endpoint.options import Options, Settings
from iwarp.mpa._negotiation import make_request


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "ping",
        help="move verified data to and from rping, or another iwarp ping",
        description="Speaks the protocol of rdma-core's rping, as its client or as its server.",
    )
    common.add_roles(parser, rping.PORT)
    parser.add_argument(
        "--count",
        type=common.whole_number(0, 1 << 62),
        metavar="N",
        help="rounds; 0 goes on until interrupted (default: 5)",
    )
    parser.add_argument(
        "--size",
        type=common.whole_number(1, rping.MAX_SIZE),
        metavar="OCTETS",
        help="at most a stock server's own -S (default: 64)",
    )
    parser.add_argument(
        "--connections",
        type=common.whole_number(1, MAX_CONNECTIONS),
        metavar="N",
        help="open so many together, and report their set-up times and failures",
    )
    text = "make a new connection for each round, and report likewise"
    parser.add_argument("--reconnect", action="store_true", help=text)
    common.add_large_reply(parser)
    common.add_connection_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    timeout = common.patience(arguments)
    is_storm = arguments.connections or arguments.reconnect
    if arguments.listen is not None:
        if is_storm or arguments.count is not None or arguments.size is not None:
            names = "--connections and --reconnect" if is_storm else "--count and --size"
            raise ValueError(f"{names} are the client's to choose, not the listener's")
        return _listen(arguments, timeout)
    target = common.address(arguments.target, rping.PORT)
    connect = partial(iwarp.connect, *target, **_options(arguments))
    output, size = Output(arguments.json), arguments.size or 64
    count = 5 if arguments.count is None else arguments.count
    if not is_storm:
        return _ping(connect(), count, size, timeout, output)
    sockets.checked_address(*target, lowest_port=1)  # once, and not in each client's thread
    make_request(Settings(_options(arguments)).offer)
    clients = arguments.connections or 1
    return _storm(Storm(connect, clients, count, arguments.reconnect, size, timeout), output)


def _options(arguments: argparse.Namespace) -> Options:
    is_client = arguments.listen is None
    options = (common.connection_options if is_client else common.listening_options)(arguments)
    options.update({"max_message": rping.MAX_SEND, "max_unread": 4 * rping.MAX_SEND})
    return options


def _storm(storm: Storm, output: Output) -> int:
    tally = Tally()
    try:
        storm.run(tally)
    except KeyboardInterrupt:
        if storm.rounds or not tally.has_outcome:
            tally.report(output, storm.size)
            raise
    failed, tried = tally.report(output, storm.size)
    if failed:
        complain(f"{failed} of {tried} connections failed")
    return 1 if failed else 0


def _ping(conn: iwarp.Connection, count: int, size: int, timeout: float, output: Output) -> int:
    rounds, elapsed = 0, 0.0
    try:
        with conn:
            output.connection(1, conn, initiator=True)
            started = time.perf_counter()
            for _ in itertools.islice(rping.client_rounds(conn, size, timeout), count or None):
                took = time.perf_counter() - started
                rounds, elapsed = rounds + 1, elapsed + took
                output.say(f"round {rounds}: {size} octets verified in {took * 1000:.3f} ms")
                started = time.perf_counter()
    except KeyboardInterrupt:
        if count or not rounds:
            raise
    except iwarp.Error as error:
        complain(f"round {rounds + 1}: {error}{_hint(error, conn, rounds, size)}")
        return 1
    text = f"{rounds} rounds of {size} octets verified, {elapsed / rounds * 1000:.3f} ms on average"
    output.say(text, "result", connection=1, rounds=rounds, size=size)
    return 0


def _hint(error: iwarp.Error, conn: iwarp.Connection, rounds: int, size: int) -> str:
    """The two ways in which a stock server fails its first round with no word of why."""
    if rounds or not isinstance(error, iwarp.Closed | iwarp.ConnectionLost | iwarp.Timeout):
        return ""
    if conn.negotiated.revision == 1:
        return "; on siw, a stock rping server needs -q for revision 1"
    return f"; a stock rping server needs -S {size} or more" if size > 64 else ""


def _listen(arguments: argparse.Namespace, timeout: float) -> int:
    output, where = Output(arguments.json), common.listen_address(arguments.listen, rping.PORT)
    threading.stack_size(rping.STACK_SIZE)
    with common.until_interrupted(), iwarp.listen(*where, **_options(arguments)) as listener:
        output.listening(listener)
        for id, request in enumerate(listener, 1):
            server = threading.Thread(target=_serve, args=(id, request, output, timeout))
            server.daemon = True
            try:
                # Stacks must not take the last addresses, or the interpreter itself would die.
                mmap.mmap(-1, 16 << 20).close()
                server.start()
            except (OSError, RuntimeError):
                complain(f"{show(request.peer)}: rejected, as no more threads can be started")
                with suppress(iwarp.Error):
                    request.reject()
    return 0


def _serve(id: int, request: iwarp.Request, output: Output, timeout: float) -> None:
    rounds = size = 0
    try:
        with request.accept() as conn:
            output.connection(id, conn, initiator=False)
            for length in rping.server_rounds(conn, timeout):
                rounds, size = rounds + 1, length
    except (iwarp.Error, ValueError, MemoryError) as error:
        complain(f"{show(request.peer)}: round {rounds + 1}: {str(error) or 'out of memory'}")
    else:
        text = f"{show(request.peer)} closed after {rounds} rounds of {size} octets"
        output.say(text, "result", connection=id, rounds=rounds, size=size)
