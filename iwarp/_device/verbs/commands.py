"""/dev/infiniband/uverbs0: each command is unpacked, done and answered."""

import errno
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from iwarp._device import identity
from iwarp._device.abi import rxe, uverbs
from iwarp._device.abi.uverbs import EXTENDED, Command
from iwarp._device.abi.verbs import QPT_RC, State
from iwarp._device.device import Device
from iwarp._device.files import Call, File, Reply, require
from iwarp._device.process import Process
from iwarp._device.verbs import queries, region
from iwarp._device.verbs.completion_queue import CompletionQueue
from iwarp._device.verbs.context import Context
from iwarp._device.verbs.domain import Domain, Extent
from iwarp._device.verbs.events import EventPipe
from iwarp._device.verbs.modify import modify
from iwarp._device.verbs.queue_pair import QueuePair
from iwarp._device.verbs.receive_queue import SharedReceiveQueue
from iwarp._device.verbs.region import Region
from iwarp._device.verbs.window import Window

_REREG_TRANSLATION, _REREG_PD, _REREG_ACCESS = 1, 2, 4
_SRQ_MAX_WR, _SRQ_LIMIT = 1, 2
_DATAGRAMS = "datagrams or unreliable queue pairs"
_LACKS: dict[int, str] = {
    Command.CREATE_AH: _DATAGRAMS,
    Command.ATTACH_MCAST: "multicast",
    Command.DETACH_MCAST: "multicast",
}


