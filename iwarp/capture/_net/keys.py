"""ESP keys as people have them: typed, printed by `ip xfrm state`, or in Wireshark's `esp_sa`.

No message here quotes a key.
"""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

ANY_SPI = 0  # never on the wire (RFC 4303 section 2.1)
# A machine's list of associations may have ciphers that we lack, and the capture may not need them.
OTHER_CIPHER = "another cipher"

# The octets of key material that each takes, salt or nonce included.
_SIZES = {
    "aes-gcm": (20, 28, 36),
    "aes-cbc": (16, 24, 32),
    "aes-ctr": (20, 28, 36),
    "chacha20-poly1305": (36,),
    "null": (0,),
}
NO_CIPHER = f"the algorithm is not one of {', '.join(_SIZES)}"
_SPELLINGS = {
    "rfc4543": None,  # GMAC, which Linux also calls gcm(aes)
    "gcm": "aes-gcm",
    "chacha": "chacha20-poly1305",
    "cbc(aes)": "aes-cbc",
    "aes-cbc": "aes-cbc",
    "ctr(aes)": "aes-ctr",
    "aes-ctr": "aes-ctr",
    "null": "null",
}
_XFRM_STATE = re.compile(r"\bproto\s+esp\s+spi\s+(\w+)((?:(?!\bproto\s+\w+\s+spi\b).)*)", re.DOTALL)
_XFRM_CIPHER = re.compile(r"""\b(?:aead|enc)\s+['"]?([^\s'"]+)['"]?[ \t]*(".*?"|'.*?'|\S*)""")
_ESP_SA_ROW = re.compile(r'"?(?:ipv[46]|any) *"? *([,;\t])', re.IGNORECASE)
_ESCAPE = re.compile(rb"\\x([0-9a-fA-F]{2})")  # how Wireshark saves a quote or a backslash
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
    if all(key.algorithm == OTHER_CIPHER for key in keys):
        raise ValueError(NO_CIPHER)
    return keys


def _xfrm(text: str) -> Iterator[Key]:
    for spi, state in _XFRM_STATE.findall(text):
        if cipher := _XFRM_CIPHER.search(state):
            if cipher[2].startswith("<<"):
                raise ValueError(f"the key of SPI {spi} is hidden; run ip xfrm state as root")
            yield _listed(spi, cipher[1], cipher[2].strip("\"'"))


def _lines(text: str) -> Iterator[Key]:
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        row, typed = _ESP_SA_ROW.match(line := line.strip()), line.partition("#")[0].strip()
        if not typed.strip(" \t,;|\"'\x1a") or _HEADINGS.match(typed):
            continue
        try:
            yield _row(line, row[1]) if row else _typed(typed)
        except ValueError as error:
            where = f"line {number}: " if len(lines) > 1 else ""
            form = "" if row else " (the form is SPI:KEY or SPI:ALGORITHM:KEY)"
            raise ValueError(f"{where}{error}{form}") from None


def _row(line: str, separator: str) -> Key:
    """Of Wireshark's `esp_sa`: the protocol, two addresses, the SPI, the cipher and its key."""
    try:
        spi, name, key = next(csv.reader([line], delimiter=separator, skipinitialspace=True))[3:6]
    except (ValueError, csv.Error):
        raise ValueError("the row lacks the SPI, the cipher or the key") from None
    spi = spi.strip()
    is_decimal = spi.isdecimal() and not spi.startswith("0")
    return _listed(hex(int(spi)) if is_decimal else spi, name, key)


def _listed(spi: str, name: str, key: str) -> Key:
    """To Wireshark and to `ip`, a key without 0x is text, even if it is all hex digits."""
    if not (algorithm := _algorithm(name)):
        return Key(_spi(spi), OTHER_CIPHER, b"")
    if algorithm == "null":
        return _key(spi, name, "")
    if key.strip().lower().startswith("0x"):
        return _key(spi, name, key.strip())
    text = _ESCAPE.sub(lambda found: bytes.fromhex(found[1].decode()), key.encode())
    try:
        return _key(spi, name, text.hex())
    except ValueError as error:
        raise ValueError(f"{error}; a key without 0x is text") from None


def _typed(line: str) -> Key:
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
        raise ValueError(NO_CIPHER)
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
