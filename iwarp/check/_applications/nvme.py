"""An NVMe over Fabrics target. All fields are little-endian.

Only the admin queue of the discovery controller is used. That controller has no namespace, so no
command can reach stored data, whatever a faulty device makes of it.
"""

import struct
import time
import uuid
from typing import NamedTuple

from iwarp.check._application import Application
from iwarp.check._applications import buffers
from iwarp.check._session import Session
from iwarp.check._verdicts import Skipped, require
from iwarp.testing import Segment

_IDENTIFY, _FABRICS = 0x06, 0x7F  # opcodes
_PROPERTY_SET, _CONNECT, _PROPERTY_GET = 0x00, 0x01, 0x04  # the types of Fabrics command
_VS, _CC, _CSTS = 0x08, 0x14, 0x1C  # properties
_ENABLE = 4 << 20 | 6 << 16 | 1  # in CC, with the sizes of queue entries
_READY = 1  # in CSTS
_CONTROLLER = 1  # what Identify is to describe
_ENTRIES, _ANY_CONTROLLER = 32, 0xFFFF
_USES_SGL, _KEYED = 0x40, 0x40

_COMMAND = struct.Struct("<BBHI16xQQ3I12x")
_COMPLETION = struct.Struct("<Q4xHH")
_HOST = uuid.UUID("6b1f0c52-7d0e-4c57-9a43-1c5e2f8d3a90")
_CONNECT_DATA = struct.pack(
    "<16sH238x256s256s256x",
    _HOST.bytes,
    _ANY_CONTROLLER,
    b"nqn.2014-08.org.nvmexpress.discovery",
    f"nqn.2014-08.org.nvmexpress:uuid:{_HOST}".encode(),
)


class _Completion(NamedTuple):
    result: int
    status: int


class Nvme(Application):
    """Any status is an answer, since it shows that the command arrived."""

    port = 4420
    private_data = struct.pack("<5H22x", 0, 0, _ENTRIES, _ENTRIES - 1, _ANY_CONTROLLER)
    too_long = 1 << 20
    only = "responder"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._id = 0  # of the last command
        self._connect = _Completion(0, 0)

    def begin(self) -> None:
        read, data = self.make_read()
        self.session.send(read.response(data))
        self.finish_read()

    def prompt(self) -> Segment:
        return self._command(_FABRICS, _PROPERTY_GET, (0, _VS, 0))

    def answered(self) -> None:
        self._completion(self._id)

    def make_read(self) -> tuple[Segment, bytes]:
        """Connect's data is fetched by a Read. It must be a queue's first command."""
        source = buffers.SOURCE_STAG, buffers.SOURCE_OFFSET, len(_CONNECT_DATA)
        self.session.send(self._command(_FABRICS, _CONNECT, (0, _ENTRIES - 1, 0), source))
        read = self.session.expect("read_request")
        return read, buffers.asked_for(read, _CONNECT_DATA)

    def finish_read(self) -> None:
        self._connect = self._completion(1, source=_CONNECT_DATA)

    def make_write(self) -> None:
        _accepted("Connect to its discovery controller", self._connect)
        self._enable()
        page = bytearray(b"\xff" * 4096)
        sink = buffers.SINK_STAG, buffers.SINK_OFFSET, len(page)
        self.session.send(self._command(_IDENTIFY, 0, (_CONTROLLER, 0, 0), sink))
        _accepted("Identify", self._completion(self._id, sink=page))
        controller = int.from_bytes(page[78:80], "little")
        is_right = controller == self._connect.result & 0xFFFF and page[768:772] == b"nqn."
        require(is_right, "the data of Identify does not describe our controller")

    def _enable(self) -> None:
        self.session.send(self._command(_FABRICS, _PROPERTY_SET, (0, _CC, _ENABLE)))
        _accepted("to enable its controller", self._completion(self._id))
        deadline = time.monotonic() + self.session.peer.timeout
        while time.monotonic() < deadline:
            self.session.send(self._command(_FABRICS, _PROPERTY_GET, (0, _CSTS, 0)))
            if self._completion(self._id).result & _READY:
                return
            time.sleep(0.01)
        raise Skipped("the target's controller does not become ready")

    def _command(
        self,
        opcode: int,
        kind: int,
        words: tuple[int, int, int],
        buffer: tuple[int, int, int] = (0, 0, 0),
    ) -> Segment:
        stag, offset, length = buffer
        self._id = (self._id + 1) % 0xFFFF  # 0xFFFF is no command's
        sgl = offset, _KEYED << 56 | stag << 24 | length
        return Segment("send", _COMMAND.pack(opcode, _USES_SGL, self._id, kind, *sgl, *words))

    def _completion(
        self, id: int, *, source: bytes = b"", sink: bytearray | None = None
    ) -> _Completion:
        capsule = buffers.next_send(self.session, source=source, sink=sink)
        size = len(capsule)
        require(size == _COMPLETION.size, f"a Send of {size} octets, which is no NVMe completion")
        result, answered, status = _COMPLETION.unpack(capsule)
        require(answered == id, f"the completion of command {answered}, not of {id}")
        return _Completion(result, status >> 1 & 0x7FF)


def _accepted(what: str, completion: _Completion) -> None:
    if completion.status:
        raise Skipped(f"the target refuses {what}, with the status {completion.status:#x}")
