"""The process's STags: hard to predict, and not soon reused (RFC 5040 section 8.1.1)."""

import os
import threading
import weakref
from collections import OrderedDict
from typing import Any

from iwarp._forks import after_fork
from iwarp._locks import RLock

_QUARANTINE = 16384  # so many STags must retire after one before it can be drawn again


_drawn: list[int] = []  # ahead of need, since a system call for each would slow every Read


def random_stag() -> int:
    while True:
        try:
            return _drawn.pop() or 1  # Chelsio adapters refuse STag 0
        except IndexError:
            _drawn.extend(memoryview(os.urandom(1024)).cast("I"))


after_fork(_drawn.clear)


class Domain(dict[int, Any]):
    """One protection domain's entries, by STag."""

    __slots__ = ("__weakref__",)


class Grants:
    """The entries that are open to one stream alone. They name that stream by this object."""

    __slots__ = ("entries",)

    def __init__(self) -> None:
        self.entries: set[Any] = set()


class StagTable:
    """It knows all domains, so that another domain's STag is told from an unknown one."""

    def __init__(self) -> None:
        self._domains: weakref.WeakValueDictionary[int, Domain] = weakref.WeakValueDictionary()
        self._retired: OrderedDict[int, None] = OrderedDict()
        self.renew_locks()

    def renew_locks(self) -> None:
        self.lock = RLock()  # it also guards which regions each domain and region has
        # One for all STags, since two may cover the same memory (RFC 7306 section 5.3).
        self.atomic_lock = threading.Lock()

    def add(self, domain: Domain) -> None:
        self._domains[id(domain)] = domain

    def is_foreign(self, stag: int, ours: Domain) -> bool:
        with self.lock:
            return any(stag in each for each in self._domains.values() if each is not ours)

    def entries(self) -> list[Any]:
        return [entry for domain in self._domains.values() for entry in domain.values()]

    def allocate(self, domain: Domain) -> int:
        while (stag := random_stag()) in domain or stag in self._retired:
            pass
        return stag

    def retire(self, stag: int) -> None:
        self._retired[stag] = None
        if len(self._retired) > _QUARANTINE:
            self._retired.popitem(last=False)


STAGS = StagTable()
