"""From a peer's Terminate to the work request that caused it, and the status that it is due."""

from collections.abc import Iterable

from iwarp._causes import Cause
from iwarp._device.abi.verbs import Status, Wr
from iwarp._device.verbs.wqe import ANSWERED, SENDS, WRITES, Wqe
from iwarp._errors import Terminated
from iwarp.ddp._headers import UNTAGGED, TaggedHeader, parse_header
from iwarp.rdmap._headers import READ_REQUEST, SEND_QUEUE, Opcode, ReadRequest

_BY_CAUSE = {
    Cause.NO_BUFFER.value: Status.RNR_RETRY_EXC_ERR,
    Cause.TOO_LONG.value: Status.REM_INV_REQ_ERR,
}
_BY_TYPE = {
    (0, 1): Status.REM_ACCESS_ERR,  # RDMAP's remote protection errors
    (1, 1): Status.REM_ACCESS_ERR,  # DDP's tagged buffer errors
    (0, 2): Status.REM_INV_REQ_ERR,  # RDMAP's remote operation errors
}


def status_of(error: Terminated) -> int:
    cause = error.layer, error.etype, error.code
    return _BY_CAUSE.get(cause) or _BY_TYPE.get(cause[:2], Status.REM_OP_ERR)


def culprit(error: Terminated, started: Iterable[Wqe]) -> Wqe | None:
    return next((wqe for wqe in started if error.quoted and _is_quoted(wqe, error.quoted)), None)


def _is_quoted(wqe: Wqe, quoted: bytes) -> bool:
    header = parse_header(quoted)
    opcode = header.ulp_control & 0xF
    if isinstance(header, TaggedHeader):
        is_within = 0 <= header.offset - wqe.address < wqe.length
        return (
            opcode == Opcode.WRITE
            and wqe.opcode in WRITES
            and wqe.rkey == header.stag
            and is_within
        )
    if header.queue == SEND_QUEUE:
        return (wqe.last_msn - header.msn) % (1 << 32) < SENDS.get(wqe.opcode, 0)
    if wqe.opcode == Wr.RDMA_READ and len(body := quoted[UNTAGGED.size :]) == READ_REQUEST.size:
        read = ReadRequest.unpack(body)
        end = read.source_offset + read.length
        return (read.source_stag, end) == (wqe.rkey, wqe.address + wqe.length)
    return wqe.opcode in ANSWERED and (wqe.opcode == Wr.RDMA_READ) == (
        opcode == Opcode.READ_REQUEST
    )
