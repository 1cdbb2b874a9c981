"""IP fragments, which ESP's overhead often causes."""

from collections.abc import Hashable

from iwarp.capture._net.links import Frame

MAX_DATAGRAMS = 64
_MAX_PIECES, _MAX_SIZE = 128, 0xFFFF
_MAX_FRAMES = 4 * _MAX_SIZE  # octets, headers and all

_Piece = tuple[bytes, bool, list[Frame]]  # its octets, and whether it is the last


class Fragments:
    """A caller that copies packets sets `frames` to the frame that it is about to unwrap.

    When a datagram is completed, `frames` becomes all of the frames that carried it.
    """

    def __init__(self) -> None:
        self._datagrams: dict[Hashable, dict[int, _Piece]] = {}  # oldest first
        self.frames: list[Frame] = []

    def add(self, key: Hashable, offset: int, data: bytes, last: bool) -> bytes:
        """The datagram's payload if this completes it, and otherwise nothing."""
        pieces = self._datagrams.setdefault(key, {})
        pieces[offset] = data, last, self.frames
        whole = bytearray()
        for start, (piece, is_last, _) in sorted(pieces.items()):
            if start > len(whole):
                break
            whole[start : start + len(piece)] = piece
            if is_last:
                del self._datagrams[key]
                self.frames = [frame for each in pieces.values() for frame in each[2]]
                return bytes(whole)
        size = sum(len(each[0]) for each in pieces.values())
        framed = sum(len(frame[1]) for each in pieces.values() for frame in each[2])
        if len(pieces) > _MAX_PIECES or size > _MAX_SIZE or framed > _MAX_FRAMES:
            del self._datagrams[key]
        elif len(self._datagrams) > MAX_DATAGRAMS:
            del self._datagrams[next(iter(self._datagrams))]
        return b""
