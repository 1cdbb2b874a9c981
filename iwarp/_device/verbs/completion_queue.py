"""A completion queue: we fill its ring, and the program polls that with no system call."""

from iwarp._device.abi import uverbs
from iwarp._device.abi.verbs import AsyncEvent
from iwarp._device.files import require
from iwarp._device.identity import MAX_CQE, PORT
from iwarp._device.verbs.context import Context, Resource, name_of
from iwarp._device.verbs.events import EventPipe
from iwarp._device.verbs.ring import Ring

_UNARMED, _SOLICITED, _ANY = range(3)
_pack = uverbs.WC.struct.pack


class CompletionQueue(Resource):
    def __init__(
        self, context: Context, user_handle: int, entries: int, channel: EventPipe | None
    ) -> None:
        require(0 < entries <= MAX_CQE)
        self.ring = Ring(entries, uverbs.WC.size)
        super().__init__(context)
        self.user_handle, self._channel = user_handle, channel
        self._armed, self._has_overrun = _UNARMED, False

    def arm(self, *, solicited_only: bool) -> None:
        self._armed = max(self._armed, _SOLICITED if solicited_only else _ANY)

    def add(
        self,
        wr_id: int,
        status: int,
        opcode: int,
        qp_num: int,
        length: int = 0,
        imm_data: int = 0,
        flags: int = 0,
        solicited: bool = False,
    ) -> None:
        if not self.ring.produce(
            _pack(wr_id, status, opcode, length, imm_data, qp_num, flags, PORT)
        ):
            self._overrun()
        elif self._armed == _ANY or (self._armed and (solicited or status)):
            self._armed = _UNARMED
            if self._channel:
                self._channel.put(name_of(self.user_handle))

    def _overrun(self) -> None:
        if not self._has_overrun:
            self._has_overrun = True
            self.context.report(self.user_handle, AsyncEvent.CQ_ERR)
            self.context.device.say(
                f"a completion queue of {self.ring.capacity} entries has overrun, so the program"
                " gets IBV_EVENT_CQ_ERR, and loses completions"
            )

    def resize(self, entries: int) -> None:
        unread = self.ring.unread()
        require(max(unread, 1) <= entries <= MAX_CQE)
        old, self.ring = self.ring, Ring(entries, uverbs.WC.size)
        self.ring.fill(old.entries(-unread, unread), as_consumer=False)
        old.close()

    def events_reported(self) -> int:
        return self._channel.forget(name_of(self.user_handle)) if self._channel else 0

    def destroy(self) -> None:
        self.ring.close()
        super().destroy()
