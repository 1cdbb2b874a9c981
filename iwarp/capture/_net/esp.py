"""ESP (RFC 4303), which is how RFC 5042 section 5.4 secures iWARP."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from iwarp.capture._net.keys import ANY_SPI, NO_CIPHER, OTHER_CIPHER, Key
from iwarp.capture._rules import Fault, Rule

_MAX_NAMED = 16  # SPIs that get a finding of their own
_MAX_ASSOCIATIONS = 4096
_SURE = 8  # packets by which one reading must lead, and which must then fail to unseat it
_AUTHENTICATED = {"aes-gcm": (16, 12, 8), "chacha20-poly1305": (16,)}  # the sizes of their ICVs
_HMAC_ICVS = 12, 16, 24, 32, 0
_NEXT_HEADERS = {4, 6, 17, 41, 1, 58, 59, 60}
_PADDING = bytes(range(1, 256))


_Sizes = tuple[int, ...]
_Guesses = Iterator[tuple[int, bytes]]
_Reading = tuple[Key, int]  # and the size of the ICV
_Plain = tuple[int, bytes]  # the next header and the payload


class _Association:
    """The packets of one SPI between two hosts, which all have the same key and size of ICV.

    Without an HMAC's key, only the trailer shows where the ICV begins, and about one packet in
    10,000 also fits a wrong size. So the readings that fit are counted, and the best one is kept.
    """

    def __init__(self, keys: list[Key]) -> None:
        self._keys = keys
        self._fits: Counter[_Reading] = Counter()
        self._settled: _Reading | None = None
        self._misses = 0  # in a row

    def open(self, addresses: bytes, packet: bytes) -> _Plain | None:
        if self._settled:
            key, icv = self._settled
            found = next((plain for _, plain in _readings(key, (icv,), packet)), None)
            self._misses = 0 if found else self._misses + 1
            if self._misses >= _SURE:  # the SPI may have been given to another association
                self._settled, self._fits = None, Counter()
            if found or self._settled:
                return found or self._authenticated(packet)
        if found := self._authenticated(packet):
            return found
        fitting = {
            reading: plain
            for key in self._keys
            if key.algorithm not in _AUTHENTICATED
            for reading, plain in _readings(key, _HMAC_ICVS, packet)
        }
        if not fitting:
            return None
        self._fits.update(fitting.keys())
        ranks = {each: (self._fits[each], _is_whole(addresses, *fitting[each])) for each in fitting}
        best = max(ranks, key=ranks.__getitem__)
        rivals = (count for reading, count in self._fits.items() if reading != best)
        if self._fits[best] >= max(rivals, default=0) + _SURE:
            self._settled, self._misses = best, 0
        return fitting[best]

    def _authenticated(self, packet: bytes) -> _Plain | None:
        """A cipher that checks its own ICV leaves no doubt."""
        for key in self._keys:
            for reading, plain in _readings(key, _AUTHENTICATED.get(key.algorithm, ()), packet):
                self._settled, self._misses = reading, 0
                return plain
        return None


class Decryptor:
    def __init__(self, keys: Iterable[Key]) -> None:
        self._keys: dict[int, list[Key]] = {}
        self._other_ciphers: set[int] = set()  # by SPI
        for key in keys:
            if key.algorithm == OTHER_CIPHER:
                self._other_ciphers.add(key.spi)
            else:
                self._keys.setdefault(key.spi, []).append(key)
        self._associations: dict[tuple[int, bytes], _Association] = {}  # oldest first
        self._unread: Counter[tuple[int | None, str]] = Counter()

    def open(self, addresses: bytes, packet: bytes, cut: bool) -> _Plain | None:
        spi = int.from_bytes(packet[:4])
        keys = self._keys.get(spi) or self._keys.get(ANY_SPI, [])
        if keys and not cut:
            if not (association := self._associations.get((spi, addresses))):
                if len(self._associations) >= _MAX_ASSOCIATIONS:
                    del self._associations[next(iter(self._associations))]
                association = self._associations[spi, addresses] = _Association(keys)
            if found := association.open(addresses, packet):
                return found
        why = "no key" if not keys else "cut" if cut else "wrong key"
        if spi in self._other_ciphers and spi not in self._keys:
            why = OTHER_CIPHER
        named = (spi, why) in self._unread or len(self._unread) < _MAX_NAMED
        self._unread[spi if named else None, why] += 1
        return None

    def faults(self) -> Iterator[Fault]:
        for (spi, why), count in self._unread.items():
            which = "other SPIs" if spi is None else f"SPI {spi:#x}"
            packets = f"ESP packets with {which} ({count} in all)"
            if why == "no key":
                yield Rule.ESP_NO_KEY, f"{packets} were not read, since no key was given for them"
            elif why == OTHER_CIPHER:
                yield Rule.ESP_FAILED, f"{packets} cannot be decrypted: {NO_CIPHER}"
            elif why == "cut":
                yield Rule.ESP_FAILED, f"{packets} are cut short, and so cannot be decrypted"
            else:
                yield Rule.ESP_FAILED, f"{packets} do not decrypt: the key or algorithm is wrong"


def _readings(key: Key, icvs: _Sizes, packet: bytes) -> Iterator[tuple[_Reading, _Plain]]:
    for icv, plain in _CIPHERS[key.algorithm](key.material, icvs, packet) if icvs else ():
        if found := _without_trailer(plain):
            yield (key, icv), found


def _is_whole(addresses: bytes, protocol: int, payload: bytes) -> bool:
    """Decides a tie by the inner packet's length field, or by its checksum (RFC 1071)."""
    if protocol == 4:
        return int.from_bytes(payload[2:4]) == len(payload)
    if protocol == 41:
        return int.from_bytes(payload[4:6]) + 40 == len(payload)
    summed = int.from_bytes(addresses + payload + bytes(len(payload) % 2))
    return (summed + protocol + len(payload)) % 0xFFFF == 0


