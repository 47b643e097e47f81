"""Who owns which address, for each shape of Port_Binding row."""

import pytest

from ovn_metadata import model
from ovn_metadata.model import Unservable
from ovn_metadata.ovn.southbound.bindings import Binding
from ovn_metadata.source.ovn import networks
from ovn_metadata.source.ovn.networks import Localport, without_disputes

NETWORK = "0b0c7c5e-6f0a-4c47-9d1b-1f2a3b4c5d6e"
A, B, VRRP = "fa:16:3e:00:00:0a", "fa:16:3e:00:00:0b", "00:00:5e:00:01:01"


def binding(*macs, name="p", **fields):
    return Binding(name, "", "datapath", "", macs, "vm", "project", "", "", "")._replace(**fields)


def localport(**fields):
    return binding(
        "fa:16:3e:00:00:02 10.0.0.2",
        name="md",
        type="localport",
        device_id=f"ovnmeta-{NETWORK}",
        cidrs="10.0.0.2/24",
    )._replace(**fields)


def port(*macs, from_file=None, **fields):
    return networks.port_of(binding(*macs, **fields), "", from_file)


def fixed(owner):
    return {ip: mac for ip, mac in owner.addresses if not ip.startswith("fe80:")}


@pytest.mark.parametrize(
    ("macs", "addresses"),
    [
        ([f"{A} 10.0.0.5"], {"10.0.0.5": A}),
        ([VRRP, f"{A} 10.0.0.5", "unknown"], {"10.0.0.5": A}),
        ([f"{A} 10.0.0.5", f"{B} 10.0.1.5"], {"10.0.0.5": A, "10.0.1.5": B}),
        (["FA:16:3E:0:0:A 10.0.0.5/24 2001:DB8:0::5"], {"10.0.0.5": A, "2001:db8::5": A}),
        (
            [f"{A} nonsense 10.0.0.5 169.254.169.254 127.0.0.1 224.0.0.1 :: ::ffff:10.0.0.6"],
            {"10.0.0.5": A},
        ),
    ],
)
def test_every_entry_counts_with_its_own_mac(macs, addresses):
    found = port(*macs)
    assert (fixed(found), found.refusal) == (addresses, "")
    assert ("fe80::f816:3eff:fe00:a", A) in found.addresses


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (port("unknown"), "neighbour could pose"),
        (port(), "neighbour could pose"),
        (port("ff:ff:ff:ff:ff:ff 10.0.0.5"), "neighbour could pose"),
        (port("dynamic"), "northbound sync"),
        (port(f"{A} 10.0.0.5", device_id=""), "no instance file"),
        (port(f"{A} 10.0.0.5", device_id="vm\r\nX-Tenant-ID: other"), "control character"),
    ],
)
def test_a_port_that_proves_nothing_is_refused(found, cause):
    assert cause in found.refusal


def test_a_plain_port_takes_its_instance_from_a_file_and_its_address_from_northd():
    found = port("dynamic", device_id=None, dynamic=f"{A} 10.0.0.5", from_file=("id", "team"))
    assert (found.instance, found.project, fixed(found)) == ("id", "team", {"10.0.0.5": A})


def test_an_address_that_two_ports_claim_is_neither_s():
    one, two = without_disputes([port(f"{A} 10.0.0.5 10.0.0.6"), port(f"{B} 10.0.0.5")])
    assert (fixed(one), fixed(two)) == ({"10.0.0.6": A}, {})
    assert one.disputed == two.disputed == ("10.0.0.5",)


def test_a_shared_vrrp_mac_costs_nothing_but_itself():
    vip = f"{VRRP} 10.0.0.100"
    one, _ = without_disputes([port(vip, f"{A} 10.0.0.5"), port(vip, f"{B} 10.0.0.6")])
    assert (one.macs, fixed(one), one.refusal, one.disputed) == ((A,), {"10.0.0.5": A}, "", ())


def test_no_reply_goes_to_a_mac_that_a_neighbour_has_as_an_address_pair():
    owner, _ = without_disputes([port(f"{A} 10.0.0.5"), port(A, f"{B} 10.0.0.6")])
    assert not owner.addresses and "same MAC" in owner.refusal


@pytest.mark.parametrize(
    ("text", "mtu"),
    [("1442", 1442), ("", None), ("None", None), ("0", None), ("-1", None), ("70000", None)],
)
def test_an_mtu_that_is_no_mtu_is_left_out(text, mtu):
    attachment = networks.network_of(NETWORK, (), [localport(mtu=text, cidrs="junk 10.0.0.2/24")])
    assert attachment.localport == Localport("md", "fa:16:3e:00:00:02", ("10.0.0.2/24",), mtu)


def test_a_health_check_localport_is_not_taken_for_ours():
    attachment = networks.network_of(NETWORK, (), [localport(device_id="ovn-lb-hm-1")])
    assert isinstance(attachment, Unservable) and "no metadata localport" in attachment.problem


@pytest.mark.parametrize(
    ("name", "network"),
    [(f"neutron-{NETWORK}", NETWORK), ("neutron-../x", "uuid"), (NETWORK, "uuid"), ("sw0", "uuid")],
)
def test_only_neutron_s_switch_names_hold_an_id(name, network):
    assert model.network_id(name, "uuid") == network


def test_a_port_is_pending_while_a_file_may_yet_name_it():
    found = port(f"{A} 10.0.0.5", device_id=None, from_file="not read yet")
    assert (found.refusal, found.is_pending) == ("not read yet", True)
