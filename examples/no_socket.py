"""The protocol with no socket and no clock: two state machines, and octets carried by hand."""

from iwarp import mpa, rdmap


def carry(a: rdmap.Connection, b: rdmap.Connection) -> None:
    """Stands in for TCP until neither side has more to say."""
    while a.data_to_send() or b.data_to_send():
        for sender, receiver, arrow in ((a, b, "->"), (b, a, "<-")):
            if data := bytes(sender.data_to_send()):
                print(arrow, data.hex(" ", -4))
                sender.sent(len(data))
                receiver.receive_data(data, now=0)


def main() -> None:
    initiator, responder = rdmap.Connection(), rdmap.Connection()
    initiator.initiate(mpa.Offer(rtr="write"), now=0)
    carry(initiator, responder)
    if isinstance(responder.events.popleft(), rdmap.Requested):
        responder.accept(mpa.Offer(), now=0)
    carry(initiator, responder)

    region = responder.register(bytearray(b"........"), remote_read=True, remote_write=True)
    initiator.post(rdmap.Write(b"RDMA", region.remote[2:]))
    initiator.post(rdmap.Read(region.remote))
    carry(initiator, responder)
    for event in initiator.events:
        if isinstance(event, rdmap.Read):
            print("read:", event.data.decode())


if __name__ == "__main__":
    main()
