"""SMB2 (MS-SMB2 section 2.2): a header, and where the data of a READ or a WRITE is."""

import struct
from typing import NamedTuple

from iwarp.capture._ulp.decoder import Malformed
from iwarp.capture._ulp.parties import READABLE, WRITABLE, Buffer

MAGIC, ENCRYPTED, COMPRESSED = b"\xfeSMB", b"\xfdSMB", b"\xfcSMB"
HEADER_SIZE = 64
TREE_CONNECT, READ, WRITE, IOCTL, CANCEL = 3, 8, 9, 11, 12
PENDING, UNSOLICITED = 0x103, (1 << 64) - 1  # an interim status, and an oplock break's MessageId

_HEADER = struct.Struct("<8xIH2xIIQQ24x").unpack_from
_READ = struct.Struct("<68xI28xI4xHH").unpack_from  # Length, Channel, and the channel's buffer
_WRITE = struct.Struct("<68xI24xI4xHH").unpack_from
_READ_RESPONSE = struct.Struct("<68xI4xI").unpack_from  # DataLength and Flags
_TRANSFORM = struct.Struct("<HHI").unpack_from  # section 2.2.43: the descriptors, and their Channel
_DESCRIPTOR = struct.Struct("<QII")  # MS-SMBD section 2.2.3.1
_RDMA, _RDMA_INVALIDATE, _RDMA_TRANSFORM = 1, 2, 3
_ASYNC, _HOLDS_TRANSFORM = 0x2, 0x1  # flags of a header, and of a READ response
_DISK = b"\x01"  # a ShareType
CANCELLED = 0xC0000120
# Warnings and errors that only say how to go on: there is more to read, a list is at its end, a
# link is to be followed, or a login has another step.
_ROUTINE = {0x80000005, 0x80000006, 0x80000012, 0x8000001A, 0x8000002D, 0xC0000016}

_COMMAND_NAMES = """
    NEGOTIATE SESSION_SETUP LOGOFF TREE_CONNECT TREE_DISCONNECT CREATE CLOSE FLUSH READ WRITE LOCK
    IOCTL CANCEL ECHO QUERY_DIRECTORY CHANGE_NOTIFY QUERY_INFO SET_INFO OPLOCK_BREAK
"""
COMMANDS = dict(enumerate(_COMMAND_NAMES.split()))
STATUSES = {
    0x00000000: "STATUS_SUCCESS",
    0x00000103: "STATUS_PENDING",
    0x0000010B: "STATUS_NOTIFY_CLEANUP",
    0x0000010C: "STATUS_NOTIFY_ENUM_DIR",
    0x80000005: "STATUS_BUFFER_OVERFLOW",
    0x80000006: "STATUS_NO_MORE_FILES",
    0x8000000D: "STATUS_PARTIAL_COPY",
    0x80000011: "STATUS_DEVICE_BUSY",
    0x80000012: "STATUS_NO_MORE_EAS",
    0x80000013: "STATUS_INVALID_EA_NAME",
    0x80000014: "STATUS_EA_LIST_INCONSISTENT",
    0x80000015: "STATUS_INVALID_EA_FLAG",
    0x8000001A: "STATUS_NO_MORE_ENTRIES",
    0x8000002D: "STATUS_STOPPED_ON_SYMLINK",
    0xC0000001: "STATUS_UNSUCCESSFUL",
    0xC0000002: "STATUS_NOT_IMPLEMENTED",
    0xC0000003: "STATUS_INVALID_INFO_CLASS",
    0xC0000004: "STATUS_INFO_LENGTH_MISMATCH",
    0xC0000008: "STATUS_INVALID_HANDLE",
    0xC000000D: "STATUS_INVALID_PARAMETER",
    0xC000000F: "STATUS_NO_SUCH_FILE",
    0xC0000010: "STATUS_INVALID_DEVICE_REQUEST",
    0xC0000011: "STATUS_END_OF_FILE",
    0xC0000016: "STATUS_MORE_PROCESSING_REQUIRED",
    0xC0000022: "STATUS_ACCESS_DENIED",
    0xC0000023: "STATUS_BUFFER_TOO_SMALL",
    0xC0000033: "STATUS_OBJECT_NAME_INVALID",
    0xC0000034: "STATUS_OBJECT_NAME_NOT_FOUND",
    0xC0000035: "STATUS_OBJECT_NAME_COLLISION",
    0xC000003A: "STATUS_OBJECT_PATH_NOT_FOUND",
    0xC0000043: "STATUS_SHARING_VIOLATION",
    0xC0000054: "STATUS_FILE_LOCK_CONFLICT",
    0xC0000055: "STATUS_LOCK_NOT_GRANTED",
    0xC0000056: "STATUS_DELETE_PENDING",
    0xC000006D: "STATUS_LOGON_FAILURE",
    0xC000007F: "STATUS_DISK_FULL",
    0xC000009A: "STATUS_INSUFFICIENT_RESOURCES",
    0xC00000A2: "STATUS_MEDIA_WRITE_PROTECTED",
    0xC00000B5: "STATUS_IO_TIMEOUT",
    0xC00000BA: "STATUS_FILE_IS_A_DIRECTORY",
    0xC00000BB: "STATUS_NOT_SUPPORTED",
    0xC00000C3: "STATUS_INVALID_NETWORK_RESPONSE",
    0xC00000C9: "STATUS_NETWORK_NAME_DELETED",
    0xC00000CC: "STATUS_BAD_NETWORK_NAME",
    0xC00000D0: "STATUS_REQUEST_NOT_ACCEPTED",
    0xC00000E5: "STATUS_INTERNAL_ERROR",
    0xC0000101: "STATUS_DIRECTORY_NOT_EMPTY",
    0xC0000103: "STATUS_NOT_A_DIRECTORY",
    0xC0000120: "STATUS_CANCELLED",
    0xC0000128: "STATUS_FILE_CLOSED",
    0xC0000185: "STATUS_IO_DEVICE_ERROR",
    0xC000019C: "STATUS_FS_DRIVER_REQUIRED",
    0xC0000203: "STATUS_USER_SESSION_DELETED",
    0xC0000225: "STATUS_NOT_FOUND",
    0xC0000257: "STATUS_PATH_NOT_COVERED",
    0xC000035C: "STATUS_NETWORK_SESSION_EXPIRED",
}


