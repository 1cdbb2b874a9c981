"""ESP as scapy's own IPsec encrypts it, and keys as people write them."""

import subprocess
import warnings

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from iwarp._cli.text_files import read_text
from iwarp.capture._net import keys as _keys
from tests import wire
from tests.capture.packets import Result, Talk, ethernet, ip, pcap
from tests.capture.test_files import V4, V6, check
from tests.programs import require

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it names ciphers that cryptography has deprecated
    from scapy.layers.inet import IP, UDP
    from scapy.layers.inet6 import IPv6
    from scapy.layers.ipsec import ESP, SecurityAssociation

KEY = bytes(range(20))
HEX = KEY.hex()
SHA1 = {"auth_algo": "HMAC-SHA1-96", "auth_key": b"k"}
SHA256 = {"auth_algo": "SHA2-256-128", "auth_key": b"k"}


def encrypted(segments=V4, algorithm="AES-GCM", key=KEY, **options):
    association = SecurityAssociation(ESP, 0x1001, crypt_algo=algorithm, crypt_key=key, **options)
    network = IPv6 if segments is V6 else IP
    return [ethernet(bytes(association.encrypt(network(each.ip())))) for each in segments]


@pytest.mark.parametrize(
    ("name", "algorithm", "size", "options"),
    [
        ("aes-gcm", "AES-GCM", 20, {}),
        ("aes-gcm", "AES-GCM", 36, {"crypt_icv_size": 8}),
        ("aes-gcm", "AES-GCM", 20, {"esn_en": True}),
        ("aes-gcm", "AES-GCM", 20, {"tunnel_header": IP(src="10.0.0.1", dst="10.0.0.2")}),
        ("aes-cbc", "AES-CBC", 16, SHA1),
        ("aes-cbc", "AES-CBC", 32, SHA256),
        ("aes-ctr", "AES-CTR", 20, SHA1),
        ("chacha20-poly1305", "CHACHA20-POLY1305", 36, {}),
        ("null", "NULL", 0, SHA256),
    ],
)
@pytest.mark.parametrize("segments", [V4, V6], ids=["v4", "v6"])
def test_algorithms(name, algorithm, size, options, segments):
    key = bytes(range(size))
    frames = encrypted(segments, algorithm, key or None, **options)
    check(frames, esp_keys=[f"7:{HEX}", f"0x1001:{name}:{key.hex()}"])


def test_esp_in_udp():
    wrapper = IP(src="10.0.0.1", dst="10.0.0.2") / UDP(sport=4500, dport=4500)
    tunnelled = encrypted(tunnel_header=IP(src="10.0.0.1", dst="10.0.0.2"))
    check([ethernet(bytes(wrapper / each[34:])) for each in tunnelled], esp_keys=f"*:{HEX}")


def test_no_key_or_a_wrong_one():
    assert Result(encrypted()).finding.rule == "esp-no-key"
    failed = Result(encrypted(), esp_keys=f"0x1001:{'00' * 20}").finding
    assert (failed.rule, "SPI 0x1001 (10 in all)" in failed.text) == ("esp-failed", True)


XFRM = f"""src 192.0.2.1 dst 192.0.2.2
\tproto esp spi 0x00001001 reqid 1 mode transport
\treplay-window 0
\taead rfc4106(gcm(aes)) 0x{HEX} 128
\tsel src 0.0.0.0/0 dst 0.0.0.0/0
"""


