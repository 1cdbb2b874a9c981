"""DDP (RFC 5041): headers, segmentation and placement, and the memory that STags name."""

from iwarp._pickles import publish as _publish
from iwarp.ddp._memory import MemoryRegion, ProtectionDomain
from iwarp.ddp._remote import RemoteBuffer

__all__ = ["MemoryRegion", "ProtectionDomain", "RemoteBuffer"]

_publish(globals())
