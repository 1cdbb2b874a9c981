"""IP fragments, which ESP's overhead often causes."""

from collections.abc import Hashable

MAX_DATAGRAMS = 64
_MAX_PIECES, _MAX_SIZE = 128, 0xFFFF


class Fragments:
    def __init__(self) -> None:
        self._datagrams: dict[Hashable, dict[int, tuple[bytes, bool]]] = {}  # oldest first

    def add(self, key: Hashable, offset: int, data: bytes, last: bool) -> bytes:
        """The datagram's payload if this completes it, and otherwise nothing."""
        pieces = self._datagrams.setdefault(key, {})
        pieces[offset] = data, last
        whole = bytearray()
        for start, (piece, is_last) in sorted(pieces.items()):
            if start > len(whole):
                break
            whole[start : start + len(piece)] = piece
            if is_last:
                del self._datagrams[key]
                return bytes(whole)
        if len(pieces) > _MAX_PIECES or sum(len(each) for each, _ in pieces.values()) > _MAX_SIZE:
            del self._datagrams[key]
        elif len(self._datagrams) > MAX_DATAGRAMS:
            del self._datagrams[next(iter(self._datagrams))]
        return b""
