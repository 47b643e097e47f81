"""The DHCP server's answers, and the options of a lease."""

import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.dhcp import lease, server
from ovn_metadata.dhcp.server import ACK, DISCOVER, NAK, OFFER, REQUEST, option, parse_options
from ovn_metadata.store.instance import Nic, Route

ip = socket.inet_aton
OURS, OTHER, NONE, US = map(ip, ["10.0.0.5", "10.0.0.6", "0.0.0.0", "169.254.169.254"])
MAC = bytes.fromhex("525400000001").ljust(16, b"\0")
SETTINGS = option(1, ip("255.255.255.0"))
quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def request(kind, current=NONE, more=b"", start=b"\1\1\6\0"):
    header = start + b"XID!" + b"\0\0\x80\0" + current + bytes(12) + MAC + bytes(192)
    return header + bytes([99, 130, 83, 99]) + option(53, kind) + more + b"\xff"


def options_of(**fields):
    return parse_options(lease.of(Nic(**{"addresses": ("10.0.0.5/24",), **fields})).options)


def routes_of(**fields):
    data, routes = options_of(**fields)[121], []
    while data:
        size = (data[0] + 7) // 8
        to, via = data[1 : 1 + size].ljust(4, b"\0"), data[1 + size : 5 + size]
        routes.append(f"{socket.inet_ntoa(to)}/{data[0]} {socket.inet_ntoa(via)}")
        data = data[5 + size :]
    return routes


@pytest.mark.parametrize(
    ("asked", "kind", "current", "given"),
    [
        (request(DISCOVER), OFFER, NONE, OURS),
        (request(DISCOVER, more=option(50, OTHER)), OFFER, NONE, OURS),
        (request(REQUEST, more=option(50, OURS) + option(54, US)), ACK, NONE, OURS),
        (request(REQUEST, more=option(50, OURS)), ACK, NONE, OURS),  # after a reboot
        (request(REQUEST, OURS), ACK, OURS, OURS),  # a renewal
        (request(REQUEST, more=option(50, OTHER)), NAK, NONE, NONE),
        (request(REQUEST, OTHER), NAK, NONE, NONE),
    ],
)
def test_each_step_of_a_client_is_answered_as_rfc_2131_says(asked, kind, current, given):
    said, reply = server.answer(asked, OURS, SETTINGS)
    options = parse_options(reply[240:])
    assert reply[:44] == b"\2\1\6\0XID!\0\0\x80\0" + current + given + bytes(8) + MAC
    assert (said, options[53], options[54]) == (kind, kind, US)
    assert options.keys() == ({53, 54} if kind == NAK else {1, 51, 53, 54, 58, 59})


def test_a_lease_outlasts_a_day_after_its_first_renewal_has_failed():
    options = parse_options(server.answer(request(DISCOVER), OURS, b"")[1][240:])
    renewal, rebinding, end = (struct.unpack("!I", options[code])[0] for code in (58, 59, 51))
    assert renewal < rebinding < end / 2 and end / 2 > 86400  # some clients renew at the half


@pytest.mark.parametrize(
    "asked",
    [
        request(REQUEST, more=option(50, OURS) + option(54, OTHER)),  # it chose another server
        request(b"\7", OURS),  # a release
        request(b""),  # BOOTP
        request(DISCOVER, start=b"\2\1\6\0"),
        request(DISCOVER)[:-1] + b"\x0c\x09abc",
        request(DISCOVER)[:239],
        request(DISCOVER).ljust(server.MAX_DATAGRAM + 1, b"\0"),
    ],
)
def test_anything_else_gets_no_answer(asked):
    assert server.answer(asked, OURS, SETTINGS) is None


@quick
@given(st.dictionaries(st.integers(1, 254), st.binary(min_size=1, max_size=600), max_size=4))
def test_options_of_any_length_are_read_as_they_were_written(options):
    encoded = b"\0".join(option(code, value) for code, value in options.items())
    assert parse_options(encoded + b"\xff\1") == options


LARGEST = lease.of(
    Nic(
        addresses=("10.0.0.5/24",),
        gateway=("10.0.0.1",),
        routes=tuple(Route(f"10.9.0.{n}/32", f"10.8.0.{n}") for n in range(200)),
        dns=tuple(f"10.7.0.{n}" for n in range(200)),
        search=tuple(f"{n}.example.org" for n in range(200)),
        mtu=9000,
    )
).options


@quick
@given(
    st.sampled_from([DISCOVER, REQUEST]),
    st.lists(st.tuples(st.sampled_from([50, 52, 53, 54, 61]), st.binary(max_size=700)), max_size=3),
    st.binary(max_size=40),
    st.integers(0, 1500),
)
def test_whatever_a_guest_sends_it_gets_one_frame_at_most_and_no_other_address(
    kind, options, noise, at
):
    asked = request(kind, OURS, b"".join(option(*each) for each in options))
    for data in (asked, asked[:at], asked[:at] + noise + asked[at + len(noise) :]):
        if answer := server.answer(data, OURS, LARGEST):
            reply = answer[1]
            assert len(reply) <= server.MAX_DATAGRAM
            assert {reply[12:16], reply[16:20]} <= {OURS, NONE}
            assert parse_options(reply[240:])[53] == answer[0]


def test_the_longest_client_id_is_echoed_beside_the_largest_lease():
    _, reply = server.answer(request(DISCOVER, more=option(61, b"x" * 255)), OURS, LARGEST)
    assert len(reply) <= server.MAX_DATAGRAM and parse_options(reply[240:])[61] == b"x" * 255


@pytest.mark.parametrize(
    "addresses", [(), ("10.0.0.5",), ("fd00::5/64",), ("10.0.0.5/24", "10.0.0.6")]
)
def test_only_a_nic_that_is_told_to_use_no_dhcp_has_a_lease(addresses):
    assert lease.of(Nic(addresses=addresses)) is None


def test_a_lease_has_the_ipv4_settings_of_its_nic():
    options = options_of(
        gateway=("fd00::1", "10.0.0.1"), dns=("fd00::53", "1.1.1.1"), search=("a.bc", "d"), mtu=1400
    )
    del options[121]
    assert options == {
        1: ip("255.255.255.0"),
        3: ip("10.0.0.1"),
        6: ip("1.1.1.1"),
        26: b"\x05\x78",
        119: b"\1a\2bc\0\1d\0",
    }


def test_routes_hold_the_default_and_each_comes_after_the_way_to_its_gateway():
    routes = (
        Route("172.16.0.0/12", "10.0.0.3", 20),
        Route("172.16.0.0/12", "10.0.0.2", 10),
        Route("fd01::/64", "fd00::1"),
    )
    assert routes_of() == ["169.254.169.254/32 0.0.0.0"]
    assert routes_of(gateway=("192.0.2.1",), routes=routes)[1:] == [
        "192.0.2.1/32 0.0.0.0",
        "0.0.0.0/0 192.0.2.1",
        "172.16.0.0/12 10.0.0.2",
    ]