def _without_trailer(plain: bytes) -> _Plain | None:
    """The padding counts up from 1 (section 2.4), which shows where an ICV of any size begins."""
    if len(plain) < 2 or plain[-1] not in _NEXT_HEADERS:
        return None
    end = len(plain) - 2 - plain[-2]
    return (plain[-1], plain[:end]) if end >= 0 and _PADDING.startswith(plain[end:-2]) else None


def _associated(packet: bytes) -> tuple[bytes, bytes]:
    """Without extended sequence numbers, and with those that have not yet passed 32 bits."""
    return packet[:8], packet[:4] + bytes(4) + packet[4:8]


# Each yields what the plaintext may be, with the size of ICV that this assumes. They import
# cryptography late, as few captures need it.


def _gcm(key: bytes, icvs: _Sizes, packet: bytes) -> _Guesses:
    """RFC 4106."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    for icv in icvs if len(packet) >= 32 else ():
        for associated in _associated(packet):
            mode = modes.GCM(key[-4:] + packet[8:16], packet[-icv:], min_tag_length=icv)
            context = Cipher(algorithms.AES(key[:-4]), mode).decryptor()
            context.authenticate_additional_data(associated)
            try:
                yield icv, context.update(packet[16:-icv]) + context.finalize()
            except InvalidTag:
                pass


def _chacha(key: bytes, icvs: _Sizes, packet: bytes) -> _Guesses:
    """RFC 7634."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

    for associated in _associated(packet) if len(packet) >= 32 else ():
        try:
            nonce = key[-4:] + packet[8:16]
            yield icvs[0], ChaCha20Poly1305(key[:-4]).decrypt(nonce, packet[16:], associated)
        except InvalidTag:
            pass


def _cbc(key: bytes, icvs: _Sizes, packet: bytes) -> _Guesses:
    """RFC 3602."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    if len(packet) >= 40:
        context = Cipher(algorithms.AES(key), modes.CBC(packet[8:24])).decryptor()
        plain, size = context.update(packet[24:]), len(packet) - 24
        yield from ((icv, plain[: size - icv]) for icv in icvs if (size - icv) % 16 == 0)


def _ctr(key: bytes, icvs: _Sizes, packet: bytes) -> _Guesses:
    """RFC 3686."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    if len(packet) >= 16:
        counter = modes.CTR(key[-4:] + packet[8:16] + (1).to_bytes(4))
        plain = Cipher(algorithms.AES(key[:-4]), counter).decryptor().update(packet[16:])
        yield from ((icv, plain[: len(plain) - icv]) for icv in icvs)


def _null(key: bytes, icvs: _Sizes, packet: bytes) -> _Guesses:
    """RFC 2410."""
    return ((icv, packet[8 : len(packet) - icv]) for icv in icvs)


_CIPHERS: dict[str, Callable[[bytes, _Sizes, bytes], _Guesses]] = {
    "aes-gcm": _gcm,
    "aes-cbc": _cbc,
    "aes-ctr": _ctr,
    "chacha20-poly1305": _chacha,
    "null": _null,
}