@pytest.mark.parametrize(
    "text",
    [
        f"0x1001:{HEX}",
        f"4097 0x{HEX.upper()}",
        f"00001001\tAES_GCM\t{HEX}  # the first\r\n\r\n",
        f"# keys\nSPI;Algorithm;Key\n0x1001;aes-gcm-16;{HEX};;\n;;;\n",
        f'"0x1001","aes-gcm","{HEX}"',
        f"0X1001 = {KEY.hex(':')}",
        f"0x1001\u00a0{KEY.hex(' ', 4)}",
        XFRM,
        XFRM.replace("spi 0x00001001", "spi 0x00001001(4097)"),
        f"ip xfrm state add dst ::2 proto esp spi 0x1001 aead 'rfc4106(gcm(aes))' 0x{HEX} 128",
        f'"IPv4","*","*","0x00001001","AES-GCM with 16 octet ICV [RFC4106]","0x{HEX}","NULL",""',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_as_people_write_them(text, encoding, tmp_path):
    (path := tmp_path / "keys").write_bytes(text.encode(encoding))
    assert _keys.parse(read_text(str(path), max_mib=1)) == [(0x1001, "aes-gcm", KEY)]


def row(spi, cipher, key):
    return (
        f'"IPv4","*","*","{spi}","{cipher}","{key}","ANY 96 bit authentication [no checking]",""\n'
    )


TEXT, AES = b'a #key, "quoted"', "AES-CBC [RFC3602]"
TEXT_ROW = row("0x00001001", AES, r"a #key, \x22quoted\x22")
TRIPLE_DES = row("0x00002002", "TripleDES-CBC [RFC2451]", "0x" + "12" * 24)


def in_cbc(key):
    frames = []
    for each in V4:
        padding = bytes(range(1, 1 + -(len(each.tcp()) + 2) % 16))
        cipher = Cipher(algorithms.AES(key), modes.CBC(bytes(16))).encryptor()
        body = cipher.update(each.tcp() + padding + bytes([len(padding), 6]))
        esp = b"\0\0\x10\x01" + bytes(20) + body + b"\xff" * 12
        frames.append(ethernet(ip(each.source[0], each.sink[0], 50, esp)))
    return frames


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (TEXT, TEXT_ROW),
        (TEXT, TRIPLE_DES + row("0x3003", "NULL", "left over") + TEXT_ROW),
        (b"0123456789abcdef" * 2, row("4097", AES, "0123456789abcdef" * 2)),
    ],
)
def test_wiresharks_keys_are_read_as_tshark_reads_them(key, text, tmp_path):
    check(in_cbc(key), esp_keys=text)
    (tmp_path / "esp").write_bytes(pcap(in_cbc(key)))
    command = [require("tshark"), "-r", tmp_path / "esp", "-oesp.enable_encryption_decode:TRUE"]
    command += [f"-ouat:esp_sa:{each}" for each in text.splitlines()]
    lengths = subprocess.check_output([*command, "-Tfields", "-etcp.len"], text=True).split()
    assert lengths == [str(len(each.data)) for each in V4]


@pytest.mark.parametrize(
    "other", ["enc cbc(des3_ede) 0x1234", f"aead rfc4543(gcm(aes)) 0x{HEX} 128"]
)
def test_another_cipher_matters_only_to_the_packets_that_need_it(other):
    listing = f"proto esp spi 0x00002002 reqid 1\n\t{other}\n"
    check(encrypted(), esp_keys=listing + XFRM)
    swapped = listing.replace("2002", "1001") + XFRM.replace("1001", "2002")
    finding = Result(encrypted(), esp_keys=swapped).finding
    assert (finding.rule, "not one of aes-gcm" in finding.text) == ("esp-failed", True)


def test_a_text_key_in_a_command_of_ips():
    command = (
        "ip xfrm state add proto esp spi 0x1001 enc 'cbc(aes)' 'sixteen octets!!' mode transport"
    )
    check(in_cbc(b"sixteen octets!!"), esp_keys=command)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEX, "SPI:KEY"),
        (f"0x1001:{HEX[:32]}", "salt included, not 16"),
        (f"0x1001:{HEX[:-1]}", "hex digits"),
        (f"0x1001:{HEX[:-1]}g", "hex digits"),
        (f"0x1001:des:{HEX}", "not one of aes-gcm"),
        (f"1:{HEX}\nfirst:{HEX}", "line 2: the SPI"),
        (XFRM.replace(f"0x{HEX}", "<<Keys hidden>>"), "hidden"),
        (TRIPLE_DES, "not one of aes-gcm"),
        (TRIPLE_DES + row("1", AES, HEX), "line 2: .* not 40; a key without 0x is text"),
        ('"IPv4","*","*","0x1001"', "lacks"),
        ("# nothing", "no ESP key"),
    ],
)
def test_a_bad_key_is_named_and_never_quoted(text, words):
    with pytest.raises(ValueError, match=words) as raised:
        Result(b"", esp_keys=text)
    assert HEX[:16] not in str(raised.value)


def in_null_esp(segment, icv):
    """With a right TCP checksum, as a packet has before it is encrypted."""
    packet = IP(segment.ip())
    del packet["TCP"].chksum
    tcp = bytes(packet)[20:]
    padding = bytes(range(1, 1 + -(len(tcp) + 2) % 4))
    esp = b"\0\0\x10\x01" + bytes(4) + tcp + padding + bytes([len(padding), 6]) + icv
    return ethernet(ip(segment.source[0], segment.sink[0], 50, esp))


@pytest.mark.parametrize("unlucky", range(20))
def test_an_icv_that_looks_like_a_trailer_misleads_nowhere(unlucky):
    talk = Talk().start()
    for msn in range(1, 16):
        talk.send(0, wire.send(msn, b"data"))
    icvs = [b"\xff" * 16] * len(talk.segments)
    icvs[unlucky] = b"\xff\xff\0\6" + b"\xff" * 12
    frames = [in_null_esp(*pair) for pair in zip(talk.segments, icvs, strict=True)]
    result = Result(frames, esp_keys="0x1001:null")
    assert (result.ops, result.findings) == ({"send": 15}, [])


def test_an_spi_that_is_given_a_new_key():
    other = bytes(20)
    frames = encrypted(V4[:5]) + encrypted(V4[5:], key=other)
    check(frames, esp_keys=[f"0x1001:{HEX}", f"0x1001:{other.hex()}"])
