"""The express lane: a plain Send of one FPDU, with no work request on either side.

Nearly every small message is of this kind, and its header differs from the last one's only in its
MSN. So the rules are applied once, to predict that header, as TCP does with its own. An FPDU that
differs from the prediction in any bit, or whose CRC fails, is left for the receiver to judge.
"""

from iwarp._arguments import Octets
from iwarp.accel._backend import frame, unwrap
from iwarp.ddp._headers import UNTAGGED, WHOLE_UNTAGGED
from iwarp.ddp._untagged import MSN_MASK
from iwarp.rdmap._counters import Tally
from iwarp.rdmap._headers import SEND_QUEUE, VERSION_BITS, Opcode
from iwarp.rdmap._receiver import Receiver
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._sender import Sender
from iwarp.rdmap._work import Send

_SEND = Opcode.SEND.value
_CONTROL = VERSION_BITS | _SEND
_HEADER_SIZE, _pack = UNTAGGED.size, UNTAGGED.pack
_PREDICTED = _pack(WHOLE_UNTAGGED, _CONTROL, 0, SEND_QUEUE, 0, 0)


class Express:
    """A connection with no markers has one from the peer's first FPDU until it begins to end."""

    __slots__ = ("_crc", "_queue", "_received", "_receiver", "_sender", "_sends", "_sent")

    def __init__(
        self,
        crc: bool,
        queue: SendQueue,
        sender: Sender,
        receiver: Receiver,
        sent: Tally,
        received: Tally,
    ) -> None:
        self._crc, self._queue, self._sender, self._receiver = crc, queue, sender, receiver
        self._sends = receiver.queues[SEND_QUEUE]
        self._sent, self._received = sent, received

    def wrap(self, payload: Octets) -> bytes | None:
        """The FPDU of a Send, if it may go now. Nothing changes until `sent`."""
        sender, queue = self._sender, self._queue
        room = sender.framer.mulpdu - _HEADER_SIZE
        if len(payload) > room or sender.unsent or sender.message or queue.waiting:
            return None
        msn = queue.msns[SEND_QUEUE] + 1 & MSN_MASK
        header = _pack(WHOLE_UNTAGGED, _CONTROL, 0, SEND_QUEUE, msn, 0)
        return frame(header, payload, room, None, self._crc)

    def sent(self, fpdu: bytes, count: int) -> Send | None:
        """TCP took so many octets of it. If not all, returns work that stands for the rest."""
        sender, msns, tally = self._sender, self._queue.msns, self._sent
        msns[SEND_QUEUE] = msns[SEND_QUEUE] + 1 & MSN_MASK
        tally.fpdus = sender.framer.fpdus = sender.framer.fpdus + 1
        tally.messages[_SEND] += 1
        sender.work_end = tally.octets = tally.octets + count
        if count == len(fpdu):
            return None
        sender.adopt(rest := Send(b""), fpdu[count:])
        return rest

    def unwrap(self, data: Octets, stop: int, limit: int) -> tuple[int, list[bytes], int]:
        """Receives the Sends that begin `data`. Returns their end, payloads and total length."""
        if self._receiver.arriving:
            return 0, [], 0
        sends, tally = self._sends, self._received
        unwrapped = unwrap(data, 0, stop, _PREDICTED, sends.msn, limit, self._crc)
        count = len(unwrapped[1])
        sends.msn = sends.msn + count & MSN_MASK
        tally.octets += unwrapped[0]
        tally.fpdus += count
        tally.messages[_SEND] += count
        return unwrapped
