"""A C structure, by the names that the kernel's headers give it."""

import struct
from collections import namedtuple
from typing import Any


class Layout:
    """`fields` are `struct` codes with their names, as in "Q response, 4x, I wr.rdma.rkey".

    A field goes by the last part of its name. The tests check every offset against the headers.
    """

    def __init__(self, name: str, fields: str) -> None:
        self.name, self.offsets = name, {}
        codes, self._zeros = "=", dict[str, Any]()
        for field in fields.split(","):
            code, _, path = field.strip().partition(" ")
            if path:
                self.offsets[path] = struct.calcsize(codes)
                self._zeros[path.rpartition(".")[2]] = b"" if code.endswith("s") else 0
            codes += code
        self.struct = struct.Struct(codes)
        self.size = self.struct.size
        self._tuple: Any = namedtuple(name, self._zeros)  # type: ignore[misc]

    def unpack(self, data: Any, offset: int = 0) -> Any:
        return self._tuple(*self.struct.unpack_from(data, offset))

    def pack(self, **fields: object) -> bytes:
        """A field that is not given is zero."""
        return self.struct.pack(*{**self._zeros, **fields}.values())
