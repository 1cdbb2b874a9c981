# scapy.contrib.description = iWARP: MPA, DDP and RDMAP (RFC 5040, 5041, 5044, 6581 and 7306)
# scapy.contrib.status = loads
"""scapy layers for iWARP. Importing this makes scapy show them in TCP, on any port.

FPDU() / DDPUntagged(msn=1) / RDMASend(data=b"hello")
sniff(offline="link.pcap", session=MPASession)
"""

from scapy.packet import Packet as _Packet

from iwarp._pickles import publish as _publish
from iwarp.scapy._ddp import DDPTagged, DDPUntagged
from iwarp.scapy._mpa import FPDU, FPDUs, MPAEnhanced, MPAReply, MPARequest
from iwarp.scapy._rdmap import (
    RDMAAtomicRequest,
    RDMAAtomicResponse,
    RDMAImmediate,
    RDMAImmediateSE,
    RDMAReadRequest,
    RDMAReadResponse,
    RDMASend,
    RDMASendInv,
    RDMASendSE,
    RDMASendSEInv,
    RDMATerminate,
    RDMAWrite,
)
from iwarp.scapy._storage import (
    ISER,
    NVMeCommand,
    NVMeResponse,
    RPCChunk,
    RPCoRDMA,
    RPCReadSegment,
    RPCSegment,
    SMBDData,
    SMBDNegotiateRequest,
    SMBDNegotiateResponse,
)
from iwarp.scapy._tcp import MPASession

__all__ = [
    "FPDU",
    "ISER",
    "DDPTagged",
    "DDPUntagged",
    "FPDUs",
    "MPAEnhanced",
    "MPAReply",
    "MPARequest",
    "MPASession",
    "NVMeCommand",
    "NVMeResponse",
    "RDMAAtomicRequest",
    "RDMAAtomicResponse",
    "RDMAImmediate",
    "RDMAImmediateSE",
    "RDMAReadRequest",
    "RDMAReadResponse",
    "RDMASend",
    "RDMASendInv",
    "RDMASendSE",
    "RDMASendSEInv",
    "RDMATerminate",
    "RDMAWrite",
    "RPCChunk",
    "RPCReadSegment",
    "RPCSegment",
    "RPCoRDMA",
    "SMBDData",
    "SMBDNegotiateRequest",
    "SMBDNegotiateResponse",
]

_publish(globals(), _Packet)
