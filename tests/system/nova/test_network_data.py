"""What real cloud-init writes for netplan, ifupdown and NetworkManager, from an instance file."""

import configparser
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest
import yaml

from ovn_metadata.store.format import instance_file
from ovn_metadata.store.views import network_data
from tests.system.nova.cloud_init import GENERATIONS, NEW, OLD, as_a_nova_guest

A, B = "mac: 52:54:00:00:00:01", "mac: 52:54:00:00:00:02"
METADATA = "169.254.169.254/32", "0.0.0.0"


class Link(NamedTuple):
    dhcp: set = frozenset()  # IP versions
    addresses: set = frozenset()
    routes: set = frozenset()
    dns: set = frozenset()
    mtu: int = None


# An instance's NICs, and what each link of the guest is to have.
CASES = {
    "dhcp": (f"{{{A}, mtu: 1442}}", {"eth0": Link({4}, mtu=1442)}),
    "dhcp with dns": (f"{{{A}, dns: 10.0.0.53}}", {"eth0": Link({4}, dns={"10.0.0.53"})}),
    "dhcp in both versions": (f"{{{A}, addresses: [10.0.0.2, fd00::2]}}", {"eth0": Link({4, 6})}),
    "static": (
        f"{{{A}, addresses: 10.0.0.2/24, gateway: 10.0.0.1, dns: [10.0.0.53, 10.0.0.54],"
        " routes: {to: 10.9.0.0/16, via: 10.0.0.9}}",
        {
            "eth0": Link(
                addresses={"10.0.0.2/24"},
                routes={("0.0.0.0/0", "10.0.0.1"), ("10.9.0.0/16", "10.0.0.9"), METADATA},
                dns={"10.0.0.53", "10.0.0.54"},
            )
        },
    ),
    "static in both versions": (
        f"{{{A}, addresses: [10.0.0.2/24, fd00::2/64], gateway: fe80::1, dns: fd00::53}}",
        {
            "eth0": Link(
                addresses={"10.0.0.2/24", "fd00::2/64"},
                routes={("::/0", "fe80::1"), METADATA},
                dns={"fd00::53"},
            )
        },
    ),
    "the served NIC gets the route": (
        f"[{{{A}, addresses: 10.1.0.2/24}}, {{{B}, port: p, addresses: 10.0.0.2/24}}]",
        {
            "eth0": Link(addresses={"10.1.0.2/24"}),
            "eth1": Link(addresses={"10.0.0.2/24"}, routes={METADATA}),
        },
    ),
    "the file's own route stands": (
        f"{{{A}, addresses: 10.0.0.5/24, routes: {{to: 169.254.169.254, via: 10.0.0.2}}}}",
        {"eth0": Link(addresses={"10.0.0.5/24"}, routes={(METADATA[0], "10.0.0.2")})},
    ),
    "unconfigured": (f"[{{{A}}}, {{{B}, dhcp: false}}]", {"eth0": Link({4}), "eth1": Link()}),
    "the old vlan key": (f"{{{A}, vlan: 7}}", {"eth0": Link({4})}),
    "vlans": (
        f"{{{A}, vlans: [{{id: 7, addresses: 10.7.0.2/24, dns: 10.7.0.53, mtu: 1400}}, id: 8]}}",
        {
            "eth0": Link({4}),
            "eth0.7": Link(addresses={"10.7.0.2/24"}, dns={"10.7.0.53"}, mtu=1400),
            "eth0.8": Link({4}),
        },
    ),
}
MORE = {  # these have tests of their own
    "two gateways": f"[{{{A}, addresses: 10.0.0.2/24, gateway: 10.0.0.1, name: wan, search: lan}},"
    f" {{{B}, addresses: 10.1.0.2/24, gateway: 10.1.0.1}}]",
    "routed address": f"{{{A}, addresses: 203.0.113.9/32, gateway: 198.51.100.1}}",
    "ipv6 on vlans": f"{{{A}, vlans: [{{id: 7, addresses: fd00::2/64}}, {{id: 8, dhcp6: true}}]}}",
}


def instance(name):
    return instance_file.parse(f"id: a\nnics: {MORE.get(name) or CASES[name][0]}", "a.yaml")


@pytest.fixture(scope="module")
def by_generation(host):
    script = Path(__file__).with_name("render_network.py")
    data = json.dumps({name: network_data.describe(instance(name)) for name in [*CASES, *MORE]})
    return {
        each: json.loads(host.run([*as_a_nova_guest(each), sys.executable, script], data, 120))
        for each in GENERATIONS
    }


@pytest.fixture
def written(by_generation):
    return by_generation[OLD]


