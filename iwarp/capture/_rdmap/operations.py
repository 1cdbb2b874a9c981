"""The RDMAP headers that follow DDP's: read into a message's fields, and checked for size."""

from iwarp.capture._rdmap.assembly import TITLES, Assembly
from iwarp.capture._rules import Fault, Rule
from iwarp.rdmap._headers import (
    ATOMIC_RESPONSE,
    CMP_SWAP,
    FETCH_ADD,
    FIXED_SIZES,
    IMMEDIATE_SIZE,
    READ_REQUEST,
    AtomicRequest,
    Opcode,
)

_IMMEDIATES = {Opcode.IMMEDIATE.value, Opcode.IMMEDIATE_SE.value}
_ATOMICS = {FETCH_ADD: "fetch_add", CMP_SWAP: "cmp_swap"}


def decode(assembly: Assembly) -> Fault | None:
    message, opcode = assembly.message, assembly.opcode
    if opcode in _IMMEDIATES and message.length != IMMEDIATE_SIZE and not message.cut:
        text = f"the peer's Immediate Data has {message.length} octets, not {IMMEDIATE_SIZE}"
        return Rule.BAD_IMMEDIATE, text
    if not (size := FIXED_SIZES.get(opcode)):
        return None
    length, body = message.length, assembly.body[:size]
    message.length = 0
    fault = _FIELDS[opcode](assembly, body) if len(body) == size else None
    if length != size and not message.cut:
        text = f"the peer's {TITLES[message.op]} has {length} octets, not {size}"
        return Rule.BAD_RDMAP_HEADER, text
    return fault


def _read_request(assembly: Assembly, body: bytes) -> Fault | None:
    message = assembly.message
    fields = READ_REQUEST.unpack(body)
    message.sink_stag, message.sink_offset, message.length, message.stag, message.offset = fields
    return None


def _atomic_request(assembly: Assembly, body: bytes) -> Fault | None:
    message, request = assembly.message, AtomicRequest.unpack(body)
    message.atomic, message.identifier = _ATOMICS.get(request.operation), request.identifier
    message.stag, message.offset, message.length = request.stag, request.offset, 8
    message.data, message.mask = request.data, request.mask
    if request.operation == CMP_SWAP:
        message.compare, message.compare_mask = request.compare, request.compare_mask
    if not message.atomic:
        return Rule.BAD_ATOMIC, f"the peer asks for the reserved atomic {request.operation}"
    if request.offset % 8:
        return Rule.BAD_ATOMIC, f"the peer's atomic at {request.offset:#x} is not 64-bit aligned"
    return None


def _atomic_response(assembly: Assembly, body: bytes) -> Fault | None:
    message = assembly.message
    message.identifier, message.original = ATOMIC_RESPONSE.unpack(body)
    message.length = 8
    return None


_FIELDS = {
    Opcode.READ_REQUEST.value: _read_request,
    Opcode.ATOMIC_REQUEST.value: _atomic_request,
    Opcode.ATOMIC_RESPONSE.value: _atomic_response,
}
