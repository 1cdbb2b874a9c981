"""The formats of NVMe over Fabrics that the host and the target share. All are little-endian.

The numbers are those of the NVMe Base Specification and its RDMA Transport Specification.
"""

import struct
from enum import IntEnum
from typing import NamedTuple, Self

import iwarp

PORT = 4420

FLUSH, WRITE, READ = 0x00, 0x01, 0x02  # on an I/O queue
GET_LOG, IDENTIFY, SET_FEATURES, GET_FEATURES = 0x02, 0x06, 0x09, 0x0A  # on the admin queue
ASYNC_EVENT, KEEP_ALIVE = 0x0C, 0x18
FABRICS = 0x7F  # on any queue. The field `nsid` then says which of these it is:
PROPERTY_SET, CONNECT, PROPERTY_GET = 0x00, 0x01, 0x04

CAP, VS, CC, CSTS = 0x00, 0x08, 0x14, 0x1C  # the controller's properties
ENABLE, SHUTDOWN = 1, 3 << 14  # in CC
READY, FATAL, SHUTDOWN_COMPLETE = 1, 2, 8  # in CSTS
NAMESPACE, CONTROLLER, NAMESPACE_LIST, NAMESPACE_IDS = range(4)  # what Identify can describe
ANY_CONTROLLER = 0xFFFF
FORCE_UNIT_ACCESS = 1 << 30

# Where a command's data is: behind it in the same Send, or in a region of the host's. With the
# last kind, the host asks the target to invalidate that region in its response.
IN_CAPSULE, KEYED, KEYED_INVALIDATE = 0x01, 0x40, 0x4F

# Private data: format, queue, the sizes of the host's receive and send queues, and controller.
QUEUE_REQUEST = struct.Struct("<5H22x")
QUEUE_REPLY = struct.Struct("<2H28x")  # format, and the size of the target's receive queue
CONNECT_DATA = struct.Struct("<16sH238x256s256s256x")  # host, controller, and two names (NQNs)
COMMAND = struct.Struct("<BBHI16xQQ4I8x")
RESPONSE = struct.Struct("<Q4H")  # result, queue head, queue, command id, status


class Feature(IntEnum):
    ARBITRATION = 0x01
    POWER_MANAGEMENT = 0x02
    TEMPERATURE_THRESHOLD = 0x04
    ERROR_RECOVERY = 0x05
    WRITE_CACHE = 0x06
    NUMBER_OF_QUEUES = 0x07
    WRITE_ATOMICITY = 0x0A
    EVENT_CONFIGURATION = 0x0B
    KEEP_ALIVE_TIMER = 0x0F


class Status(IntEnum):
    SUCCESS = 0x000
    INVALID_OPCODE = 0x001
    INVALID_FIELD = 0x002
    INTERNAL_ERROR = 0x006
    INVALID_NAMESPACE = 0x00B
    COMMAND_SEQUENCE_ERROR = 0x00C
    INVALID_DATA_LENGTH = 0x00F
    LBA_OUT_OF_RANGE = 0x080
    FEATURE_NOT_SAVEABLE = 0x10D
    INVALID_CONNECT_PARAMETERS = 0x182
    INVALID_HOST = 0x184


class Failed(Exception):
    """A command that has an error status."""

    def __init__(self, status: int) -> None:
        name = next((each.name for each in Status if each == status), "error")
        super().__init__(f"{name.lower().replace('_', ' ')} (NVMe status {status:#x})")
        self.status = status


class Command(NamedTuple):
    """A submission queue entry. What the double words `cdw10` and up mean depends on the opcode."""

    opcode: int
    flags: int
    id: int
    nsid: int
    address: int
    descriptor: int  # the rest of the data pointer: a length of 24 bits, an STag, and the kind
    cdw10: int
    cdw11: int
    cdw12: int
    cdw13: int

    @classmethod
    def unpack(cls, capsule: bytes) -> Self:
        return cls._make(COMMAND.unpack_from(capsule))

    @property
    def kind(self) -> int:
        return self.descriptor >> 56

    @property
    def length(self) -> int:
        return self.descriptor & 0xFFFFFF

    @property
    def stag(self) -> int:
        return self.descriptor >> 24 & 0xFFFFFFFF

    @property
    def remote(self) -> iwarp.RemoteBuffer:
        return iwarp.RemoteBuffer(self.stag, self.address, self.length)


def pack_command(
    opcode: int, id: int, nsid: int, stag: int | None, length: int, *words: int
) -> bytes:
    """Its data is all of a region that starts at offset 0. With no STag, the data is to follow."""
    if stag is None:
        descriptor = IN_CAPSULE << 56 | length
    else:
        descriptor = (KEYED_INVALIDATE if length else KEYED) << 56 | stag << 24 | length
    return COMMAND.pack(opcode, 0x40, id, nsid, 0, descriptor, *words, *(0, 0, 0, 0)[len(words) :])
