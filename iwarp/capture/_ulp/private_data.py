"""The private data of the protocols that commonly run over iWARP."""

import struct
from typing import Any

from iwarp.mpa import StartupFrame

Fields = dict[str, Any]

NVME, RPC, SMB = "NVMe-oF", "RPC-over-RDMA", "SMB Direct"
NVME_PORTS, SMB_PORTS = (4420,), (445, 5445)

_RPC_IDENTIFIER = bytes.fromhex("f6ab0e18")
_MAX_DEPTH = 0x3FFF
_WINDOWS_DEPTHS = 16, 0  # the IRD and ORD that Windows asks for
_NVME_SIZE = 32
_NVME_STATUS = {
    1: "the length is invalid",
    2: "the record format is invalid",
    3: "the queue ID is invalid",
    4: "the host's send queue size is invalid",
    5: "the host's receive queue size is invalid",
    6: "no resources",
    7: "the IRD is invalid",
    8: "the ORD is invalid",
    9: "the controller ID is invalid",
}


def recognise(frame: StartupFrame, port: int, asked: Fields | None) -> Fields | None:
    """`port` is the responder's, and `asked` what was made of the Request's private data."""
    protocol = asked["protocol"] if asked else None
    return _rpc(frame.private_data) or _nvme(frame, port, protocol) or _smb(frame, port, protocol)


def _rpc(data: bytes) -> Fields | None:
    """The identifier may be at any offset (RFC 8797 sections 4 and 5.2)."""
    _, found, rest = data.partition(_RPC_IDENTIFIER)
    if not found or len(rest) < 4 or rest[0] != 1:
        return None
    return {
        "protocol": RPC,
        "version": rest[0],
        "remote_invalidation": bool(rest[1] & 1),
        "send_size": (rest[2] + 1) * 1024,
        "receive_size": (rest[3] + 1) * 1024,
    }


def _nvme(frame: StartupFrame, port: int, protocol: str | None) -> Fields | None:
    """The layouts are those of Linux's nvme-rdma.h. All begin with a record format of 0."""
    data, expected = frame.private_data, protocol == NVME or port in NVME_PORTS
    if len(data) < (4 if frame.rejected else _NVME_SIZE) or any(data[:2]):
        return None
    if not frame.reply:
        qid, hrqsize, hsqsize, cntlid = struct.unpack_from("<4H", data, 2)
        if any(data[10:]) or not (hrqsize and hsqsize):
            return None
        sizes = {"hrqsize": hrqsize, "hsqsize": hsqsize}
        return {"protocol": NVME, "qid": qid, **sizes, "cntlid": cntlid}
    value = int.from_bytes(data[2:4], "little")
    if not expected or any(data[4:]):
        return None
    if frame.rejected:
        return {"protocol": NVME, "status": value, "reason": _NVME_STATUS.get(value, "unknown")}
    return {"protocol": NVME, "crqsize": value}


def _smb(frame: StartupFrame, port: int, protocol: str | None) -> Fields | None:
    """SMB Direct begins with its IRD and ORD, as two big-endian words.

    Any program may send two small numbers, so on another port only Windows' own are recognised.
    """
    data, expected = frame.private_data, protocol == SMB or port in SMB_PORTS
    if len(data) < 8:
        return None
    for order in "><":
        ird, ord = depths = struct.unpack_from(f"{order}II", data)
        typical = depths == _WINDOWS_DEPTHS and not (frame.enhanced or frame.reply)
        if max(depths) <= _MAX_DEPTH and (expected or (typical and (order == ">" or not data[8:]))):
            return {"protocol": SMB, "ird": ird, "ord": ord, "byte_swapped": order == "<"}
    return None