class Uverbs(File):
    """A command's method has its name, after `_`, or after `_ex_` for the extended form."""

    def __init__(
        self, sock: socket.socket, on_close: Callable[[File], None], device: Device
    ) -> None:
        super().__init__(sock, on_close)
        self._device, self._context = device, Context(device)

    def write(self, call: Call) -> None:
        self.answer(call, lambda: self._execute(call))

    def _execute(self, call: Call) -> Reply:
        header, body = uverbs.HEADER.unpack(call.data), call.data[uverbs.HEADER.size :]
        number, prefix, room = header.command & ~EXTENDED, "_", 4 * header.out_words
        address = int.from_bytes(body[:8], sys.byteorder)
        if header.command & EXTENDED:
            room = 8 * (header.out_words + uverbs.EX_HEADER.unpack(body).provider_out_words)
            prefix, body = "_ex_", body[uverbs.EX_HEADER.size :]
        name = Command(number).name.lower() if number in list(Command) else "unknown"
        if not (method := getattr(self, prefix + name, None)):
            raise self._device.lacks(_LACKS.get(number, f"uverbs command {header.command:#x}"))
        if name.startswith(("alloc", "create", "reg")):
            self._context.check_room()
        result = method(body, call.process) or b""
        reply = result if isinstance(result, Reply) else Reply(result)
        return Reply(reply.response[:room], address, reply.fd)

    def map(self, offset: int) -> Reply:
        return Reply(fd=self._context.fd_of_ring(offset))

    def ring(self, doorbell: bytes) -> None:
        with suppress(OSError, struct.error):  # nobody waits to be told that it names nothing
            [handle] = uverbs.POST_SEND.struct.unpack_from(doorbell, uverbs.HEADER.size)
            self._context.find(QueuePair, handle).ring_doorbell()

    def release(self) -> None:
        self._context.close()

    # The device

    def _get_context(self, body: bytes, process: Process) -> Reply:
        require(not self._context.async_events)
        self._context.async_events = pipe = EventPipe(uverbs.ASYNC_EVENT.size, lambda pipe: None)
        return Reply(uverbs.GET_CONTEXT_RESP.pack(num_comp_vectors=1), fd=pipe.programs_end)

    def _query_device(self, body: bytes, process: Process) -> bytes:
        return queries.device(self._device)

    def _ex_query_device(self, body: bytes, process: Process) -> bytes:
        return queries.device_ex(self._device)

    def _query_port(self, body: bytes, process: Process) -> bytes:
        require(uverbs.QUERY_PORT.unpack(body).port_num == identity.PORT)
        return queries.port()

    # Domains, regions and windows

    def _alloc_pd(self, body: bytes, process: Process) -> bytes:
        return uverbs.ALLOC_PD_RESP.pack(pd_handle=Domain(self._context).handle)

    def _dealloc_pd(self, body: bytes, process: Process) -> None:
        self._context.destroy(Domain, uverbs.DEALLOC_PD.unpack(body).pd_handle)

    def _reg_mr(self, body: bytes, process: Process) -> bytes:
        wanted = uverbs.REG_MR.unpack(body)
        domain = self._context.find(Domain, wanted.pd_handle)
        extent = Extent(process, wanted.start, wanted.hca_va, wanted.length, wanted.access_flags)
        region.check(extent, self._device)
        mr = Region(domain, extent)
        return uverbs.REG_MR_RESP.pack(mr_handle=mr.handle, lkey=mr.key, rkey=mr.key)

    def _rereg_mr(self, body: bytes, process: Process) -> bytes:
        wanted = uverbs.REREG_MR.unpack(body)
        mr = self._context.find(Region, wanted.mr_handle)
        domain, extent = mr.domain, mr.extent
        if wanted.flags & _REREG_TRANSLATION:
            extent = Extent(process, wanted.start, wanted.hca_va, wanted.length, extent.access)
        if wanted.flags & _REREG_PD:
            domain = self._context.find(Domain, wanted.pd_handle)
        if wanted.flags & _REREG_ACCESS:
            extent = extent._replace(access=wanted.access_flags)
        region.check(extent, self._device)
        mr.change(domain, extent)
        return uverbs.REREG_MR_RESP.pack(lkey=mr.key, rkey=mr.key)

    def _dereg_mr(self, body: bytes, process: Process) -> None:
        handle = uverbs.DEREG_MR.unpack(body).mr_handle
        self._context.find(Region, handle).check_unbound()
        self._context.destroy(Region, handle)

    def _alloc_mw(self, body: bytes, process: Process) -> bytes:
        wanted = uverbs.ALLOC_MW.unpack(body)
        require(wanted.mw_type in (1, 2))
        window = Window(self._context.find(Domain, wanted.pd_handle), wanted.mw_type)
        return uverbs.ALLOC_MW_RESP.pack(mw_handle=window.handle, rkey=window.key)

    def _dealloc_mw(self, body: bytes, process: Process) -> None:
        self._context.destroy(Window, uverbs.DEALLOC_MW.unpack(body).mw_handle)

    # Completion queues

    def _create_comp_channel(self, body: bytes, process: Process) -> Reply:
        channels = self._context.channels
        pipe = EventPipe(uverbs.COMP_EVENT.size, lambda pipe: channels.pop(pipe.inode))
        channels[pipe.inode] = pipe
        return Reply(uverbs.CREATE_COMP_CHANNEL_RESP.pack(), fd=pipe.programs_end)

    def _new_cq(self, wanted: Any, process: Process) -> tuple[bytes, bytes]:
        require(not wanted.comp_vector)
        channel = None
        if wanted.comp_channel >= 0:
            channel = self._context.channels.get(process.inode_of(wanted.comp_channel))
            require(channel, errno.EBADF)
        cq = CompletionQueue(self._context, wanted.user_handle, wanted.cqe, channel)
        base = uverbs.CREATE_CQ_RESP.pack(cq_handle=cq.handle, cqe=cq.ring.capacity)
        return base, self._context.offer(cq.ring)

    def _create_cq(self, body: bytes, process: Process) -> bytes:
        return b"".join(self._new_cq(uverbs.CREATE_CQ.unpack(body), process))

    def _ex_create_cq(self, body: bytes, process: Process) -> bytes:
        wanted, layout = uverbs.EX_CREATE_CQ.unpack(body), uverbs.EX_CREATE_CQ_RESP
        if wanted.flags:
            raise self._device.lacks("timestamps or other flags for completion queues")
        base, ring = self._new_cq(wanted, process)
        return layout.pack(base=base, response_length=layout.size) + ring

    def _resize_cq(self, body: bytes, process: Process) -> bytes:
        wanted = uverbs.RESIZE_CQ.unpack(body)
        cq = self._context.find(CompletionQueue, wanted.cq_handle)
        cq.resize(wanted.cqe)
        return uverbs.RESIZE_CQ_RESP.pack(cqe=cq.ring.capacity) + self._context.offer(cq.ring)

    def _req_notify_cq(self, body: bytes, process: Process) -> None:
        wanted = uverbs.REQ_NOTIFY_CQ.unpack(body)
        cq = self._context.find(CompletionQueue, wanted.cq_handle)
        cq.arm(solicited_only=bool(wanted.solicited_only))

    def _destroy_cq(self, body: bytes, process: Process) -> bytes:
        cq = self._context.destroy(CompletionQueue, uverbs.DESTROY_CQ.unpack(body).cq_handle)
        return uverbs.DESTROY_CQ_RESP.pack(
            comp_events_reported=cq.events_reported(),
            async_events_reported=self._context.events_reported(cq.user_handle),
        )

    # Queue pairs

    def _new_qp(self, wanted: Any) -> tuple[bytes, bytes]:
        if wanted.qp_type != QPT_RC:
            raise self._device.lacks(_DATAGRAMS)
        find, offer = self._context.find, self._context.offer
        cqs = (
            find(CompletionQueue, wanted.send_cq_handle),
            find(CompletionQueue, wanted.recv_cq_handle),
        )
        srq = find(SharedReceiveQueue, wanted.srq_handle) if wanted.is_srq else None
        qp = QueuePair(find(Domain, wanted.pd_handle), wanted, cqs, srq)
        base = uverbs.CREATE_QP_RESP.pack(qp_handle=qp.handle, qpn=qp.number, **qp.capacities)
        return base, offer(qp.rq.ring if qp.rq else None) + offer(qp.requester.ring)

    def _create_qp(self, body: bytes, process: Process) -> bytes:
        return b"".join(self._new_qp(uverbs.CREATE_QP.unpack(body)))

    def _ex_create_qp(self, body: bytes, process: Process) -> bytes:
        wanted, layout = uverbs.EX_CREATE_QP.unpack(body), uverbs.EX_CREATE_QP_RESP
        if wanted.comp_mask or wanted.create_flags:
            raise self._device.lacks("flags for creating queue pairs")
        base, rings = self._new_qp(wanted)
        return layout.pack(base=base, response_length=layout.size) + rings

    def _modify_qp(self, body: bytes, process: Process) -> None:
        wanted = uverbs.MODIFY_QP.unpack(body)
        modify(self._context.find(QueuePair, wanted.qp_handle), wanted)

    def _query_qp(self, body: bytes, process: Process) -> bytes:
        qp = self._context.find(QueuePair, uverbs.QUERY_QP.unpack(body).qp_handle)
        return uverbs.QUERY_QP_RESP.pack(
            qp_state=qp.state,
            cur_qp_state=qp.state,
            sq_draining=qp.state is State.SQD and not qp.requester.is_idle,
            sq_sig_all=qp.signals_all,
            **qp.capacities,
            **qp.attributes,
        )

    def _destroy_qp(self, body: bytes, process: Process) -> bytes:
        qp = self._context.destroy(QueuePair, uverbs.DESTROY_QP.unpack(body).qp_handle)
        reported = self._context.events_reported(qp.user_handle)
        return uverbs.DESTROY_QP_RESP.pack(events_reported=reported)

    # Shared receive queues

    def _create_srq(self, body: bytes, process: Process) -> bytes:
        wanted = uverbs.CREATE_SRQ.unpack(body)
        domain = self._context.find(Domain, wanted.pd_handle)
        srq = SharedReceiveQueue(domain, wanted.user_handle, wanted.max_wr, wanted.max_sge)
        ring, max_sge = srq.queue.ring, srq.queue.max_sge
        base = uverbs.CREATE_SRQ_RESP.pack(
            srq_handle=srq.handle, max_wr=ring.capacity, max_sge=max_sge
        )
        return base + self._context.offer(ring)

    def _modify_srq(self, body: bytes, process: Process) -> None:
        wanted = uverbs.MODIFY_SRQ.unpack(body)
        srq = self._context.find(SharedReceiveQueue, wanted.srq_handle)
        if wanted.attr_mask & _SRQ_MAX_WR:
            srq.queue.resize(wanted.max_wr)
            address = rxe.MODIFY_SRQ.unpack(body, uverbs.MODIFY_SRQ.size).mmap_info_addr
            process.write(address, self._context.offer(srq.queue.ring))
        if wanted.attr_mask & _SRQ_LIMIT:
            require(wanted.srq_limit <= srq.queue.ring.capacity)
            srq.limit = wanted.srq_limit

    def _query_srq(self, body: bytes, process: Process) -> bytes:
        srq = self._context.find(SharedReceiveQueue, uverbs.QUERY_SRQ.unpack(body).srq_handle)
        return uverbs.QUERY_SRQ_RESP.pack(
            max_wr=srq.queue.ring.capacity, max_sge=srq.queue.max_sge, srq_limit=srq.limit
        )

    def _destroy_srq(self, body: bytes, process: Process) -> bytes:
        srq = self._context.destroy(SharedReceiveQueue, uverbs.DESTROY_SRQ.unpack(body).srq_handle)
        reported = self._context.events_reported(srq.user_handle)
        return uverbs.DESTROY_SRQ_RESP.pack(events_reported=reported)
