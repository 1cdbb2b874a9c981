"""Every finding: its name, how grave it is, and where the RFCs lay it down."""

from enum import Enum

from iwarp.capture._records import Finding, Sender, Severity, Stamp


class Rule(Enum):
    # The startup frames
    BAD_STARTUP = "bad-startup", "error", "RFC 5044 section 7.1.1"
    BAD_REVISION = "bad-revision", "error", "RFC 6581 section 10"
    BAD_ORD = "bad-ord", "error", "RFC 6581 section 9.1"
    BAD_MODEL = "bad-model", "error", "RFC 6581 section 9.2"
    NO_COMMON_RTR = "no-common-rtr", "error", "RFC 6581 section 9.2"
    ODD_DEPTH = "odd-depth", "warning", "RFC 6581 section 9.1"
    UNENHANCED_REPLY = "unenhanced-reply", "warning", "RFC 6581 section 10"
    REJECTED = "rejected", "warning", "RFC 5044 section 7.1.2"
    NO_REPLY = "no-reply", "warning", "RFC 5044 section 7.1.2"
    SWAPPED_PRIVATE_DATA = "swapped-private-data", "warning", "RFC 5044 section 7.1.4"
    FALLBACK = "fallback", "note", "RFC 6581 section 10"
    ERDMA = "erdma", "note", "RFC 5044 section 7.1.1"
    PORT_MAPPER = "port-mapper", "note", None
    SILENT_PORT_MAPPER = "silent-port-mapper", "warning", None
    # The first FPDUs
    MISSING_RTR = "missing-rtr", "error", "RFC 6581 section 9.2"
    WRONG_RTR = "wrong-rtr", "error", "RFC 6581 section 9.2"
    EARLY_FPDU = "early-fpdu", "warning", "RFC 5044 section 7.1.2"
    RESPONDER_FIRST = "responder-first", "warning", "RFC 5044 section 7.1.2"
    # MPA
    BAD_CRC = "bad-crc", "error", "RFC 5044 section 4.4"
    BAD_MARKER = "bad-marker", "error", "RFC 5044 section 4.3"
    UNSUMMED_TERMINATE = "unsummed-terminate", "warning", "RFC 5044 section 4.4"
    UNFINISHED = "unfinished", "warning", "RFC 5044 section 8"
    # DDP
    BAD_DDP_HEADER = "bad-ddp-header", "error", "RFC 5041 section 4"
    WRONG_MSN = "wrong-msn", "error", "RFC 5041 section 4.3"
    WRONG_OFFSET = "wrong-offset", "error", "RFC 5041 section 5.2"
    SHARED_MSN = "shared-msn", "warning", "RFC 5041 section 4.3"
    # RDMAP
    BAD_RDMAP_HEADER = "bad-rdmap-header", "error", "RFC 5040 section 4"
    IRD_EXCEEDED = "ird-exceeded", "error", "RFC 5040 section 6.1"
    WRONG_RESPONSE = "wrong-response", "error", "RFC 5040 section 5.2.2"
    INVALIDATED_STAG = "invalidated-stag", "error", "RFC 5040 section 5.3"
    TERMINATE = "terminate", "error", "RFC 5040 section 4.8"
    AFTER_TERMINATE = "after-terminate", "error", "RFC 5040 section 5.4"
    BAD_ATOMIC = "bad-atomic", "error", "RFC 7306 section 8.2"
    BAD_IMMEDIATE = "bad-immediate", "error", "RFC 7306 section 6.3"
    WRONG_ATOMIC_RESPONSE = "wrong-atomic-response", "error", "RFC 7306 section 5.2.2"
    SWAPPED_READ = "swapped-read", "warning", "RFC 5040 section 4.4"
    NO_RESPONSE = "no-response", "warning", "RFC 5040 section 5.2.2"
    # Waits, and TCP
    LONG_WAIT = "long-wait", "warning", None
    PACKET_LOSS = "packet-loss", "warning", None
    ZERO_WINDOW = "zero-window", "warning", None
    UNANSWERED_COMMANDS = "unanswered-commands", "warning", None
    # The upper layers
    MALFORMED_COMMAND = "malformed-command", "error", None
    WRONG_COMMAND_ID = "wrong-command-id", "error", None
    OUTSIDE_BUFFER = "outside-buffer", "error", None
    LATE_TRANSFER = "late-transfer", "error", None
    WRONG_INVALIDATION = "wrong-invalidation", "error", None
    CREDITS_EXCEEDED = "credits-exceeded", "error", None
    QUEUE_DEPTH_EXCEEDED = "queue-depth-exceeded", "error", None
    COMMAND_FAILED = "command-failed", "warning", None
    COMMAND_LIMIT = "command-limit", "warning", None
    STALL = "stall", "note", None
    UNCHECKED = "unchecked", "note", None
    ENCRYPTED = "encrypted", "note", None
    # The capture itself
    GAP = "gap", "warning", None
    CUT_OFF = "cut-off", "warning", None
    UNKNOWN_LINK_TYPE = "unknown-link-type", "warning", None
    ESP_FAILED = "esp-failed", "warning", None
    LIMIT = "limit", "warning", None
    ESP_NO_KEY = "esp-no-key", "note", None
    INFERRED = "inferred", "note", "RFC 5044 section 6"
    SNAP_LENGTH = "snap-length", "note", None
    CLOCK_OFFSET = "clock-offset", "note", None
    REPEATED = "repeated", "note", None

    def __init__(self, label: str, severity: Severity, section: str | None) -> None:
        self.label, self.severity, self.section = label, severity, section

    def finding(
        self, text: str, stamp: Stamp, connection: int | None = None, sender: Sender | None = None
    ) -> Finding:
        return Finding(
            connection=connection,
            sender=sender,
            packet=stamp.packet,
            time=stamp.time,
            severity=self.severity,
            rule=self.label,
            section=self.section,
            # The layers' own sentences blame "the peer".
            text=text.replace("the peer", f"the {sender}", 1) if sender else text,
        )


Fault = tuple[Rule, str]

_RULES = list(Rule)
UPPER_LAYER = _RULES[_RULES.index(Rule.MALFORMED_COMMAND) : _RULES.index(Rule.ENCRYPTED) + 1]
