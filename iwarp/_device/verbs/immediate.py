"""How the verbs' 4 octets of immediate data travel in the 8 of RFC 7306's Immediate Data.

They are the last four. The first four are the length of the Write that came before. iWARP has no
Send with immediate data, so there the Immediate Data goes first, with a length that no Write has.
"""

import struct
import sys

IMMEDIATE = struct.Struct("!I4s")
WITH_NEXT_SEND = 0xFFFFFFFF


def to_wire(length: int, imm_data: int) -> bytes:
    """The program has already put `imm_data` in the network's order."""
    return IMMEDIATE.pack(length, imm_data.to_bytes(4, sys.byteorder))


def from_wire(imm_data: bytes) -> int:
    return int.from_bytes(imm_data, sys.byteorder)
