"""A key-value store whose server runs no code for a look-up or an update.

Clients read its table with one-sided Reads and lock its slots with atomics. Each slot begins with
a version, which is odd while a writer holds it, so a reader can tell that it saw half an update.
"""

import struct
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import iwarp

ENTRY = struct.Struct("24p32p")  # a key and its value, after the slot's version
SLOT_SIZE, SLOTS = 8 + ENTRY.size, 256


class Store:
    def __init__(self, conn: iwarp.Connection) -> None:
        self.conn = conn
        self.table = iwarp.RemoteBuffer.unpack(conn.negotiated.private_data)

    def get(self, key: bytes) -> bytes:
        return self._find(key)[2]

    def update(self, key: bytes, change: Callable[[bytes], bytes]) -> None:
        while True:
            slot, version, value = self._find(key)
            entry = ENTRY.pack(key, change(value))
            if self.conn.cmp_swap(slot, version, version + 1) == version:
                self.conn.write(entry, slot[8:])
                self.conn.fetch_add(slot, 1)  # it follows the Write, and unlocks the slot
                return

    def _find(self, key: bytes) -> tuple[iwarp.RemoteBuffer, int, bytes]:
        """The key's slot, or the free one where it belongs; its version; and its value."""
        for probe in range(SLOTS):
            slot = self.table[(zlib.crc32(key) + probe) % SLOTS * SLOT_SIZE :][:SLOT_SIZE]
            while True:
                version = self.conn.fetch_add(slot, 0)
                found, value = ENTRY.unpack(self.conn.read(slot[8:]))
                if version % 2 == 0 and self.conn.fetch_add(slot, 0) == version:
                    break
            if found in (key, b""):
                return slot, version, value
        raise KeyError("the table is full")


def count_visits(address: tuple[str, int]) -> None:
    with iwarp.connect(*address) as conn:
        for _ in range(50):
            Store(conn).update(b"visits", lambda value: b"%d" % (int(value or 0) + 1))


def accept(event: iwarp.Event) -> None:
    if event.request:
        event.request.accept()


def main() -> None:
    with iwarp.ProtectionDomain() as pd:
        table = pd.register(
            bytearray(SLOTS * SLOT_SIZE), remote_read=True, remote_write=True, remote_atomic=True
        )
        advert = table.remote.pack()
        with iwarp.listen(pd=pd, private_data=advert, receives="none", on_event=accept) as listener:
            with ThreadPoolExecutor() as pool:
                list(pool.map(count_visits, [listener.address] * 4))
            with iwarp.connect(*listener.address) as conn:
                print("visits:", Store(conn).get(b"visits").decode())


if __name__ == "__main__":
    main()
