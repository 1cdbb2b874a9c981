"""NVMe over Fabrics: a Send is a command capsule or a response capsule.

The formats are those of the NVMe Base Specification and its RDMA Transport Specification.
"""

import struct

from iwarp.capture._records import Message
from iwarp.capture._rules import Rule
from iwarp.capture._ulp.decoder import Decoder, Malformed
from iwarp.capture._ulp.parties import READABLE, WRITABLE, Buffer, Party
from iwarp.capture._ulp.private_data import NVME, NVME_PORTS, Fields
from iwarp.capture._ulp.table import Table

COMMAND_SIZE, RESPONSE_SIZE = 64, 16
FABRICS, _CONNECT = 0x7F, 0x01
_EVENT_REQUEST = "Asynchronous Event Request"
_ABORTED = 0x007, 0x008  # the statuses with which a controller that shuts down may end one
# The type and subtype of an SGL descriptor
IN_CAPSULE, LIST_IN_CAPSULE, KEYED, KEYED_INVALIDATE = 0x01, 0x31, 0x40, 0x4F

_START = struct.Struct("<BxHI").unpack_from  # opcode, identifier, namespace
_DESCRIPTOR = struct.Struct("<QQ").unpack_from  # an address; then length, STag and type
_COMMAND = struct.Struct("<BxHI16xQQ").unpack_from
_QUEUE = struct.Struct("<42xHH").unpack_from  # of Connect: the queue, and its size less one
_RESPONSE = struct.Struct("<12xHH").unpack_from
# An opcode's two low bits say which way its data goes.
_ACCESS = READABLE | WRITABLE, READABLE, WRITABLE, READABLE | WRITABLE

FABRICS_COMMANDS = {
    0x00: "Property Set",
    0x01: "Connect",
    0x04: "Property Get",
    0x05: "Authentication Send",
    0x06: "Authentication Receive",
    0x08: "Disconnect",
}
ADMIN_COMMANDS = {
    0x02: "Get Log Page",
    0x06: "Identify",
    0x08: "Abort",
    0x09: "Set Features",
    0x0A: "Get Features",
    0x0C: _EVENT_REQUEST,
    0x0D: "Namespace Management",
    0x10: "Firmware Commit",
    0x11: "Firmware Image Download",
    0x14: "Device Self-test",
    0x15: "Namespace Attachment",
    0x18: "Keep Alive",
    0x19: "Directive Send",
    0x1A: "Directive Receive",
    0x80: "Format NVM",
    0x81: "Security Send",
    0x82: "Security Receive",
    0x84: "Sanitize",
    0x86: "Get LBA Status",
}
IO_COMMANDS = {
    0x00: "Flush",
    0x01: "Write",
    0x02: "Read",
    0x04: "Write Uncorrectable",
    0x05: "Compare",
    0x08: "Write Zeroes",
    0x09: "Dataset Management",
    0x0C: "Verify",
    0x0D: "Reservation Register",
    0x0E: "Reservation Report",
    0x11: "Reservation Acquire",
    0x15: "Reservation Release",
    0x19: "Copy",
    0x79: "Zone Management Send",
    0x7A: "Zone Management Receive",
    0x7D: "Zone Append",
}
# The Status Code Type, and then the Status Code
STATUSES = {
    0x000: "Success",
    0x001: "Invalid Command Opcode",
    0x002: "Invalid Field in Command",
    0x003: "Command ID Conflict",
    0x004: "Data Transfer Error",
    0x005: "Commands Aborted due to Power Loss Notification",
    0x006: "Internal Error",
    0x007: "Command Abort Requested",
    0x008: "Command Aborted due to SQ Deletion",
    0x009: "Command Aborted due to Failed Fused Command",
    0x00A: "Command Aborted due to Missing Fused Command",
    0x00B: "Invalid Namespace or Format",
    0x00C: "Command Sequence Error",
    0x00D: "Invalid SGL Segment Descriptor",
    0x00E: "Invalid Number of SGL Descriptors",
    0x00F: "Data SGL Length Invalid",
    0x010: "Metadata SGL Length Invalid",
    0x011: "SGL Descriptor Type Invalid",
    0x015: "Operation Denied",
    0x016: "SGL Offset Invalid",
    0x019: "Keep Alive Timer Expired",
    0x01D: "Sanitize In Progress",
    0x020: "Namespace is Write Protected",
    0x021: "Command Interrupted",
    0x022: "Transient Transport Error",
    0x080: "LBA Out of Range",
    0x081: "Capacity Exceeded",
    0x082: "Namespace Not Ready",
    0x083: "Reservation Conflict",
    0x084: "Format In Progress",
    0x105: "Asynchronous Event Request Limit Exceeded",
    0x109: "Invalid Log Page",
    0x10D: "Feature Identifier Not Saveable",
    0x10E: "Feature Not Changeable",
    0x180: "Conflicting Attributes",
    0x181: "Invalid Protection Information",
    0x182: "Attempted Write to Read Only Range",
    0x280: "Write Fault",
    0x281: "Unrecovered Read Error",
    0x282: "End-to-end Guard Check Error",
    0x283: "End-to-end Application Tag Check Error",
    0x284: "End-to-end Reference Tag Check Error",
    0x285: "Compare Failure",
    0x286: "Access Denied",
    0x287: "Deallocated or Unwritten Logical Block",
    0x300: "Internal Path Error",
    0x301: "Asymmetric Access Persistent Loss",
    0x302: "Asymmetric Access Inaccessible",
    0x303: "Asymmetric Access Transition",
}
_FABRICS_STATUSES = STATUSES | {
    0x180: "Incompatible Format",
    0x181: "Controller Busy",
    0x182: "Connect Invalid Parameters",
    0x183: "Connect Restart Discovery",
    0x184: "Connect Invalid Host",
    0x185: "Invalid Queue Type",
    0x190: "Discover Restart",
    0x191: "Authentication Required",
}


