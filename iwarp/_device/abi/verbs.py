"""The numbers of libibverbs' infiniband/verbs.h.

Most are plain integers in a class, since an enum's members are slow to fetch and to combine.
"""

from enum import IntEnum

QPT_RC = 2


class Access:
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    MW_BIND = 16
    ZERO_BASED = 32
    ON_DEMAND = 64
    HUGETLB = 128


OPTIONAL_ACCESS = 0x3FF << 20  # a device may ignore these


def rights(access: int) -> dict[str, bool]:
    """As the endpoint takes them."""
    return {
        "remote_read": bool(access & Access.REMOTE_READ),
        "remote_write": bool(access & Access.REMOTE_WRITE),
        "remote_atomic": bool(access & Access.REMOTE_ATOMIC),
    }


class Wr:
    RDMA_WRITE = 0
    RDMA_WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    RDMA_READ = 4
    ATOMIC_CMP_AND_SWP = 5
    ATOMIC_FETCH_AND_ADD = 6
    LOCAL_INV = 7
    BIND_MW = 8
    SEND_WITH_INV = 9


class SendFlag:
    FENCE = 1
    SIGNALED = 2
    SOLICITED = 4
    INLINE = 8


class Wc:
    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    BIND_MW = 5
    LOCAL_INV = 6
    RECV = 128
    RECV_RDMA_WITH_IMM = 129
    WITH_IMM = 2  # this and the next are flags
    WITH_INV = 8


class Status:
    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13


class State(IntEnum):
    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    ERR = 6


class Attr:
    STATE = 1 << 0
    CUR_STATE = 1 << 1
    EN_SQD_ASYNC_NOTIFY = 1 << 2
    ACCESS_FLAGS = 1 << 3
    PKEY_INDEX = 1 << 4
    PORT = 1 << 5
    QKEY = 1 << 6
    AV = 1 << 7
    PATH_MTU = 1 << 8
    TIMEOUT = 1 << 9
    RETRY_CNT = 1 << 10
    RNR_RETRY = 1 << 11
    RQ_PSN = 1 << 12
    MAX_QP_RD_ATOMIC = 1 << 13
    MIN_RNR_TIMER = 1 << 15
    SQ_PSN = 1 << 16
    MAX_DEST_RD_ATOMIC = 1 << 17
    CAP = 1 << 19
    DEST_QPN = 1 << 20


class AsyncEvent:
    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    SQ_DRAINED = 5
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
