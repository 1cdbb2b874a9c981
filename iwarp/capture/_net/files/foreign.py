"""Files that are not read here, named with the command that makes a capture of them."""

import re
import struct

HEAD = 512  # octets that are enough to tell

_EDITCAP = "convert it with: editcap -F pcapng IN OUT.pcapng"
# editcap refuses a file whose link type is the format's own, or is given for each packet.
_AS_ETHERNET = "convert it with: editcap -F pcap -T ether IN OUT.pcap"
ERF_CURE = _AS_ETHERNET
ETL_CURE = "convert it with: etl2pcapng IN.etl OUT.pcapng (or, if pktmon made it, pktmon etl2pcap)"

_FORMATS = {
    rb"snoop\0": f"a snoop file; {_EDITCAP}",
    rb"RTSS": f"a Network Monitor 1.x file; {_EDITCAP}",
    rb"TRSNIFF data": f"a Sniffer file; {_EDITCAP}",
    rb"XCP\0": f"a NetXRay or Sniffer file; {_EDITCAP}",
    rb"\x7fver": f"an OmniPeek file; {_EDITCAP}",
    rb"ObserverPktBuffe": f"an Observer file; {_EDITCAP}",
    rb"iptrace [12]": f"an AIX iptrace file; {_AS_ETHERNET}",
    rb"TR\0d\0|\0\0\0\x01\0\0\0\0\0\x07\xd0\0": f"an HP-UX nettl file; {_AS_ETHERNET}",
    rb"\x05VNF": f"a Visual Networks file; {_EDITCAP}",
    rb"\xaa{4}": f"a 5View file; {_EDITCAP}",
    # After the first buffer's header comes the system event that describes the log.
    rb".{74}[\x01\x02]\xc0..\0\0": f"a Windows event trace (ETL); {ETL_CURE}",
    rb"PK\x03\x04": "a zip archive; unpack it with: unzip IN",
    rb"7z\xbc\xaf": "a 7-Zip archive; unpack it with: 7z x IN",
    rb"Rar!": "a RAR archive; unpack it with: unrar x IN",
    rb"MSCF": "a cabinet archive; unpack it with: cabextract IN",
    rb".{257}ustar": "a tar archive; unpack it with: tar -xf IN",
    rb"\x02\x21\x4c\x18": "in lz4's legacy format; unpack it with: lz4 -d IN OUT",
    rb"\x1f\x8b|\xfd7zX|BZh|\x04\x22\x4d\x18|\x28\xb5\x2f\xfd": "compressed twice; unpack it once",
    rb"\xff\xfe": "UTF-16 text, which is what PowerShell's > makes of a capture",
    rb"0{4,8} +[0-9a-fA-F]{2} ": "a hex dump; convert it with: text2pcap IN OUT.pcapng",
    rb"\d\d:\d\d:\d\d\.\d+ ": "the text that tcpdump prints; capture again with: tcpdump -w FILE",
}
_ERF_RECORD = struct.Struct(">8xBxH2xH")  # its type, its size, and the length on the wire
_ERF_ETHERNET, _ERF_PROVENANCE = (2, 11, 16, 20), 27


def describe(head: bytes) -> str:
    for pattern, what in _FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return f"it is {what}"
    if _is_erf(head):
        return f"it seems to be an Endace ERF file; {ERF_CURE}"
    return f"it begins with {head[:4]!r}; if Wireshark opens it as Ethernet, {_AS_ETHERNET}"


def _is_erf(head: bytes) -> bool:
    """ERF has no magic number, so the first record's header has to make sense."""
    if len(head) < _ERF_RECORD.size:
        return False
    kind, size, length = _ERF_RECORD.unpack_from(head)
    known = kind & 0x7F in (*_ERF_ETHERNET, _ERF_PROVENANCE)
    return known and 0 < length <= 16384 and _ERF_RECORD.size < size <= length + 128