def command_name(opcode: int, namespace: int, admin: bool | None) -> str:
    """`admin` says which kind of queue it is on. A Fabrics command's type is in `namespace`."""
    if opcode == FABRICS:
        return FABRICS_COMMANDS.get(namespace & 0xFF) or f"Fabrics command {namespace & 0xFF:#04x}"
    if admin is None:  # an I/O command names one namespace, unless it is Flush
        admin = opcode not in IO_COMMANDS or (opcode != 0 and namespace in (0, 0xFFFFFFFF))
    return (ADMIN_COMMANDS if admin else IO_COMMANDS).get(opcode) or f"opcode {opcode:#04x}"


class Nvme(Decoder):
    protocol, title, ports, head = "nvme", NVME, NVME_PORTS, 512

    def __init__(self, table: Table, asked: Fields) -> None:
        super().__init__(table, asked)
        table.stalls.shortage = "had a full queue and so no credits"
        self._host = table.parties["initiator"] if asked else None
        self._admin: bool | None = asked["qid"] == 0 if asked else None
        self._depth: int = asked.get("hsqsize", 0)  # the queue's entries, less the one kept free

    @staticmethod
    def fits(body: bytes, length: int, *, likely: bool) -> bool:
        if likely and (length == RESPONSE_SIZE or (length >= COMMAND_SIZE and body[1] & 0xC0)):
            return True
        if length < COMMAND_SIZE or body[1] & 0xFC != 0x40 or any(body[16:24]):
            return False
        opcode, _, _, _, rest = _COMMAND(body)
        if rest >> 56 in (KEYED, KEYED_INVALIDATE):
            sized = length == COMMAND_SIZE
        else:
            sized = rest == IN_CAPSULE << 56 | length - COMMAND_SIZE
        return sized and (opcode == FABRICS or opcode in IO_COMMANDS or opcode in ADMIN_COMMANDS)

    def read(self, party: Party, message: Message, body: bytes) -> None:
        table, host, length = self._table, self._host, message.length
        if length >= COMMAND_SIZE and (party is host or not host):
            self._host = host = party
            self._command(party, message, body)
        elif length == RESPONSE_SIZE and party is not host:
            id, status = _RESPONSE(body)
            if code := status >> 1 & 0x7FF:
                self._failure(party, message, id, code)
            else:
                table.respond(party, message, id, "Success")
        elif host and party is not host:
            raise Malformed(f"has {length} octets, and a response has {RESPONSE_SIZE}")
        else:
            raise Malformed(f"has {length} octets, and a command has at least {COMMAND_SIZE}")
        if self._depth and host:
            left = self._depth - len(host.open)
            if left <= 0 or host.credits.since:
                table.credit(host, message, left)
                if left == -2 and party is host and table.has_all(host):
                    text = f"the peer has {len(host.open)} commands outstanding on a queue of"
                    table.report(message, Rule.QUEUE_DEPTH_EXCEEDED, f"{text} {self._depth + 1}")

    def _failure(self, party: Party, message: Message, id: int, code: int) -> None:
        entry = party.peer.open.get(id)
        aborted_event = code in _ABORTED and entry is not None and entry.may_lapse
        if code in _ABORTED and not aborted_event and id in party.peer.lapsed:
            party.peer.lapsed.remove(id)  # it is not for the command that has taken the identifier
            return
        names = _FABRICS_STATUSES if entry and entry.context else STATUSES
        status = names.get(code, f"status {code:#05x}")
        self._table.respond(party, message, id, status, not aborted_event)

    def _command(self, party: Party, message: Message, body: bytes) -> None:
        table = self._table
        if len(body) < 40:  # cut short, but enough to be named
            opcode, id, namespace = _START(body)
            table.request(party, message, id, command_name(opcode, namespace, self._admin), [], 0)
            table.doubt()
            return
        opcode, id, namespace, address, rest = _COMMAND(body)
        kind, name = rest >> 56, command_name(opcode, namespace, self._admin)
        access = _ACCESS[(namespace if opcode == FABRICS else opcode) & 3]
        if kind == KEYED_INVALIDATE or (kind == KEYED and rest != KEYED << 56):
            entry = table.request(party, message, id, name, [_keyed(address, rest, access)], 0)
            entry.exclusive = kind == KEYED_INVALIDATE
        else:
            size, room = 0 if kind == KEYED else rest & 0xFFFFFFFF, message.length - COMMAND_SIZE
            inside = address + size <= room
            buffers = _listed(body, address, size, access) if kind == LIST_IN_CAPSULE else []
            octets = size if kind == IN_CAPSULE and inside else 0
            entry = table.request(party, message, id, name, buffers, octets)
            if size and kind in (IN_CAPSULE, LIST_IN_CAPSULE) and not inside:
                text = f"puts {size} octets at offset {address} of a capsule that holds {room}"
                raise Malformed(f"({name} {id:#x}) {text}")
            if size and kind != IN_CAPSULE and 16 * len(buffers) != size:
                why = f"the buffers of the peer's {name} {id:#x} cannot all be read"
                table.stop_checking(message, why)
            # SPDK's host abandons these when it detaches, and shuts down with their identifiers.
            entry.may_lapse = name == _EVENT_REQUEST
        if opcode == FABRICS:
            entry.context = True
            if namespace & 0xFF == _CONNECT and len(body) >= 46:
                queue, size = _QUEUE(body)
                self._admin, self._depth = queue == 0, size


def _keyed(address: int, rest: int, access: int) -> Buffer:
    return rest >> 24 & 0xFFFFFFFF, address, rest & 0xFFFFFF, access


def _listed(body: bytes, offset: int, size: int, access: int) -> list[Buffer]:
    start = COMMAND_SIZE + offset
    found = (_DESCRIPTOR(body, at) for at in range(start, min(start + size, len(body)) - 15, 16))
    return [_keyed(address, rest, access) for address, rest in found if rest >> 60 == KEYED >> 4]