def status_name(status: int) -> str:
    return STATUSES.get(status) or f"status {status:#010x}"


class Header(NamedTuple):
    status: int
    command: int
    flags: int
    next: int  # how far on the next header of a compound message is, or 0
    id: int
    async_id: int  # if it `is_async`

    @property
    def is_async(self) -> bool:
        return bool(self.flags & _ASYNC)

    @property
    def tree(self) -> int | None:
        """The TreeId, whose place the AsyncId takes (section 2.2.1)."""
        return None if self.is_async else self.async_id >> 32

    @property
    def is_response(self) -> bool:
        return bool(self.flags & 1)

    @property
    def name(self) -> str:
        return COMMANDS.get(self.command) or f"command {self.command:#06x}"

    @property
    def failed(self) -> bool:
        """The top two bits are the severity: 2 is a warning, and 3 an error (MS-ERREF 2.3)."""
        return self.status >> 30 >= 2 and self.status not in _ROUTINE


class Data(NamedTuple):
    octets: int = 0  # in the message itself
    buffers: tuple[Buffer, ...] | None = ()  # None if they are hidden
    invalidate: bool = False


def header(pdu: bytes) -> Header:
    found = Header._make(_HEADER(pdu))
    if not pdu.startswith(MAGIC):
        raise Malformed(f"holds {pdu[:4].hex()} where an SMB2 header should begin")
    if 0 < found.next < HEADER_SIZE:
        raise Malformed(f"holds an SMB2 header whose NextCommand is only {found.next}")
    return found


def connects_disk(found: Header, pdu: bytes) -> bool:
    """Whether it is a TREE_CONNECT response for files, not pipes or printing (section 2.2.10)."""
    is_connected = found.command == TREE_CONNECT and found.is_response and not found.status
    return is_connected and pdu[HEADER_SIZE + 2 : HEADER_SIZE + 3] == _DISK


def data(found: Header, pdu: bytes) -> Data:
    if found.is_response:
        if found.command != READ or found.status:
            return Data()
        length, flags = _READ_RESPONSE(pdu)
        return Data(0 if flags & _HOLDS_TRANSFORM else length)
    if found.command not in (READ, WRITE):
        return Data()
    length, channel, start, size = (_READ if found.command == READ else _WRITE)(pdu)
    if not channel:
        return Data(length if found.command == WRITE else 0)
    if channel == _RDMA_TRANSFORM:  # a signature comes first
        offset, size, channel = _TRANSFORM(pdu, start)
        start += offset
    if channel not in (_RDMA, _RDMA_INVALIDATE):
        return Data(buffers=None)
    access = WRITABLE if found.command == READ else READABLE
    places = range(start, start + size - _DESCRIPTOR.size + 1, _DESCRIPTOR.size)
    descriptors = (_DESCRIPTOR.unpack_from(pdu, at) for at in places)
    buffers = tuple((stag, offset, length, access) for offset, stag, length in descriptors)
    return Data(0, buffers, channel == _RDMA_INVALIDATE)
