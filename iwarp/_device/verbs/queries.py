"""The answers to `ibv_query_device` and `ibv_query_port`."""

import mmap

from iwarp._device import identity
from iwarp._device.abi import uverbs
from iwarp._device.device import Device

_SYS_IMAGE_GUID, _RC_RNR_NAK_GEN, _SRQ_RESIZE = 1 << 11, 1 << 12, 1 << 13
_MEM_WINDOW, _MEM_MGT_EXTENSIONS, _MEM_WINDOW_TYPE_2B = 1 << 17, 1 << 21, 1 << 24
_CAPABILITIES = (
    _SYS_IMAGE_GUID
    | _RC_RNR_NAK_GEN
    | _SRQ_RESIZE
    | _MEM_WINDOW
    | _MEM_MGT_EXTENSIONS
    | _MEM_WINDOW_TYPE_2B
)
_NO_VENDOR = 0xFFFFFF
_ATOMIC_HCA = 1  # atomics exclude each other, but not the program's own stores
_PORT_CM_SUP, _PORT_ACTIVE, _LINK_UP, _ETHERNET, _MTU_4096 = 1 << 16, 4, 5, 2, 5


def device(ours: Device) -> bytes:
    counts = ("max_qp", "max_cq", "max_mr", "max_pd", "max_mw", "max_srq")
    return uverbs.QUERY_DEVICE_RESP.pack(
        **dict.fromkeys(counts, identity.MAX_OBJECTS),
        **dict.fromkeys(("max_sge", "max_sge_rd", "max_srq_sge"), identity.MAX_SGE),
        node_guid=identity.GUID,
        sys_image_guid=identity.GUID,
        vendor_id=_NO_VENDOR,
        max_mr_size=(1 << 63) - 1,
        page_size_cap=(1 << 32) - mmap.PAGESIZE,
        device_cap_flags=_CAPABILITIES,
        max_qp_wr=identity.MAX_WR,
        max_srq_wr=identity.MAX_WR,
        max_cqe=identity.MAX_CQE,
        max_qp_rd_atom=ours.max_ird,
        max_qp_init_rd_atom=ours.max_ord,
        max_res_rd_atom=ours.max_ird * identity.MAX_OBJECTS,
        atomic_cap=_ATOMIC_HCA,
        max_pkeys=1,
        local_ca_ack_delay=15,
        phys_port_cnt=1,
    )


def device_ex(ours: Device) -> bytes:
    layout = uverbs.EX_QUERY_DEVICE_RESP
    return layout.pack(
        base=device(ours), response_length=layout.size, device_cap_flags_ex=_CAPABILITIES
    )


def port() -> bytes:
    return uverbs.QUERY_PORT_RESP.pack(
        port_cap_flags=_PORT_CM_SUP,
        max_msg_sz=identity.MAX_MESSAGE,
        gid_tbl_len=1,
        pkey_tbl_len=1,
        state=_PORT_ACTIVE,
        max_mtu=_MTU_4096,
        active_mtu=_MTU_4096,
        max_vl_num=1,
        active_width=1,
        active_speed=1,
        phys_state=_LINK_UP,
        link_layer=_ETHERNET,
    )
