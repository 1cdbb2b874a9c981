"""A memory region. Its lkey and its rkey are one number, which is also its STag."""

import errno
from typing import Any

from iwarp._device.abi.verbs import OPTIONAL_ACCESS, Access, rights
from iwarp._device.device import Device
from iwarp._device.files import refusal, require
from iwarp._device.verbs.context import Resource
from iwarp._device.verbs.domain import Domain, Extent
from iwarp.ddp import FileSpan

_UNREACHABLE = (
    "the memory of process {} cannot be reached through /proc, so it can register none: see that"
    " /proc is mounted, that the program's file is readable and has no set-user-ID bit or"
    " capabilities, and that it does not turn PR_SET_DUMPABLE off"
)
_WRITING = Access.REMOTE_WRITE | Access.REMOTE_ATOMIC


def check(extent: Extent, device: Device) -> None:
    process, start, iova, length, access = extent
    if access & Access.ON_DEMAND:
        raise device.lacks("on-demand paging")
    require(access & ~OPTIONAL_ACCESS < 2 * Access.HUGETLB)
    require(access & Access.LOCAL_WRITE or not access & _WRITING)
    require(start + length < 1 << 63 and iova + length <= 1 << 64)
    writable = bool(access & (Access.LOCAL_WRITE | Access.MW_BIND))
    try:
        require(process.is_reachable, errno.EACCES)
        is_mapped = process.has_mapped(start, length, writable=writable)
    except (FileNotFoundError, PermissionError):
        device.say_once(_UNREACHABLE.format(process.pid))
        raise refusal(errno.EACCES) from None
    require(is_mapped, errno.EFAULT)


class Region(Resource):
    def __init__(self, domain: Domain, extent: Extent) -> None:
        super().__init__(domain.context)
        self.key = self.context.device.new_key()
        self.windows: set[Any] = set()
        self._open(domain, extent)

    def _open(self, domain: Domain, extent: Extent) -> None:
        if extent.access & Access.ZERO_BASED:
            extent = extent._replace(iova=0)
        self.domain, self.extent = domain, extent
        span = FileSpan(extent.process, extent.start, extent.length)
        self._remote = domain.remote.register(
            span, offset=extent.iova, stag=self.key, **rights(extent.access)
        )
        domain.extents[self.key] = extent
        domain.users += 1
        self.context.regions[self.key] = self

    def _close(self) -> None:
        self._remote.close()
        del self.domain.extents[self.key], self.context.regions[self.key]
        self.domain.users -= 1

    def check_unbound(self) -> None:
        require(not any(window.is_bound for window in list(self.windows)), errno.EBUSY)

    def change(self, domain: Domain, extent: Extent) -> None:
        self.check_unbound()
        self._close()
        self._open(domain, extent)

    def destroy(self) -> None:
        for window in list(self.windows):
            window.unbind()
        self._close()
        self.context.device.free_key(self.key)
        del self.extent  # which keeps its process's descriptor open
        super().destroy()
