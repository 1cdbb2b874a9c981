"""One open of the device: its objects by their handles, their rings and their events."""

import errno
import itertools
import mmap
import sys
from typing import Any, TypeVar

from iwarp._device.abi import rxe, uverbs
from iwarp._device.device import Device
from iwarp._device.files import refusal, require
from iwarp._device.identity import MAX_OBJECTS
from iwarp._device.verbs.events import EventPipe
from iwarp._device.verbs.ring import Ring


class Resource:
    """An object that the program has a handle for. It cannot be destroyed while others use it."""

    def __init__(self, context: "Context", *used: "Resource | None") -> None:
        self.context, self.users = context, 0
        self.handle = context.add(self)
        self._used = [each for each in used if each]
        for each in self._used:
            each.users += 1

    def destroy(self) -> None:
        self.context.remove(self)
        for each in self._used:
            each.users -= 1


R = TypeVar("R", bound=Resource)


def name_of(user_handle: int) -> bytes:
    return user_handle.to_bytes(8, sys.byteorder)


class Context:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.async_events: EventPipe | None = None
        self.channels: dict[int, EventPipe] = {}  # by inode
        self.regions: dict[int, Any] = {}  # by lkey
        self.windows: dict[int, Any] = {}  # by the part of the rkey that never changes
        self._resources: dict[int, Resource] = {}
        self._handles = itertools.count(1)
        self._unmapped: dict[int, Ring] = {}  # by the offset that the program is to map
        self._offsets = itertools.count(mmap.PAGESIZE, mmap.PAGESIZE)

    def add(self, resource: Resource) -> int:
        self._resources[handle := next(self._handles)] = resource
        return handle

    def remove(self, resource: Resource) -> None:
        del self._resources[resource.handle]

    def check_room(self) -> None:
        require(len(self._resources) < MAX_OBJECTS, errno.ENOMEM)

    def find(self, kind: type[R], handle: int) -> R:
        if not isinstance(resource := self._resources.get(handle), kind):
            raise refusal(errno.EINVAL)
        return resource

    def destroy(self, kind: type[R], handle: int) -> R:
        resource = self.find(kind, handle)
        require(not resource.users, errno.EBUSY)
        resource.destroy()
        return resource

    def offer(self, ring: Ring | None) -> bytes:
        """Tells the program how to map a ring."""
        if not ring:
            return rxe.MMINFO.pack()
        self._unmapped[offset := next(self._offsets)] = ring
        return rxe.MMINFO.pack(offset=offset, size=ring.size)

    def fd_of_ring(self, offset: int) -> int:
        ring = self._unmapped.pop(offset, None)
        require((fd := ring.give_fd() if ring else -1) >= 0)
        return fd

    def report(self, user_handle: int, event_type: int) -> None:
        if self.async_events:
            self.async_events.put(
                uverbs.ASYNC_EVENT.pack(element=user_handle, event_type=event_type)
            )

    def events_reported(self, user_handle: int) -> int:
        return self.async_events.forget(name_of(user_handle)) if self.async_events else 0

    def close(self) -> None:
        for resource in reversed(list(self._resources.values())):  # so users go first
            resource.destroy()
        for pipe in [self.async_events, *self.channels.values()]:
            if pipe:
                pipe.close()
