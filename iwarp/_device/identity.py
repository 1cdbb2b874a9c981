"""What the device says of itself: its name, its limits, and its entries in sysfs."""

import os
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from iwarp._device.abi import rxe, ucma, uverbs

NAME = "rxe_iwarp"  # rdma-core gives a device to its rxe provider if the name begins so
GUID = b"\x02iwarp\x00\x01"
PORT = 1

MAX_MESSAGE = 1 << 30
MAX_WR, MAX_SGE, MAX_INLINE, MAX_CQE = 1 << 15, 32, 1024, 1 << 20
MAX_READS = 128
MAX_OBJECTS = 1 << 16  # of all kinds together, for each open of the device


def gid_of(host: str) -> bytes:
    """As in RoCE, a GID is an IPv6 address, or an IPv4 address that is mapped to one."""
    address = ip_address(host)
    return (IPv6Address(f"::ffff:{address}") if address.version == 4 else address).packed


def host_of(gid: bytes) -> str:
    address = IPv6Address(gid)
    return str(address.ipv4_mapped or address)


def write_sysfs(sysfs: Path, host: str) -> None:
    number = os.stat("/dev/null").st_rdev  # which the preloaded library passes its files off as
    port = f"infiniband/{NAME}/ports/{PORT}"
    entries = {
        "misc/rdma_cm/abi_version": ucma.ABI_VERSION,
        "infiniband_verbs/abi_version": uverbs.ABI_VERSION,
        "infiniband_verbs/uverbs0/abi_version": rxe.ABI_VERSION,
        "infiniband_verbs/uverbs0/ibdev": NAME,
        "infiniband_verbs/uverbs0/dev": f"{os.major(number)}:{os.minor(number)}",
        f"infiniband/{NAME}/node_type": "4: RNIC",
        f"infiniband/{NAME}/node_guid": GUID.hex(":", 2),
        f"infiniband/{NAME}/sys_image_guid": GUID.hex(":", 2),
        f"infiniband/{NAME}/node_desc": "iwarp run",
        f"infiniband/{NAME}/device/net/lo/dev_port": 0,
        f"{port}/state": "4: ACTIVE",
        f"{port}/phys_state": "5: LinkUp",
        f"{port}/link_layer": "Ethernet",
        f"{port}/gids/0": gid_of(host).hex(":", 2),
        f"{port}/pkeys/0": "0xffff",
    }
    for name, value in entries.items():
        path = sysfs / "class" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
