"""A protection domain, and the way from a work request's lkeys to the program's memory."""

from collections.abc import Sequence
from typing import NamedTuple

from iwarp._device.abi.verbs import Access
from iwarp._device.process import Process
from iwarp._device.verbs.context import Context, Resource
from iwarp.ddp import ProtectionDomain

Sge = tuple[int, int, int]  # an address, a length and an lkey


class Extent(NamedTuple):
    """The memory that an lkey names."""

    process: Process
    start: int  # in the process
    iova: int  # the address by which work requests know its start
    length: int
    access: int


class LocalFault(Exception):
    """A work request names memory that it may not use."""


class Domain(Resource):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.remote = ProtectionDomain()  # what peers may reach
        self.extents: dict[int, Extent] = {}  # by lkey

    def locate(self, sge: Sge, *, writing: bool) -> tuple[Process, int]:
        address, length, lkey = sge
        if not (extent := self.extents.get(lkey)):
            raise LocalFault(f"lkey {lkey:#x} is not registered in its protection domain")
        if (at := address - extent.iova) < 0:
            raise LocalFault(f"its buffer begins {-at} octets before the region of lkey {lkey:#x}")
        if (excess := at + length - extent.length) > 0:
            raise LocalFault(f"its buffer goes {excess} octets past the region of lkey {lkey:#x}")
        if writing and not extent.access & Access.LOCAL_WRITE:
            raise LocalFault(f"lkey {lkey:#x} was registered without IBV_ACCESS_LOCAL_WRITE")
        return extent.process, extent.start + at

    def check_writable(self, sges: Sequence[Sge]) -> None:
        for sge in sges:
            if sge[1]:
                self.locate(sge, writing=True)

    def gather(self, sges: Sequence[Sge]) -> bytes | bytearray:
        pieces = []
        for sge in sges:
            if sge[1]:
                process, address = self.locate(sge, writing=False)
                try:
                    pieces.append(process.read(address, sge[1]))
                except OSError:
                    raise _unmapped(sge) from None
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def scatter(self, sges: Sequence[Sge], data: memoryview) -> None:
        for sge in sges:
            if part := data[: sge[1]]:
                process, address = self.locate(sge, writing=True)
                try:
                    process.write(address, part)
                except OSError:
                    raise _unmapped(sge) from None
                data = data[sge[1] :]

    def destroy(self) -> None:
        self.remote.close()
        super().destroy()


def _unmapped(sge: Sge) -> LocalFault:
    return LocalFault(f"the memory of lkey {sge[2]:#x} is no longer mapped")
