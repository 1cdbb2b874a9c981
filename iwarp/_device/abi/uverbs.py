"""The commands of /dev/infiniband/uverbs0, from Linux's rdma/ib_user_verbs.h."""

from enum import IntEnum

from iwarp._device.abi.layout import Layout

ABI_VERSION = 6
EXTENDED = 0x80000000


class Command(IntEnum):
    GET_CONTEXT = 0
    QUERY_DEVICE = 1
    QUERY_PORT = 2
    ALLOC_PD = 3
    DEALLOC_PD = 4
    CREATE_AH = 5
    REG_MR = 9
    REREG_MR = 11
    DEREG_MR = 13
    ALLOC_MW = 14
    DEALLOC_MW = 16
    CREATE_COMP_CHANNEL = 17
    CREATE_CQ = 18
    RESIZE_CQ = 19
    DESTROY_CQ = 20
    REQ_NOTIFY_CQ = 23
    CREATE_QP = 24
    QUERY_QP = 25
    MODIFY_QP = 26
    DESTROY_QP = 27
    POST_SEND = 28
    ATTACH_MCAST = 30
    DETACH_MCAST = 31
    CREATE_SRQ = 32
    MODIFY_SRQ = 33
    QUERY_SRQ = 34
    DESTROY_SRQ = 35


HEADER = Layout("ib_uverbs_cmd_hdr", "I command, H in_words, H out_words")
EX_HEADER = Layout(
    "ib_uverbs_ex_cmd_hdr", "Q response, H provider_in_words, H provider_out_words, 4x"
)
ASYNC_EVENT = Layout("ib_uverbs_async_event_desc", "Q element, I event_type, 4x")
COMP_EVENT = Layout("ib_uverbs_comp_event_desc", "Q cq_handle")

GET_CONTEXT_RESP = Layout("ib_uverbs_get_context_resp", "I async_fd, I num_comp_vectors")
QUERY_DEVICE_RESP = Layout(
    "ib_uverbs_query_device_resp",
    """Q fw_ver, 8s node_guid, 8s sys_image_guid, Q max_mr_size, Q page_size_cap, I vendor_id,
    8x, I max_qp, I max_qp_wr, I device_cap_flags, I max_sge, I max_sge_rd, I max_cq, I max_cqe,
    I max_mr, I max_pd, I max_qp_rd_atom, 4x, I max_res_rd_atom, I max_qp_init_rd_atom, 4x,
    I atomic_cap, 8x, I max_mw, 32x, I max_srq, I max_srq_wr, I max_srq_sge, H max_pkeys,
    B local_ca_ack_delay, B phys_port_cnt, 4x""",
)
EX_QUERY_DEVICE_RESP = Layout(
    "ib_uverbs_ex_query_device_resp",
    "176s base, 4x, I response_length, 40x, Q device_cap_flags_ex",
)
QUERY_PORT = Layout("ib_uverbs_query_port", "8x, B port_num")
QUERY_PORT_RESP = Layout(
    "ib_uverbs_query_port_resp",
    """I port_cap_flags, I max_msg_sz, 8x, I gid_tbl_len, H pkey_tbl_len, 4x, B state, B max_mtu,
    B active_mtu, x, B max_vl_num, 3x, B active_width, B active_speed, B phys_state, B link_layer,
    2x""",
)

ALLOC_PD_RESP = Layout("ib_uverbs_alloc_pd_resp", "I pd_handle")
DEALLOC_PD = Layout("ib_uverbs_dealloc_pd", "I pd_handle")
_MR = "Q start, Q length, Q hca_va, I pd_handle, I access_flags"
REG_MR = Layout("ib_uverbs_reg_mr", f"8x, {_MR}")
REG_MR_RESP = Layout("ib_uverbs_reg_mr_resp", "I mr_handle, I lkey, I rkey")
REREG_MR = Layout("ib_uverbs_rereg_mr", f"8x, I mr_handle, I flags, {_MR}")
REREG_MR_RESP = Layout("ib_uverbs_rereg_mr_resp", "I lkey, I rkey")
DEREG_MR = Layout("ib_uverbs_dereg_mr", "I mr_handle")
ALLOC_MW = Layout("ib_uverbs_alloc_mw", "8x, I pd_handle, B mw_type")
ALLOC_MW_RESP = Layout("ib_uverbs_alloc_mw_resp", "I mw_handle, I rkey")
DEALLOC_MW = Layout("ib_uverbs_dealloc_mw", "I mw_handle")

