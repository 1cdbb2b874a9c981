"""A re-entrant lock that Ctrl-C cannot leave held."""

import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    RLock = threading.RLock
elif sys.version_info < (3, 14):
    RLock = type(threading.RLock())  # without the function around it, as each region makes one
else:

    class RLock(type(threading.RLock())):
        """Python 3.14 may run a signal's handler between a C `__enter__` and its `with` block."""

        __slots__ = ()

        def __enter__(self) -> None:
            depth = self._recursion_count()
            try:
                self.acquire()
            except BaseException:
                if self._recursion_count() > depth:
                    self.release()
                raise
