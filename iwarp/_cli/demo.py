"""`iwarp demo`: two endpoints on loopback, and what crossed the wire between them."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, cast

import iwarp
from iwarp._cli import arguments as common
from iwarp._cli.output import Output, summary
from iwarp._endpoint.options import Options, Settings
from iwarp._pcap.writer import ETHERNET, Recording

if TYPE_CHECKING:
    from iwarp.capture import Message, Startup

_GREETING = b"hello, RDMA"


class _Memory(Recording):
    """Keeps the frames, where another recording would write a file."""

    def __init__(self) -> None:
        super().__init__()
        self._frames: list[tuple[int, bytes, int, float]] = []

    def write(self, frames: list[bytes], nanoseconds: int) -> None:
        self._frames += [(ETHERNET, frame, len(frame), nanoseconds / 1e9) for frame in frames]

    def crossings(self) -> "list[Startup | Message]":
        from iwarp.capture import Message, Startup
        from iwarp.capture._analyser import Analyser
        from iwarp.capture._detail import Detail

        records = Analyser(detail=Detail(keep=64)).read(self._frames)
        return [record for record in records if isinstance(record, Startup | Message)]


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
    memory, timeout = bytearray(4096), Settings(options).handshake_timeout
    with iwarp.listen(**options) as listener, ThreadPoolExecutor() as pool:
        accepting = pool.submit(lambda: listener.next_request(timeout).accept())
        tapped = cast(Options, {**options, "pcap": (tap := _Memory())})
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
    return _Story(tap.crossings(), client, in_memory, read_back)


def _draw(story: _Story) -> None:
    from rich import box  # only here, since it is slow to import
    from rich.console import Console
    from rich.table import Table

    from iwarp._cli.dissect import wording

    console = Console(markup=False, highlight=False, emoji=False)
    table = Table("client", "", "server", "octets", "contents", box=box.SIMPLE_HEAD)
    table.columns[3].justify = "right"
    for column in table.columns[:3]:
        column.no_wrap = True
    for crossing in story.crossings:
        outward = crossing.sender == "initiator"
        title = wording.title(crossing)
        ends = (title, "->", "") if outward else ("", "<-", title)
        style = "cyan" if outward else "green"
        table.add_row(*ends, str(crossing.wire_length), wording.gist(crossing), style=style)
    console.print("Two iWARP endpoints on loopback. This crossed the wire:")
    console.print(table)
    console.print(f"Agreed: {summary(story.client.negotiated)}.")
    console.print(f"The client wrote {_GREETING!r} into the server's memory and read it back.")
