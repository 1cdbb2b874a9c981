"""Private data, rejection, and where siw's set-up has limits of its own."""

import pytest

import iwarp
from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.witness import Witness, digest, noise, pair

MARKERS = "Markers, which siw refuses"
REJECTION = "Rejection, with and without private data"


def assert_first_to_reach(witness, **options):
    """The witness takes one connection, so no earlier attempt can have reached it."""
    with iwarp.connect(*witness.address, **options) as conn:
        conn.send(b"hello", timeout=PATIENCE)
    report = witness.report()
    assert report["messages"] == digest(b"hello")
    assert bytes.fromhex(report["private_data"]) == options.get("private_data", b"")


@matrix.set_up("Private data both ways, from 0 to 251 octets")
@pytest.mark.parametrize(("ours", "theirs"), [(0, 251), (251, 0), (1, 2), (251, 251)])
@pytest.mark.parametrize("revision", [1, 2])
def test_private_data(siw, role, revision, ours, theirs):
    siw.configure(mpa_version=revision if role == "responder" else 2)
    ours, theirs = noise(ours, 1), noise(theirs, 2)
    options = {"private": theirs.hex(), "steps": ["await:1", "echo"]}
    conn, witness = pair(siw, role, options, revision=revision, private_data=ours)
    with conn:
        conn.send(b"hello", timeout=PATIENCE)
        assert conn.recv(PATIENCE).data == b"hello"
    assert (conn.negotiated.revision, conn.negotiated.private_data) == (revision, theirs)
    assert witness.report()["private_data"] == ours.hex()


reasons = pytest.mark.parametrize("reason", [b"", noise(200)], ids=["bare", "reasoned"])


@matrix.set_up(REJECTION, role="initiator")
@reasons
@pytest.mark.parametrize("revision", [1, 2])
def test_siws_application_rejects(siw, revision, reason):
    witness = Witness.listen(siw, reject=1, private=reason.hex())
    with pytest.raises(iwarp.Rejected) as caught:
        iwarp.connect(*witness.address, revision=revision, private_data=b"may I?")
    assert (caught.value.revision, caught.value.private_data) == (revision, reason)
    assert witness.report()["private_data"] == b"may I?".hex()


@matrix.set_up(REJECTION, role="responder")
@reasons
@pytest.mark.parametrize("revision", [1, 2])
def test_we_reject(siw, revision, reason):
    siw.configure(mpa_version=revision)
    with iwarp.listen(siw.host) as listener:
        witness = Witness.connect(siw, listener, private=b"may I?".hex())
        request = listener.next_request(PATIENCE)
        assert (request.revision, request.private_data) == (revision, b"may I?")
        request.reject(reason)
        report = witness.report()
    assert report["private_data"] == reason.hex()
    assert report["end"] == "REJECTED"


@matrix.set_up(MARKERS, role="initiator")
def test_siw_rejects_a_request_for_markers(siw):
    witness = Witness.listen(siw)
    with pytest.raises(iwarp.Rejected, match="markers, which Linux siw refuses"):
        iwarp.connect(*witness.address, markers=True)
    assert_first_to_reach(witness)


@matrix.set_up(MARKERS, role="responder")
def test_siw_hangs_up_on_a_reply_that_asks_for_markers(siw):
    with iwarp.listen(siw.host, markers=True) as listener:
        witness = Witness.connect(siw, listener)
        with listener.next_request(PATIENCE).accept() as conn, pytest.raises(iwarp.Closed):
            conn.recv(PATIENCE)
    assert witness.report()["end"] == "REJECTED"


@matrix.set_up("253 octets of private data, which need revision 1", role="initiator")
def test_253_octets_of_private_data_fail_with_no_fallback(siw):
    witness, data = Witness.listen(siw), noise(253)
    with pytest.raises(iwarp.ConnectionLost, match="likely cause is the 253 octets of private"):
        iwarp.connect(*witness.address, private_data=data)
    # A fallback would have got through.
    assert_first_to_reach(witness, private_data=data, revision=1)
