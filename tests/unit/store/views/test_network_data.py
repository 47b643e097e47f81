"""network_data.json of the keys that Nova has no word for."""

import json

import pytest

from ovn_metadata.store.format import instance_file, merging
from ovn_metadata.store.instance import Domain, Nic
from ovn_metadata.store.views import network_data
from tests.unit.store.samples import ID

A, B = "52:54:00:00:00:01", "52:54:00:00:00:02"


def described(nics):
    return network_data.describe(instance_file.parse(f"id: a\nnics: {nics}", "a.yaml"))


def routes(network):
    return [(each["network"], each["gateway"], each.get("metric")) for each in network["routes"]]


def test_a_name_search_domains_and_a_metric_are_passed_on_and_no_null_is():
    data = described(
        f"{{mac: {A}, name: wan, addresses: 10.0.0.2/24, search: 'Example.org., lan',"
        " routes: {to: default, via: 10.0.0.1, metric: 50}}"
    )
    (link,), (network,) = data["links"], data["networks"]
    assert (link["name"], network["dns_search"]) == ("wan", ["example.org", "lan"])
    assert routes(network)[0] == ("0.0.0.0", "10.0.0.1", 50)
    assert "null" not in json.dumps(data)


@pytest.mark.parametrize(("keys", "types"), [("", ["ipv6"]), ("dhcp: true", ["ipv4_dhcp", "ipv6"])])
def test_static_ipv6_has_ipv4_by_dhcp_only_if_asked(keys, types):
    data = described(f"{{mac: {A}, addresses: fd00::2/64, {keys}}}")
    assert [each["type"] for each in data["networks"]] == types


def test_of_gateways_on_two_nics_the_first_wins():
    first, second = described(
        f"[{{mac: {A}, addresses: 10.0.0.2/24, gateway: 10.0.0.1}},"
        f" {{mac: {B}, addresses: 10.1.0.2/24, gateway: 10.1.0.1}}]"
    )["networks"]
    assert routes(first)[0] == ("0.0.0.0", "10.0.0.1", None)
    assert routes(second) == [("0.0.0.0", "10.1.0.1", 2000)]


def test_a_next_hop_outside_the_subnet_gets_a_route_on_the_link_first():
    (network,) = described(
        f"{{mac: {A}, addresses: 203.0.113.9/32, gateway: 198.51.100.1,"
        " routes: {to: 10.0.0.0/8, via: 198.51.100.1}}"
    )["networks"]
    assert network["gateway"] == "198.51.100.1"
    assert routes(network)[:2] == [
        ("198.51.100.1", "0.0.0.0", None),
        ("10.0.0.0", "198.51.100.1", None),
    ]


def test_two_nics_with_one_mac_are_one_link_with_the_address():
    data = described(f"[{{mac: {A}}}, {{mac: {A}, addresses: 10.0.0.2/24}}]")
    assert len(data["links"]) == 1
    assert [each["ip_address"] for each in data["networks"]] == ["10.0.0.2"]


def test_the_mac_may_be_left_to_a_domain_with_one_nic():
    layer = instance_file.layer("domain: a\nnics: {addresses: 10.0.0.2/24}", "a.yaml")
    instance = merging.merge([layer], "a.yaml", Domain(ID, "a", nics=(Nic(A),)))
    assert (instance.nics, instance.refusal) == ((Nic(A, addresses=("10.0.0.2/24",)),), "")
    instance = merging.merge([layer], "a.yaml", Domain(ID, "a", nics=(Nic(A), Nic(B))))
    assert instance.refusal == "a.yaml:2: nics: 'mac' is missing, and domain 'a' has 2 NICs"
