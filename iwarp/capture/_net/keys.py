"""ESP keys as people have them: typed, printed by `ip xfrm state`, or in Wireshark's `esp_sa`.

No message here quotes a key.
"""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

ANY_SPI = 0  # never on the wire (RFC 4303 section 2.1)

# The octets of key material that each takes, salt or nonce included.
_SIZES = {
    "aes-gcm": (20, 28, 36),
    "aes-cbc": (16, 24, 32),
    "aes-ctr": (20, 28, 36),
    "chacha20-poly1305": (36,),
    "null": (0,),
}
_SPELLINGS = {
    "gcm": "aes-gcm",
    "chacha": "chacha20-poly1305",
    "cbc(aes)": "aes-cbc",
    "aes-cbc": "aes-cbc",
    "ctr(aes)": "aes-ctr",
    "aes-ctr": "aes-ctr",
    "null": "null",
}
_XFRM_STATE = re.compile(r"\bproto\s+esp\s+spi\s+(\w+)((?:(?!\bproto\s+\w+\s+spi\b).)*)", re.DOTALL)
_XFRM_CIPHER = re.compile(r"""\b(?:aead|enc)\s+['"]?([^\s'"]+)['"]?[ \t]*(0x\w*|<<)?""")
_SEPARATORS = re.compile(r"[\s:,;=|]+")
_HEADINGS = re.compile(r"\W*spi\b(?!.*\d)", re.IGNORECASE)


class Key(NamedTuple):
    spi: int
    algorithm: str
    material: bytes

    def __repr__(self) -> str:
        return f"<{self.algorithm} key for SPI {self.spi:#x}>"


def parse(text: str) -> list[Key]:
    keys = list(_xfrm(text) if _XFRM_STATE.search(text) else _lines(text))
    if not keys:
        raise ValueError("it holds no ESP key")
    return keys


def _xfrm(text: str) -> Iterator[Key]:
    for spi, state in _XFRM_STATE.findall(text):
        if cipher := _XFRM_CIPHER.search(state):
            if cipher[2] == "<<":
                raise ValueError(f"the key of SPI {spi} is hidden; run ip xfrm state as root")
            yield _key(spi, cipher[1], cipher[2] or "")


def _lines(text: str) -> Iterator[Key]:
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        line = line.partition("#")[0].strip()
        if not line.strip(" \t,;|\"'\x1a") or _HEADINGS.match(line):
            continue
        try:
            yield _line(line)
        except ValueError as error:
            where = f"line {number}: " if len(lines) > 1 else ""
            raise ValueError(f"{where}{error} (the form is SPI:KEY or SPI:ALGORITHM:KEY)") from None


def _line(line: str) -> Key:
    if line.lower().startswith(('"ipv', '"any"')) and len(row := next(csv.reader([line]))) >= 6:
        return _key(*row[3:6])
    words = [word.strip("\"'") for word in _SEPARATORS.split(line) if word.strip("\"'")]
    if len(words) < 2:
        raise ValueError("the SPI or the key is missing")
    spi, second, *rest = words
    if re.fullmatch(r"(0x)?[0-9a-f]+", second, re.IGNORECASE) or not (rest or _algorithm(second)):
        return _key(spi, "aes-gcm", second + "".join(rest))
    return _key(spi, second, "".join(rest))


def _algorithm(name: str) -> str | None:
    name = name.lower().replace("_", "-")
    return next((ours for theirs, ours in _SPELLINGS.items() if theirs in name), None)


def _key(spi: str, name: str, digits: str) -> Key:
    if not (algorithm := _algorithm(name)):
        raise ValueError(f"the algorithm is not one of {', '.join(_SIZES)}")
    try:
        material = bytes.fromhex(digits.lower().removeprefix("0x"))
    except ValueError:
        raise ValueError("the key is not pairs of hex digits") from None
    if len(material) not in (sizes := _SIZES[algorithm]):
        salt = ", salt included" if sizes[0] % 8 else ""
        wanted = " or ".join(map(str, sizes))
        raise ValueError(f"{algorithm} takes {wanted} octets of key{salt}, not {len(material)}")
    return Key(_spi(spi), algorithm, material)


def _spi(text: str) -> int:
    if text == "*":
        return ANY_SPI
    try:
        # Tools that drop the 0x print all eight digits.
        spi = int(text, 10 if text.isdecimal() and len(text) != 8 else 16)
    except ValueError:
        spi = 0
    if not 0 < spi < 1 << 32:
        raise ValueError("the SPI is not a 32-bit number, such as 0x1001")
    return spi
