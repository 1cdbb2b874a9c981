"""The rings that rdma-core's rxe provider shares with its driver, from rdma/rdma_user_rxe.h."""

from iwarp._device.abi.layout import Layout

ABI_VERSION = 2

MMINFO = Layout("mminfo", "Q offset, I size, 4x")
MODIFY_SRQ = Layout("rxe_modify_srq_cmd", "Q mmap_info_addr")
QUEUE = Layout(
    "rxe_queue_buf",
    "I log2_elem_size, I index_mask, 120x, I producer_index, 124x, I consumer_index, 124x",
)
SGE = Layout("rxe_sge", "Q addr, I length, I lkey")
RECV_WQE = Layout("rxe_recv_wqe", "Q wr_id, 20x, I dma.num_sge, 8x")
SEND_WQE = Layout(
    "rxe_send_wqe",
    """Q wr.wr_id, 4x, I wr.opcode, I wr.send_flags, I wr.ex.imm_data, Q wr.wr.rdma.remote_addr,
    I wr.wr.rdma.rkey, 148x, I dma.length, 8x, I dma.num_sge, 8x""",
)
# Two other views of a send WQE
ATOMIC_WQE = Layout(
    "rxe_send_wqe",
    "32x, Q wr.wr.atomic.compare_add, Q wr.wr.atomic.swap, I wr.wr.atomic.rkey",
)
BIND_WQE = Layout(
    "rxe_send_wqe",
    """24x, Q wr.wr.mw.addr, Q wr.wr.mw.length, I wr.wr.mw.mr_lkey, I wr.wr.mw.mw_rkey,
    I wr.wr.mw.rkey, I wr.wr.mw.access""",
)
