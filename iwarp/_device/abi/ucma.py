"""The commands of /dev/infiniband/rdma_cm, from Linux's rdma/rdma_user_cm.h."""

import socket
import struct
import sys
from enum import IntEnum
from typing import Any

from iwarp._device.abi.layout import Layout

ABI_VERSION = 4
PS_IB, PS_TCP = 0x013F, 0x0106
OPTION_ID, OPTION_ID_AFONLY, OPTION_ID_ACK_TIMEOUT = 0, 2, 3
MAX_PRIVATE_DATA = 255  # its length is one octet


class Command(IntEnum):
    CREATE_ID = 0
    DESTROY_ID = 1
    BIND_IP = 2
    RESOLVE_IP = 3
    RESOLVE_ROUTE = 4
    QUERY_ROUTE = 5
    CONNECT = 6
    LISTEN = 7
    ACCEPT = 8
    REJECT = 9
    DISCONNECT = 10
    INIT_QP_ATTR = 11
    GET_EVENT = 12
    SET_OPTION = 14
    NOTIFY = 15
    JOIN_IP_MCAST = 16
    LEAVE_MCAST = 17
    MIGRATE_ID = 18
    JOIN_MCAST = 22


class CmEvent(IntEnum):
    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    CONNECT_REQUEST = 4
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10


HEADER = Layout("rdma_ucm_cmd_hdr", "I cmd, 2x, H out")
CREATE_ID = Layout("rdma_ucm_create_id", "Q uid, Q response, H ps, B qp_type")
CREATE_ID_RESP = Layout("rdma_ucm_create_id_resp", "I id")
DESTROY_ID = Layout("rdma_ucm_destroy_id", "Q response, I id")
DESTROY_ID_RESP = Layout("rdma_ucm_destroy_id_resp", "I events_reported")
BIND_IP = Layout("rdma_ucm_bind_ip", "8x, 28s addr, I id")
RESOLVE_IP = Layout("rdma_ucm_resolve_ip", "28s src_addr, 28s dst_addr, I id")
RESOLVE_ROUTE = Layout("rdma_ucm_resolve_route", "I id")
QUERY = Layout("rdma_ucm_query", "Q response, I id")
QUERY_ROUTE_RESP = Layout(
    "rdma_ucm_query_route_resp",
    "8s node_guid, 128s ib_route, 28s src_addr, 28s dst_addr, 4x, B port_num, 3x",
)
PATH = Layout("ib_user_path_rec", "16s dgid, 16s sgid, 20x, H pkey")
CONN_PARAM = Layout(
    "rdma_ucm_conn_param",
    """I qp_num, 4x, 256s private_data, B private_data_len, x, B responder_resources,
    B initiator_depth, 3x, B valid""",
)
CONNECT = Layout("rdma_ucm_connect", "272s conn_param, I id")
LISTEN = Layout("rdma_ucm_listen", "I id, i backlog")
ACCEPT = Layout("rdma_ucm_accept", "Q uid, 272s conn_param, I id")
REJECT = Layout("rdma_ucm_reject", "I id, B private_data_len, 3x, 256s private_data")
DISCONNECT = Layout("rdma_ucm_disconnect", "I id")
INIT_QP_ATTR = Layout("rdma_ucm_init_qp_attr", "Q response, I id, I qp_state")
NOTIFY = Layout("rdma_ucm_notify", "I id")
GET_EVENT = Layout("rdma_ucm_get_event", "Q response")
EVENT_RESP = Layout("rdma_ucm_event_resp", "Q uid, I id, I event, i status, 272s param.conn")
SET_OPTION = Layout("rdma_ucm_set_option", "Q optval, I id, I level, I optname, I optlen")
MIGRATE_ID = Layout("rdma_ucm_migrate_id", "Q response, I id")
MIGRATE_RESP = Layout("rdma_ucm_migrate_resp", "I events_reported")


def unpack_address(sockaddr: bytes) -> tuple[Any, ...] | None:
    """Gives it the form that the module `socket` uses, or None if it is not an IP address."""
    family, port = int.from_bytes(sockaddr[:2], sys.byteorder), int.from_bytes(sockaddr[2:4])
    if family == socket.AF_INET:
        return socket.inet_ntop(family, sockaddr[4:8]), port
    if family == socket.AF_INET6:
        scope = int.from_bytes(sockaddr[24:28], sys.byteorder)
        return socket.inet_ntop(family, sockaddr[8:24]), port, 0, scope
    return None


def pack_address(address: tuple[Any, ...] | None) -> bytes:
    if not address:
        return b""
    host, port = address[0].partition("%")[0], address[1].to_bytes(2)
    if len(address) == 2:
        return struct.pack("=H2s4s", socket.AF_INET, port, socket.inet_pton(socket.AF_INET, host))
    packed = socket.inet_pton(socket.AF_INET6, host)
    return struct.pack("=H2s4x16sI", socket.AF_INET6, port, packed, address[3])
