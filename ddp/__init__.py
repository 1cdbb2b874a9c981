"""DDP (RFC 5041): headers, segmentation and placement, and the memory that STags name."""

from iwarp._pickles import publish as _publish
from iwarp.ddp._memory import MemoryRegion, ProtectionDomain
from iwarp.ddp._remote import RemoteBuffer
from iwarp.ddp._spans import FileSpan

__all__ = ["FileSpan", "MemoryRegion", "ProtectionDomain", "RemoteBuffer"]

_publish(globals())
