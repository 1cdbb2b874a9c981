"""ESP (RFC 4303), which is how RFC 5042 section 5.4 secures iWARP."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from iwarp.capture._net.keys import ANY_SPI, Key
from iwarp.capture._rules import Fault, Rule

_MAX_NAMED = 16  # SPIs that get a finding of their own
_GCM_ICVS = 16, 12, 8
_HMAC_ICVS = 12, 16, 24, 32, 0
_NEXT_HEADERS = {4, 6, 17, 41, 1, 58, 59, 60}
_PADDING = bytes(range(1, 256))


class Decryptor:
    def __init__(self, keys: Iterable[Key]) -> None:
        self._keys: dict[int, list[Key]] = {}
        for key in keys:
            self._keys.setdefault(key.spi, []).append(key)
        self._unread: Counter[tuple[int | None, str]] = Counter()

    def open(self, packet: bytes, cut: bool) -> tuple[int, bytes] | None:
        """The next header and the payload."""
        spi = int.from_bytes(packet[:4])
        keys = self._keys.get(spi) or self._keys.get(ANY_SPI, [])
        for key in () if cut else keys:
            for plain in _CIPHERS[key.algorithm](key.material, packet):
                if found := _without_trailer(plain):
                    return found
        why = "no key" if not keys else "cut" if cut else "wrong key"
        named = (spi, why) in self._unread or len(self._unread) < _MAX_NAMED
        self._unread[spi if named else None, why] += 1
        return None

    def faults(self) -> Iterator[Fault]:
        for (spi, why), count in self._unread.items():
            which = "other SPIs" if spi is None else f"SPI {spi:#x}"
            packets = f"ESP packets with {which} ({count} in all)"
            if why == "no key":
                yield Rule.ESP_NO_KEY, f"{packets} were not read, since no key was given for them"
            elif why == "cut":
                yield Rule.ESP_FAILED, f"{packets} are cut short, and so cannot be decrypted"
            else:
                yield Rule.ESP_FAILED, f"{packets} do not decrypt: the key or algorithm is wrong"


def _without_trailer(plain: bytes) -> tuple[int, bytes] | None:
    """The padding counts up from 1 (section 2.4), which shows where an ICV of any size begins."""
    if len(plain) < 2 or plain[-1] not in _NEXT_HEADERS:
        return None
    end = len(plain) - 2 - plain[-2]
    return (plain[-1], plain[:end]) if end >= 0 and _PADDING.startswith(plain[end:-2]) else None


def _associated(packet: bytes) -> tuple[bytes, bytes]:
    """Without extended sequence numbers, and with those that have not yet passed 32 bits."""
    return packet[:8], packet[:4] + bytes(4) + packet[4:8]


# Each yields what the plaintext may be. They import cryptography late, as few captures need it.


def _gcm(key: bytes, packet: bytes) -> Iterator[bytes]:
    """RFC 4106."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    for icv in _GCM_ICVS if len(packet) >= 32 else ():
        for associated in _associated(packet):
            mode = modes.GCM(key[-4:] + packet[8:16], packet[-icv:], min_tag_length=icv)
            context = Cipher(algorithms.AES(key[:-4]), mode).decryptor()
            context.authenticate_additional_data(associated)
            try:
                yield context.update(packet[16:-icv]) + context.finalize()
            except InvalidTag:
                pass


def _chacha(key: bytes, packet: bytes) -> Iterator[bytes]:
    """RFC 7634."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

    for associated in _associated(packet) if len(packet) >= 32 else ():
        try:
            nonce = key[-4:] + packet[8:16]
            yield ChaCha20Poly1305(key[:-4]).decrypt(nonce, packet[16:], associated)
        except InvalidTag:
            pass


def _cbc(key: bytes, packet: bytes) -> Iterator[bytes]:
    """RFC 3602."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    if len(packet) >= 40:
        context = Cipher(algorithms.AES(key), modes.CBC(packet[8:24])).decryptor()
        plain, size = context.update(packet[24:]), len(packet) - 24
        yield from (plain[: size - icv] for icv in _HMAC_ICVS if (size - icv) % 16 == 0)


def _ctr(key: bytes, packet: bytes) -> Iterator[bytes]:
    """RFC 3686."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    if len(packet) >= 16:
        counter = modes.CTR(key[-4:] + packet[8:16] + (1).to_bytes(4))
        plain = Cipher(algorithms.AES(key[:-4]), counter).decryptor().update(packet[16:])
        yield from (plain[: len(plain) - icv] for icv in _HMAC_ICVS)


def _null(key: bytes, packet: bytes) -> Iterator[bytes]:
    """RFC 2410."""
    return (packet[8 : len(packet) - icv] for icv in _HMAC_ICVS)


_CIPHERS: dict[str, Callable[[bytes, bytes], Iterator[bytes]]] = {
    "aes-gcm": _gcm,
    "aes-cbc": _cbc,
    "aes-ctr": _ctr,
    "chacha20-poly1305": _chacha,
    "null": _null,
}
