"""A memory window. One of type 1 is open to its whole domain, and one of type 2 to a queue pair."""

from typing import Any

import iwarp.aio as aio
from iwarp._device.abi.verbs import Access, rights
from iwarp._device.verbs.context import Resource
from iwarp._device.verbs.domain import Domain, LocalFault
from iwarp._device.verbs.region import Region
from iwarp.ddp import FileSpan, MemoryRegion


class Window(Resource):
    def __init__(self, domain: Domain, type: int) -> None:
        super().__init__(domain.context, domain)
        self.domain, self.type = domain, type
        self.key = self.context.device.new_key()
        self._remote: MemoryRegion | None = None
        self._region: Region | None = None
        self.context.windows[self.key >> 8] = self

    @property
    def is_bound(self) -> bool:
        """The peer may have invalidated it, or its connection may have ended."""
        if self._remote and not self._remote.valid:
            self.unbind()
        return self._remote is not None

    def bind(self, wanted: Any, conn: aio.Connection | None) -> None:
        """`conn` is the connection on which its queue pair takes the peer's requests."""
        if self.type == 2 and self.is_bound:
            raise LocalFault(f"the window with rkey {self.key:#x} has not been invalidated")
        if self.type == 1 and not wanted.length:
            self.unbind()
            self.key = self.key & ~0xFF | wanted.rkey & 0xFF
            return
        writing = bool(wanted.access & (Access.REMOTE_WRITE | Access.REMOTE_ATOMIC))
        sge = wanted.addr, wanted.length, wanted.mr_lkey
        process, start = self.domain.locate(sge, writing=writing)
        region: Region = self.context.regions[wanted.mr_lkey]
        if not region.extent.access & Access.MW_BIND:
            raise LocalFault(f"lkey {region.key:#x} was registered without IBV_ACCESS_MW_BIND")
        opener = self.domain.remote if self.type == 1 else conn
        if not opener:
            raise LocalFault("its queue pair is not connected")
        self.unbind()
        self.key = self.key & ~0xFF | wanted.rkey & 0xFF
        offset = 0 if wanted.access & Access.ZERO_BASED else wanted.addr
        span = FileSpan(process, start, wanted.length)
        self._remote = opener.register(span, offset=offset, stag=self.key, **rights(wanted.access))
        self._region = region
        region.windows.add(self)

    def unbind(self) -> None:
        if self._remote and self._region:
            self._remote.close()
            self._region.windows.discard(self)
        self._remote = self._region = None

    def destroy(self) -> None:
        self.unbind()
        del self.context.windows[self.key >> 8]
        self.context.device.free_key(self.key)
        super().destroy()


def window_of(domain: Domain, rkey: int) -> Window:
    window = domain.context.windows.get(rkey >> 8)
    if not (isinstance(window, Window) and window.key == rkey and window.domain is domain):
        raise LocalFault(f"rkey {rkey:#x} is not that of a window in its protection domain")
    return window
