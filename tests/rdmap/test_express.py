"""The express lane, driven by hand: it must leave the connection as the usual way would."""

from iwarp import rdmap
from tests import wire
from tests.rdmap.harness import established


def test_a_send_that_tcp_took_in_part_is_finished_before_the_next():
    machine = established()
    express = machine.conn._express
    fpdu = express.wrap(b"first")
    rest = express.sent(fpdu, 7)
    assert (rest.done, express.wrap(b"too soon")) == (False, None)
    machine.post(rdmap.Send(b"second"))
    assert fpdu[:7] + machine.output() == wire.stream(
        [wire.send(1, b"first"), wire.send(2, b"second")]
    )
    assert rest.done
    assert machine.conn.counters.messages_sent["send"] == 2


def test_nothing_is_unwrapped_in_the_middle_of_a_send():
    machine = established()
    machine.feed(wire.send(1, b"begun", last=False))
    again = wire.fpdu(wire.send(1, b"anew"))
    assert machine.conn._express.unwrap(again, len(again), 100) == (0, [], 0)


def test_an_unfinished_fpdu_is_given_back_and_counted_once():
    machine, fpdu, buffer = established(), wire.fpdu(wire.send(1, b"whole")), bytearray(100)
    before = machine.conn.counters.bytes_received
    machine.raw(fpdu[:9])
    machine.conn._give_back(memoryview(buffer))
    buffer[9 : len(fpdu)] = fpdu[9:]
    assert machine.conn._express.unwrap(buffer, len(fpdu), 100) == (len(fpdu), [b"whole"], 5)
    assert machine.conn.counters.bytes_received == before + len(fpdu)
    machine.feed(wire.send(2, b"next"))
    assert [each.data for each in machine.events()] == [b"next"]
