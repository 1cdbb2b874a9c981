"""A stream whose data path moves on between its looks, as the C engine's does on its own thread."""

from unittest import mock

import pytest

from iwarp.mpa import Offer
from iwarp.mpa._negotiation import make_reply, make_request, read_reply
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._stream import Stream


@pytest.mark.parametrize("heard", [False, True])
def test_a_close_asks_for_an_answer_only_if_none_has_come(heard):
    request = make_request(offer := Offer(rtr="write"))
    negotiated = read_reply(request, make_reply(request, offer)[0], offer)
    path = mock.Mock(halt=None, heard=False, idle=True, spoken=True)
    stream = Stream(path, negotiated)
    stream.initiate(0, echoed=True, lost_rtr=False)
    path.heard = heard
    stream.close()
    asked = mock.call(Opcode.READ_REQUEST) in path.post_empty.call_args_list
    assert (asked, stream.finished_sending) == (not heard, heard)
