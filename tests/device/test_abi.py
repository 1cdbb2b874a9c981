"""Our layouts and numbers, against the headers of the kernel and of rdma-core."""

import subprocess

import pytest

from iwarp._device.abi import rxe, ucma, uverbs, verbs
from iwarp._device.abi.layout import Layout

KERNEL = "rdma/ib_user_verbs.h", "rdma/rdma_user_cm.h", "rdma/rdma_user_rxe.h"
# Something follows each of these, which is found by its size.
WHOLE = [
    *(uverbs.HEADER, uverbs.EX_HEADER, uverbs.ASYNC_EVENT, uverbs.COMP_EVENT, uverbs.WC),
    *(uverbs.QUERY_DEVICE_RESP, uverbs.QUERY_PORT_RESP, uverbs.QUERY_QP_RESP, uverbs.QP_ATTR),
    *(uverbs.CREATE_CQ_RESP, uverbs.EX_CREATE_CQ_RESP, uverbs.RESIZE_CQ_RESP, uverbs.QP_DEST),
    *(uverbs.CREATE_QP_RESP, uverbs.EX_CREATE_QP_RESP, uverbs.CREATE_SRQ_RESP, uverbs.MODIFY_SRQ),
    *(rxe.MMINFO, rxe.QUEUE, rxe.SGE, rxe.RECV_WQE, rxe.SEND_WQE, ucma.HEADER, ucma.CONN_PARAM),
]

pytestmark = pytest.mark.usefixtures("with_verbs")


def assert_in_c(headers, claims):
    lines = [f"#include <{header}>" for header in ("stddef.h", *headers)]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command = ["gcc", "-fsyntax-only", "-xc", "-"]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert claims


def numbers(holder):
    return {name: int(getattr(holder, name)) for name in dir(holder) if name.isupper()}.items()


@pytest.mark.parametrize("module", [uverbs, rxe, ucma])
def test_the_layouts(module):
    claims = []
    for layout in vars(module).values():
        if isinstance(layout, Layout):
            kind = f"struct {layout.name}"
            claims += [f"sizeof({kind}) {'==' if layout in WHOLE else '>='} {layout.size}"]
            claims += [f"offsetof({kind}, {path}) == {at}" for path, at in layout.offsets.items()]
    assert_in_c(KERNEL, claims)


def test_the_commands():
    claims = [f"IB_USER_VERBS_CMD_{name} == {value}" for name, value in numbers(uverbs.Command)]
    claims += [f"RDMA_USER_CM_CMD_{name} == {value}" for name, value in numbers(ucma.Command)]
    assert_in_c(KERNEL, claims)


def test_the_verbs_numbers():
    prefixes = {
        verbs.Access: "IBV_ACCESS",
        verbs.Wr: "IBV_WR",
        verbs.SendFlag: "IBV_SEND",
        verbs.Wc: "IBV_WC",
        verbs.Status: "IBV_WC",
        verbs.State: "IBV_QPS",
        verbs.Attr: "IBV_QP",
        verbs.AsyncEvent: "IBV_EVENT",
        ucma.CmEvent: "RDMA_CM_EVENT",
    }
    claims = [
        f"{its}_{n} == {value}" for kind, its in prefixes.items() for n, value in numbers(kind)
    ]
    assert_in_c(["rdma/rdma_cma.h"], claims)