@pytest.mark.parametrize("name", [*CASES, *MORE])
def test_the_schema_holds_so_that_no_status_is_degraded(by_generation, name):
    schema = Path(sys.prefix, NEW, "cloudinit/config/schemas/schema-network-config-v1.json")
    config = by_generation[NEW][name]["config"]
    jsonschema.Draft4Validator(json.loads(schema.read_text())).validate({"network": config})


@pytest.mark.parametrize("generation", GENERATIONS)
def test_netplan_gets_the_name_the_search_domain_and_one_best_gateway(by_generation, generation):
    text = by_generation[generation]["two gateways"]["netplan"]["50-cloud-init.yaml"]
    links = yaml.safe_load(text)["network"]["ethernets"]
    assert links["wan"]["nameservers"]["search"] == ["lan"]
    assert {"to": "0.0.0.0/0", "via": "10.0.0.1"} in links["wan"]["routes"]
    assert links["eth1"]["routes"] == [{"to": "0.0.0.0/0", "via": "10.1.0.1", "metric": 2000}]


def test_netplan_gets_a_gateway_outside_the_subnet_as_on_the_link(by_generation):
    text = by_generation[NEW]["routed address"]["netplan"]["50-cloud-init.yaml"]
    routes = yaml.safe_load(text)["network"]["ethernets"]["eth0"]["routes"]
    assert {"to": "default", "via": "198.51.100.1", "on-link": True} in routes


@pytest.mark.parametrize("name", CASES)
def test_netplan(written, name):
    network = yaml.safe_load(written[name]["netplan"]["50-cloud-init.yaml"])["network"]
    vlans = network.get("vlans", {})
    assert [f"{each['link']}.{each['id']}" for each in vlans.values()] == list(vlans)
    found = {
        link: Link(
            {version for version in (4, 6) if keys.get(f"dhcp{version}")},
            set(keys.get("addresses", ())),
            {(route["to"], route["via"]) for route in keys.get("routes", ())},
            set(keys.get("nameservers", {}).get("addresses", ())),
            keys.get("mtu"),
        )
        for link, keys in (network["ethernets"] | vlans).items()
    }
    if name == "dhcp with dns":  # once cloud-init writes them, that warning can go
        assert found == {"eth0": Link({4})}
        assert "netplan" in instance(name).layers[0].warnings[0]
    else:
        assert found == CASES[name][1]
        assert not instance(name).layers[0].warnings


@pytest.mark.parametrize("name", CASES)
def test_ifupdown(written, name):
    stanzas = re.findall(r"^iface (\S+) (.*(?:\n .*)*)", written[name]["eni"]["interfaces"], re.M)
    found = {}
    for link in {link for link, _ in stanzas} - {"lo"}:
        text = "\n".join(text for other, text in stanzas if other == link)
        routes = re.findall(r"post-up route add .*?(\S+) gw (\S+)", text)
        assert ("vlan-raw-device eth0" in text) == ("." in link)
        found[link] = Link(
            {6 if six else 4 for six in re.findall(r"inet(6?) dhcp", text)},
            set(re.findall(r" address (\S+)", text)),
            {
                (to.replace("default", "::/0" if ":" in via else "0.0.0.0/0"), via)
                for to, via in routes
            },
            set(" ".join(re.findall(r"dns-nameservers (.*)", text)).split()),
            next(map(int, re.findall(r"mtu (\d+)", text)), None),
        )
    assert found == CASES[name][1]


@pytest.mark.parametrize("name", CASES)
def test_network_manager(written, name):
    for link, expected in CASES[name][1].items():
        profile = configparser.ConfigParser()
        profile.read_string(written[name]["nm"][f"cloud-init-{link}.nmconnection"])
        keys = [pair for each in profile.values() if "ipv" in each.name for pair in each.items()]
        static = {6 if ":" in address else 4 for address in expected.addresses}
        assert expected._replace(dhcp=expected.dhcp | static, mtu=None) == Link(
            {
                version
                for version in (4, 6)
                if profile.get(f"ipv{version}", "method", fallback="disabled") != "disabled"
            },
            {value for key, value in keys if key.startswith("address")},
            {tuple(value.split(",")) for key, value in keys if key.startswith("route")},
            # Newer releases give a link that has none the servers of the others.
            set(";".join(value for key, value in keys if key == "dns").split(";")) & expected.dns,
        )
        if 4 in static:
            assert profile["ipv4"]["method"] == "manual"
        if "." in link:
            assert profile["vlan"]["id"] == link.partition(".")[2]
        else:
            assert profile["ethernet"].getint("mtu") == expected.mtu
