"""`iwarp demo`: two endpoints on loopback, and what crossed the wire between them."""

import argparse
import io
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, cast

import iwarp
from iwarp._cli import arguments as common
from iwarp._cli.output import Output, summary
from iwarp._endpoint.options import Options, Settings
from iwarp._pcap.writer import Excerpt

if TYPE_CHECKING:
    from iwarp.capture import Message, Startup

_GREETING = b"hello, RDMA"


class _Story(NamedTuple):
    crossings: "list[Startup | Message]"
    client: iwarp.Connection
    in_memory: bytes
    read_back: bytes


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "demo",
        help="watch two endpoints Send, Write and Read on loopback",
        description="Two endpoints on loopback negotiate, Send, Write and Read."
        " The options apply to both.",
    )
    common.add_connection_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    story = _play(common.connection_options(arguments))
    if not story.in_memory == story.read_back == _GREETING:
        raise iwarp.Error(f"wrote {_GREETING!r}, but read {story.read_back!r} back")
    if arguments.json:
        output = Output(as_json=True)
        output.connection(1, story.client, initiator=True)
        for crossing in story.crossings:
            if "type" in (fields := crossing.as_dict()):
                output.say("", **fields)
    else:
        _draw(story)
    return 0


def _play(options: Options) -> _Story:
    options = {**options, "large_reply": True}  # the client is our own, and no siw
    memory, timeout = bytearray(4096), Settings(options).handshake_timeout
    with iwarp.listen(**options) as listener, ThreadPoolExecutor() as pool:
        accepting = pool.submit(lambda: listener.next_request(timeout).accept())
        tapped = cast(Options, {**options, "pcap": (tap := Excerpt())})
        with iwarp.connect(*listener.address, **tapped) as client, accepting.result() as server:
            client.send(b"where may I write?")
            server.recv(timeout)
            region = server.register(memory, remote_read=True, remote_write=True)
            server.send(region.remote.pack())

            # The server's code does nothing for these two: they are one-sided.
            remote = iwarp.RemoteBuffer.unpack(client.recv(timeout).data)[64 : 64 + len(_GREETING)]
            client.write(_GREETING, remote)
            read_back = client.read(remote, timeout=timeout)

            client.send(b"done")
            server.recv(timeout)
    in_memory = bytes(memory[remote.offset :][: remote.length])
    return _Story(_crossings(tap.pcap()), client, in_memory, read_back)


def _crossings(pcap: bytes) -> "list[Startup | Message]":
    from iwarp.capture import Message, Startup, dissect

    records = dissect(io.BytesIO(pcap), max_payload=64)
    return [record for record in records if isinstance(record, Startup | Message)]


def _draw(story: _Story) -> None:
    from rich import box  # only here, since it is slow to import
    from rich.console import Console
    from rich.table import Table

    from iwarp._cli.dissect import wording

    console = Console(markup=False, highlight=False, emoji=False)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(no_wrap=True)
    table.add_column("message", no_wrap=True)
    table.add_column("octets", justify="right", no_wrap=True)
    table.add_column("contents")
    for crossing in story.crossings:
        arrow, style = ("->", "cyan") if crossing.sender == "initiator" else ("<-", "green")
        cells = wording.title(crossing), str(crossing.wire_length), wording.gist(crossing)
        table.add_row(arrow, *cells, style=style)
    console.print("A client (->) and a server (<-) talk on loopback. This crossed the wire:\n")
    console.print(table)
    console.print(f"\nAgreed: {summary(story.client.negotiated)}.")
    console.print(f"The client wrote {_GREETING!r} into the server's memory and read it back.")
