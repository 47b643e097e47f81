from ipaddress import IPv4Address, IPv4Network, ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.ovn.northbound import addresses, classless_routes

MAC = "02:00:00:00:00:01"
seeded = settings(derandomize=True, deadline=None, database=None)
offsets = st.integers(0, 15)


def choose(*cidrs, exclude="", current=""):
    subnets = addresses.usable(map(ip_network, cidrs))
    taken = (lambda ip: False, addresses.excluded_ranges(exclude)[0])
    chosen = addresses.choose_ips(subnets, addresses.ips_in(current), taken, MAC)
    return [str(ip) for ip in chosen.values()]


@seeded
@given(st.sets(offsets), st.lists(st.tuples(offsets, offsets), max_size=4), offsets)
def test_the_choice_is_free_whenever_anything_is(held, ranges, current):
    subnet = ip_network("10.0.0.16/28")
    text = " ".join(f"{subnet[first]}..{subnet[last]}" for first, last in ranges)
    taken = ({subnet[n] for n in held}.__contains__, addresses.excluded_ranges(text)[0])
    free = [
        n
        for n in range(1, 15)
        if n not in held and not any(min(ends) <= n <= max(ends) for ends in ranges)
    ]
    expected = {subnet: subnet[current if current in free else free[-1]]} if free else {}
    assert addresses.choose_ips([subnet], [subnet[current]], taken, MAC) == expected


def test_a_vast_excluded_range_is_stepped_over():
    assert choose("10.0.0.0/8", exclude="10.0.0.9..10.255.255.255") == ["10.0.0.8"]


def test_nested_subnets_share_an_address_that_is_neither_ones_broadcast():
    assert choose("10.0.0.0/16", "10.0.1.0/24", current="10.0.1.255") == ["10.0.1.254"] * 2


def test_the_metadata_address_itself_is_never_chosen():
    assert choose("169.254.169.0/24") == ["169.254.169.253"]


def test_ipv6_is_autoconfigured_where_the_prefix_allows():
    assert choose("fd00::/64", "fd01::/126") == ["fd01::2", "fd00::ff:fe00:1"]


@pytest.mark.parametrize(
    ("text", "ips"),
    [
        ("0a:00:00:00:00:01 10.0.0.2/24 FD00::2", ["10.0.0.2", "fd00::2"]),
        ("{10.0.0.1,10.0.0.2}", ["10.0.0.1", "10.0.0.2"]),
        ("10.0.0.5:80", ["10.0.0.5"]),
        ("[fd00::5]:80", ["fd00::5"]),
        ("dynamic unknown router 10.0.0.256", []),
    ],
)
def test_addresses_are_found_in_any_columns_text(text, ips):
    assert addresses.ips_in(text) == tuple(map(ip_address, ips))


def test_what_is_unreadable_in_exclude_ips_is_named_and_the_rest_counts():
    ranges, unreadable = addresses.excluded_ranges("10.0.0.1, x 10.0.0.9 .. 10.0.0.5 10.0.0.1..::1")
    assert [(str(first), str(last)) for first, last in ranges] == [
        ("10.0.0.1", "10.0.0.1"),
        ("10.0.0.5", "10.0.0.9"),
    ]
    assert unreadable == ["x", "10.0.0.1..::1"]


@seeded
@given(st.lists(st.tuples(st.ip_addresses(v=4), st.integers(0, 32), st.ip_addresses(v=4))))
def test_option_121_reads_back_as_it_was_written(triples):
    routes = [
        classless_routes.Route(IPv4Network((int(ip), length), strict=False), via)
        for ip, length, via in triples
    ]
    assert classless_routes.parse(classless_routes.render(routes)) == routes


@pytest.mark.parametrize(
    "text",
    [
        "10.0.0.0/8,10.0.0.1",
        "{10.0.0.0/8}",
        "{10.0.0.1/8,10.0.0.1}",
        "{10.0.0.0/33,10.0.0.1}",
        "{fd00::/64,fd00::1}",
        "{10.0.0.0/8,10.0.0.1/32}",
        "{",
        "{a,b}; drop; {}",
    ],
)
def test_a_malformed_option_121_is_refused(text):
    with pytest.raises(ValueError):
        classless_routes.parse(text)


def test_the_metadata_next_hop_is_that_of_the_host_route():
    routes = classless_routes.parse("{0.0.0.0/0,10.0.0.1 169.254.169.254,10.0.0.2}")
    assert classless_routes.metadata_next_hop(routes) == IPv4Address("10.0.0.2")
    assert classless_routes.metadata_next_hop(routes[:1]) is None
    assert classless_routes.size(routes) == 5 + 9