CREATE_COMP_CHANNEL_RESP = Layout("ib_uverbs_create_comp_channel_resp", "I fd")
_CQ = "Q user_handle, I cqe, I comp_vector, i comp_channel"
CREATE_CQ = Layout("ib_uverbs_create_cq", f"8x, {_CQ}")
EX_CREATE_CQ = Layout("ib_uverbs_ex_create_cq", f"{_CQ}, I comp_mask, I flags")
CREATE_CQ_RESP = Layout("ib_uverbs_create_cq_resp", "I cq_handle, I cqe")
EX_CREATE_CQ_RESP = Layout("ib_uverbs_ex_create_cq_resp", "8s base, 4x, I response_length")
RESIZE_CQ = Layout("ib_uverbs_resize_cq", "8x, I cq_handle, I cqe")
RESIZE_CQ_RESP = Layout("ib_uverbs_resize_cq_resp", "I cqe, 4x")
REQ_NOTIFY_CQ = Layout("ib_uverbs_req_notify_cq", "I cq_handle, I solicited_only")
DESTROY_CQ = Layout("ib_uverbs_destroy_cq", "8x, I cq_handle")
DESTROY_CQ_RESP = Layout(
    "ib_uverbs_destroy_cq_resp", "I comp_events_reported, I async_events_reported"
)
WC = Layout(
    "ib_uverbs_wc",
    """Q wr_id, I status, I opcode, 4x, I byte_len, I ex.imm_data, I qp_num, 4x, I wc_flags, 6x,
    B port_num, x""",
)

_CAP = "I max_send_wr, I max_recv_wr, I max_send_sge, I max_recv_sge, I max_inline_data"
_QP = f"""Q user_handle, I pd_handle, I send_cq_handle, I recv_cq_handle, I srq_handle, {_CAP},
    B sq_sig_all, B qp_type, B is_srq, x"""
CREATE_QP = Layout("ib_uverbs_create_qp", f"8x, {_QP}")
EX_CREATE_QP = Layout("ib_uverbs_ex_create_qp", f"{_QP}, I comp_mask, I create_flags")
CREATE_QP_RESP = Layout("ib_uverbs_create_qp_resp", f"I qp_handle, I qpn, {_CAP}, 4x")
EX_CREATE_QP_RESP = Layout("ib_uverbs_ex_create_qp_resp", "32s base, 4x, I response_length")
QP_DEST = Layout("ib_uverbs_qp_dest", "16s dgid, 8x, B sgid_index, 5x, B is_global, B port_num")
_PATH = """I qkey, I rq_psn, I sq_psn, I dest_qp_num, I qp_access_flags, H pkey_index, 2x,
    B qp_state, B cur_qp_state, B path_mtu, x"""
_RETRIES = """B max_rd_atomic, B max_dest_rd_atomic, B min_rnr_timer, B port_num, B timeout,
    B retry_cnt, B rnr_retry, 2x"""
MODIFY_QP = Layout(
    "ib_uverbs_modify_qp",
    f"32s dest, 32x, I qp_handle, I attr_mask, {_PATH}, B en_sqd_async_notify, {_RETRIES}",
)
QUERY_QP = Layout("ib_uverbs_query_qp", "8x, I qp_handle")
QUERY_QP_RESP = Layout(
    "ib_uverbs_query_qp_resp",
    f"32s dest, 32x, {_CAP}, {_PATH}, B sq_draining, {_RETRIES}, B sq_sig_all, 5x",
)
DESTROY_QP = Layout("ib_uverbs_destroy_qp", "8x, I qp_handle")
DESTROY_QP_RESP = Layout("ib_uverbs_destroy_qp_resp", "I events_reported")
POST_SEND = Layout("ib_uverbs_post_send", "8x, I qp_handle")
QP_ATTR = Layout(
    "ib_uverbs_qp_attr",
    "I qp_attr_mask, I qp_state, 28x, I qp_access_flags, 93x, B port_num, 10x",
)

CREATE_SRQ = Layout(
    "ib_uverbs_create_srq", "8x, Q user_handle, I pd_handle, I max_wr, I max_sge, I srq_limit"
)
CREATE_SRQ_RESP = Layout("ib_uverbs_create_srq_resp", "I srq_handle, I max_wr, I max_sge, I srqn")
MODIFY_SRQ = Layout("ib_uverbs_modify_srq", "I srq_handle, I attr_mask, I max_wr, I srq_limit")
QUERY_SRQ = Layout("ib_uverbs_query_srq", "8x, I srq_handle")
QUERY_SRQ_RESP = Layout("ib_uverbs_query_srq_resp", "I max_wr, I max_sge, I srq_limit, 4x")
DESTROY_SRQ = Layout("ib_uverbs_destroy_srq", "8x, I srq_handle")
DESTROY_SRQ_RESP = Layout("ib_uverbs_destroy_srq_resp", "I events_reported")
