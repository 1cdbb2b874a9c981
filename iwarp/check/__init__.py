"""Write cases of your own for `iwarp check --cases FILE.py`.

A file makes a `Cases`, and adds functions to it. Each function is given the `Target`, and opens a
`Session` with it. A case passes when its function returns. An `Application` lets the
built-in cases, and yours, talk to whatever runs behind the device.
"""

from iwarp._pickles import publish as _publish
from iwarp.check._application import Application, Memory
from iwarp.check._case import Cases
from iwarp.check._session import Session
from iwarp.check._target import Target
from iwarp.check._verdicts import Failed, Skipped, require

__all__ = ["Application", "Cases", "Failed", "Memory", "Session", "Skipped", "Target", "require"]

_publish(globals())
