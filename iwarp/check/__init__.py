"""Write cases of your own for `iwarp check --cases FILE.py`.

A file makes a `Cases`, and adds functions to it. Each function is given the `Target`, and opens a
`Session` with it. A case passes when its function returns.
"""

from iwarp._pickles import publish as _publish
from iwarp.check._case import Cases
from iwarp.check._interfaces import Session, Target
from iwarp.check._verdicts import Failed, Skipped, require

__all__ = ["Cases", "Failed", "Session", "Skipped", "Target", "require"]

_publish(globals())
