"""SCSI: the names of the common commands of SPC and SBC, and of their outcomes."""

COMMANDS = {
    0x00: "TEST UNIT READY",
    0x03: "REQUEST SENSE",
    0x04: "FORMAT UNIT",
    0x08: "READ(6)",
    0x0A: "WRITE(6)",
    0x12: "INQUIRY",
    0x15: "MODE SELECT(6)",
    0x16: "RESERVE(6)",
    0x17: "RELEASE(6)",
    0x1A: "MODE SENSE(6)",
    0x1B: "START STOP UNIT",
    0x1E: "PREVENT ALLOW MEDIUM REMOVAL",
    0x25: "READ CAPACITY(10)",
    0x28: "READ(10)",
    0x2A: "WRITE(10)",
    0x2F: "VERIFY(10)",
    0x35: "SYNCHRONIZE CACHE(10)",
    0x3B: "WRITE BUFFER",
    0x41: "WRITE SAME(10)",
    0x42: "UNMAP",
    0x4D: "LOG SENSE",
    0x55: "MODE SELECT(10)",
    0x5A: "MODE SENSE(10)",
    0x5E: "PERSISTENT RESERVE IN",
    0x5F: "PERSISTENT RESERVE OUT",
    0x83: "EXTENDED COPY",
    0x88: "READ(16)",
    0x89: "COMPARE AND WRITE",
    0x8A: "WRITE(16)",
    0x8F: "VERIFY(16)",
    0x91: "SYNCHRONIZE CACHE(16)",
    0x93: "WRITE SAME(16)",
    0x9E: "SERVICE ACTION IN(16)",
    0xA0: "REPORT LUNS",
    0xA3: "MAINTENANCE IN",
    0xA8: "READ(12)",
    0xAA: "WRITE(12)",
}
_SERVICE_ACTIONS = {
    (0x9E, 0x10): "READ CAPACITY(16)",
    (0x9E, 0x12): "GET LBA STATUS",
    (0xA3, 0x0A): "REPORT TARGET PORT GROUPS",
    (0xA3, 0x0C): "REPORT SUPPORTED OPERATION CODES",
}
STATUSES = {
    0x00: "GOOD",
    0x02: "CHECK CONDITION",
    0x04: "CONDITION MET",
    0x08: "BUSY",
    0x18: "RESERVATION CONFLICT",
    0x28: "TASK SET FULL",
    0x30: "ACA ACTIVE",
    0x40: "TASK ABORTED",
}
SENSE_KEYS = {
    0x0: "NO SENSE",
    0x1: "RECOVERED ERROR",
    0x2: "NOT READY",
    0x3: "MEDIUM ERROR",
    0x4: "HARDWARE ERROR",
    0x5: "ILLEGAL REQUEST",
    0x6: "UNIT ATTENTION",
    0x7: "DATA PROTECT",
    0x8: "BLANK CHECK",
    0xA: "COPY ABORTED",
    0xB: "ABORTED COMMAND",
    0xE: "MISCOMPARE",
}


def command_name(opcode: int, second: int) -> str:
    """Takes the first two octets of a command descriptor block."""
    name = _SERVICE_ACTIONS.get((opcode, second & 0x1F)) or COMMANDS.get(opcode)
    return name or f"opcode {opcode:#04x}"


def outcome(status: int, sense: bytes) -> tuple[str, bool]:
    """The status in words, and whether it is a failure."""
    words = STATUSES.get(status) or f"status {status:#04x}"
    # Where the sense key and the additional sense code are, in descriptor and in fixed format.
    key, code = (1, 2) if sense[:1] and sense[0] & 0x7E == 0x72 else (2, 12)
    if len(sense) >= code + 2:
        name = SENSE_KEYS.get(sense[key] & 0xF) or f"sense key {sense[key] & 0xF}"
        words += f", {name}, ASC/ASCQ {sense[code]:02x}/{sense[code + 1]:02x}"
    return words, status not in (0x00, 0x04)
