"""`ibv_modify_qp`: which changes of state are allowed, and what each must come with."""

import errno
from typing import Any

from iwarp._device.abi import uverbs
from iwarp._device.abi.verbs import Attr, State
from iwarp._device.files import refusal, require
from iwarp._device.identity import PORT
from iwarp._device.verbs.direct_link import DirectLink
from iwarp._device.verbs.queue_pair import QueuePair

_FIELDS = {
    Attr.ACCESS_FLAGS: "qp_access_flags",
    Attr.PKEY_INDEX: "pkey_index",
    Attr.PORT: "port_num",
    Attr.AV: "dest",
    Attr.PATH_MTU: "path_mtu",
    Attr.TIMEOUT: "timeout",
    Attr.RETRY_CNT: "retry_cnt",
    Attr.RNR_RETRY: "rnr_retry",
    Attr.RQ_PSN: "rq_psn",
    Attr.MAX_QP_RD_ATOMIC: "max_rd_atomic",
    Attr.MIN_RNR_TIMER: "min_rnr_timer",
    Attr.SQ_PSN: "sq_psn",
    Attr.MAX_DEST_RD_ATOMIC: "max_dest_rd_atomic",
    Attr.DEST_QPN: "dest_qp_num",
}
_NEXT = {
    State.RESET: {State.INIT},
    State.INIT: {State.INIT, State.RTR},
    State.RTR: {State.RTS},
    State.RTS: {State.RTS, State.SQD},
    State.SQD: {State.RTS, State.SQD},
    State.ERR: set[State](),
}
_FOR_INIT = Attr.ACCESS_FLAGS | Attr.PKEY_INDEX | Attr.PORT
# With the connection manager, iWARP needs none of these.
_FOR_RTR = (
    Attr.AV
    | Attr.PATH_MTU
    | Attr.DEST_QPN
    | Attr.RQ_PSN
    | Attr.MAX_DEST_RD_ATOMIC
    | Attr.MIN_RNR_TIMER
)
_FOR_RTS = Attr.SQ_PSN | Attr.TIMEOUT | Attr.RETRY_CNT | Attr.RNR_RETRY | Attr.MAX_QP_RD_ATOMIC


def modify(qp: QueuePair, wanted: Any) -> None:
    mask, is_direct = wanted.attr_mask, isinstance(qp.link, DirectLink)
    require(not mask & Attr.STATE or wanted.qp_state in list(State))
    state = State(wanted.qp_state) if mask & Attr.STATE else qp.state
    if state is State.SQD and qp.state not in (State.RTS, State.SQD) and not is_direct:
        return  # `rdma_disconnect` asks for this, whatever has become of the connection
    require(state in {qp.state, State.RESET, State.ERR} | _NEXT[qp.state])
    given = {name: getattr(wanted, name) for bit, name in _FIELDS.items() if mask & bit}
    _check_values(qp, mask, given)
    step = qp.state, state
    becomes_direct = step == (State.INIT, State.RTR) and bool(mask & (Attr.AV | Attr.DEST_QPN))
    if mask & Attr.STATE and state is State.INIT and not qp.attributes:
        _require(qp, state, mask, _FOR_INIT)
    elif becomes_direct:
        require(not qp.link)
        _require(qp, state, mask, _FOR_RTR if qp.attributes else _FOR_INIT | _FOR_RTR)
    elif step == (State.RTR, State.RTS) and is_direct:
        _require(qp, state, mask, _FOR_RTS)
    qp.attributes |= given
    qp.reports_drain = bool(mask & Attr.EN_SQD_ASYNC_NOTIFY and wanted.en_sqd_async_notify)
    if becomes_direct:
        qp.link = DirectLink(qp)
    elif isinstance(qp.link, DirectLink):
        qp.link.follow_access_flags()
    if state is not qp.state:
        qp.enter(state)


def _check_values(qp: QueuePair, mask: int, given: dict[str, Any]) -> None:
    require(not mask & (Attr.CAP | Attr.QKEY))
    require(given.get("port_num", PORT) == PORT and not given.get("pkey_index"))
    require(given.get("max_rd_atomic", 0) <= qp.device.max_ord)
    require(given.get("max_dest_rd_atomic", 0) <= qp.device.max_ird)
    require(given.get("timeout", 0) < 32 and given.get("min_rnr_timer", 0) < 32)
    require(given.get("dest_qp_num", 0) < 1 << 24)
    if dest := given.get("dest"):
        path = uverbs.QP_DEST.unpack(dest)
        require(not (path.is_global and path.sgid_index))


def _require(qp: QueuePair, state: State, mask: int, needed: int) -> None:
    missing = [
        f"IBV_QP_{n}" for n, bit in vars(Attr).items() if n.isupper() and bit & needed & ~mask
    ]
    if missing:
        qp.say(f"it cannot move to {state.name} without {', '.join(missing)}")
        raise refusal(errno.EINVAL)
