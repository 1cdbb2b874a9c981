"""Reads a fault's text, ACTION[:key=value,...], and refuses any that could not do what it says."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, TypeAlias

from iwarp._causes import Code
from iwarp.mpa import StartupFrame
from iwarp.rdmap._headers import FIXED_SIZES, Opcode
from iwarp.testing._relay import fields
from iwarp.testing._relay.fields import Change
from iwarp.testing._segment import Segment

Side: TypeAlias = Literal["initiator", "responder"]
SIDES: tuple[Side, Side] = "initiator", "responder"

# Each action, with the keys that it takes besides those that choose the place.
ACTIONS: dict[str, tuple[str, ...]] = {
    "bad-crc": (),
    "corrupt": ("at",),
    "drop": (),
    "duplicate": (),
    "delay": ("seconds",),
    "stall": ("at", "seconds"),
    "cut": ("at", "seconds"),
    "reset": ("at",),
    "close": ("at",),
    "terminate": ("code", "to"),
    "set": tuple(fields.ALL_BITS),
}
_PLACE = "op", "sender", "connection", "nth", "every", "chance", "fpdu"
_OPCODES = {opcode.name.lower(): opcode for opcode in Opcode}
_FAMILIES = {
    "send": ("send", "send_inv", "send_se", "send_se_inv"),
    "immediate": ("immediate", "immediate_se"),
    "read": ("read_request",),
    "atomic": ("atomic_request",),
}
# Stacks send these for their own ends, and some by a timer, so counting them would move `nth`.
UNCOUNTED = "rtr", "empty"
FRAMES: dict[str, Side] = {"request": "initiator", "reply": "responder"}  # each, with its sender
# The payload of these is a header, which `corrupt` spoils only if it is asked to.
_HEADERS_ONLY = "read_request", "atomic_request", "terminate"
_LONGEST_WAIT = 86_400


@dataclass(frozen=True, kw_only=True)
class Fault:
    text: str
    action: str
    # The place
    op: str | None = None
    sender: Side | None = None
    connection: int | Literal["each"] | None = None
    nth: int | None = None
    every: int | None = None
    chance: float = 1
    fpdu: int | Literal["last", "all"] = 1
    # The action's own keys
    seconds: float | None = None
    at: int | None = None
    code: Code = 0, 0, 0
    to: str = "both"
    changes: tuple[Change, ...] = ()

    def counts(self, kind: str | int, segment: Segment) -> bool:
        """Whether a message that begins with this segment is of the kind that the fault names."""
        for change in self.changes:
            if not (bits := fields.width(segment, change.field)) or abs(change.value) >> bits:
                return False
        has_data = segment.payload and (self.op or kind not in _HEADERS_ONLY)
        if self.action == "corrupt" and not has_data:
            return False
        return kind in _FAMILIES.get(self.op, [self.op]) if self.op else kind not in UNCOUNTED

    def counts_frame(self, frame: StartupFrame) -> bool:
        needs_block = any(change.field in ("ird", "ord") for change in self.changes)
        is_named = self.op == ("reply" if frame.reply else "request")
        return is_named and bool(frame.enhanced or not needs_block)

    def is_due(self, count: int) -> bool:
        first = self.nth or self.every or 1
        if self.nth and not self.every:
            return count == first
        return count >= first and not (count - first) % (self.every or 1)


def parse(text: str, *, placed: bool = True) -> Fault:
    """A rule has chosen its FPDU already, so what it returns is not `placed`."""
    if not isinstance(text, str):
        raise TypeError(f"a fault must be a string, not {type(text).__name__}")
    try:
        return _parse(text.strip(), placed)
    except ValueError as error:
        raise ValueError(f"the fault {text[:200]!r} is not usable: {error}") from None


def _parse(text: str, placed: bool) -> Fault:
    name, _, rest = text.lower().partition(":")
    action = _one_of(ACTIONS, "the action", name.strip().replace("_", "-"))
    keys, values = _PLACE * placed + ACTIONS[action], dict[str, Any]()
    for pair in filter(str.strip, rest.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        key = _one_of(keys, f"a key of {action}", key.replace("-", "_"))
        if key in values:
            raise ValueError(f"{key} is given twice")
        if not value:
            raise ValueError(f"{key} needs a value, as in {key}=...")
        values[key] = _READERS.get(key, _change)(key, value)
    changes = tuple(values.pop(key) for key in fields.ALL_BITS if key in values)
    fault = Fault(text=text, action=action, changes=changes, **values)
    if action == "set":
        _check_changes(fault)
    if fault.op in FRAMES:
        _check_frame(fault, has_fpdu="fpdu" in values)
    if action == "corrupt" and fault.op == "empty":
        raise ValueError("op=empty has no payload")
    if action == "cut" and fault.at == 0:
        raise ValueError("at=0 is where the FPDU begins, so it would cut nothing")
    return fault


def _check_changes(fault: Fault) -> None:
    if not fault.changes:
        raise ValueError(f"set needs a field to change: {', '.join(fields.ALL_BITS)}")
    for change in fault.changes:
        if fault.op in FRAMES and change.field not in fields.OF_FRAMES:
            raise ValueError(f"op={fault.op} has no {change.field}")
        if fault.op not in FRAMES and change.field in fields.OF_FRAMES:
            raise ValueError(f"{change.field} needs op=request or op=reply")
    if not fault.op or fault.op in (*UNCOUNTED, *FRAMES):
        return
    opcode = _OPCODES[_FAMILIES.get(fault.op, [fault.op])[0]]
    sample = Segment(opcode, bytes(FIXED_SIZES.get(opcode, 0)))
    for change in fault.changes:
        if not (bits := fields.width(sample, change.field)):
            raise ValueError(f"op={fault.op} has no {change.field}")
        if abs(change.value) >> bits:
            raise ValueError(f"the {change.field} of op={fault.op} has only {bits} bits")


def _check_frame(fault: Fault, *, has_fpdu: bool) -> None:
    assert fault.op
    if has_fpdu or fault.action in ("bad-crc", "terminate"):
        word = "fpdu" if has_fpdu else fault.action
        raise ValueError(f"op={fault.op} is no FPDU, so {word} cannot apply to it")
    if fault.sender not in (None, FRAMES[fault.op]):
        raise ValueError(f"op={fault.op} is sent only by the {FRAMES[fault.op]}")


def _one_of(choices: Collection[str], what: str, word: str) -> str:
    if word in choices:
        return word
    hint = "".join(f"; did you mean {near}?" for near in get_close_matches(word, choices, 1))
    if not choices:
        raise ValueError(f"{word[:40]!r} is not {what}")
    raise ValueError(f"{what} must be one of {', '.join(choices)}, not {word[:40]!r}{hint}")


def _whole(low: int, high: int, key: str, value: str, words: Collection[str] = ()) -> Any:
    if value in words:
        return value
    try:
        if low <= (number := int(value, 16 if "0x" in value else 10)) <= high:
            return number
    except ValueError:
        pass
    others = "".join(f", or {word}" for word in words)
    wanted = f"a whole number from {low} to {high}{others}"
    raise ValueError(f"{key} must be {wanted}, not {value[:40]!r}")


def _real(high: float, key: str, value: str) -> float:
    try:
        if 0 <= float(value) <= high:
            return float(value)
    except ValueError:
        pass
    raise ValueError(f"{key} must be a number from 0 to {high}, not {value[:40]!r}")


def _op(key: str, value: str) -> str:
    names = dict.fromkeys([*_OPCODES, *_FAMILIES, *UNCOUNTED, *FRAMES])
    return _one_of(names, key, value.replace("-", "_"))


def _code(key: str, value: str) -> Code:
    if len(parts := value.split("/")) != 3:
        raise ValueError(f"{key} must be LAYER/TYPE/CODE, such as 1/1/0, not {value[:40]!r}")
    layer, etype, code = parts
    return _whole(0, 15, "LAYER", layer), _whole(0, 15, "TYPE", etype), _whole(0, 255, "CODE", code)


def _change(key: str, value: str) -> Change:
    most, relative = (1 << fields.ALL_BITS[key]) - 1, value[0] in "+-"
    return Change(key, _whole(-most * relative, most, key, value), relative)


_COUNT = partial(_whole, 1, 10**15)
_READERS: dict[str, Callable[[str, str], Any]] = {
    "op": _op,
    "sender": partial(_one_of, SIDES),
    "connection": partial(_COUNT, words=["each"]),
    "nth": _COUNT,
    "every": _COUNT,
    "chance": partial(_real, 1),
    "fpdu": partial(_COUNT, words=["last", "all"]),
    "seconds": partial(_real, _LONGEST_WAIT),
    "at": partial(_whole, -0xFFFF, 0xFFFF),
    "code": _code,
    "to": partial(_one_of, ("receiver", "sender", "both")),
}
