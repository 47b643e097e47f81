"""What is worked out change by change equals what is worked out from nothing."""

import collections
import dataclasses

from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata import model
from ovn_metadata.datapath.namespace import driver
from ovn_metadata.model import Unservable
from ovn_metadata.ovn.southbound.bindings import Binding, LocalBinding
from ovn_metadata.source.ovn.networks import BindingIndex, Network

MACS = [f"fa:16:3e:00:00:0{number}" for number in range(1, 7)]
IPS = ["10.0.0.5", "10.0.0.6", "10.0.0.7", "10.0.1.5", "10.0.1.6", ""]
VRRP = "00:00:5e:00:01:01"


def guest(name, *entries, network="red", datapath="one", instance="vm"):
    binding = Binding(name, "", datapath, "", entries, instance, "project", "", "", "")
    return LocalBinding(binding, network, f"plug-{name}")


def localport(network):
    mac, cidrs = ("fa:16:3e:ff:ff:ff",), "10.0.0.2/24 10.0.1.2/24"
    binding = Binding("md", "localport", "one", "", mac, f"ovnmeta-{network}", "", cidrs, "", "")
    return LocalBinding(binding, network, "")


ENTRIES = st.builds("{} {}".format, st.sampled_from(MACS), st.sampled_from(IPS))
CHANGES = st.lists(
    st.tuples(
        st.sampled_from("abcde"),
        st.lists(ENTRIES, max_size=2),  # none: the row goes
        st.sampled_from(["red", "red", "blue"]),
    ),
    max_size=20,
)


def owners(rows, network):
    """Worked out apart from the product: an address whose IP and MAC have one claimant."""
    claimants = collections.defaultdict(set)
    for name, row in rows.items():
        if row.network == network and not row.binding.type:
            for word in " ".join(row.binding.macs).split():
                claimants[word].add(name)
    return {ip: min(claimants[ip]) for ip in IPS if len(claimants[ip]) == 1}, claimants


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(CHANGES)
def test_any_sequence_of_changes_ends_as_a_fresh_start_would(changes):
    rows = {network: localport(network) for network in ("red", "blue")}
    binding_index, layouts = BindingIndex(lambda port: None), {}
    attachments = binding_index.update(rows)
    for name, entries, network in changes:
        row = guest(name, *entries, network=network) if entries else None
        rows = {key: each for key, each in (rows | {name: row}).items() if each}
        attachments |= binding_index.update({name: row})
        assert attachments == BindingIndex(lambda port: None).update(rows)
        for attachment in filter(None, attachments.values()):
            layout = layouts[attachment.id] = driver.plan(attachment, layouts.get(attachment.id))
            fresh = driver.plan(attachment)
            assert layout[:3] == fresh[:3]
            assert {key: each.refusal or each for key, each in layout.entries.items()} == {
                key: each.refusal or each for key, each in fresh.entries.items()
            }
            sole, claimants = owners(rows, attachment.id)
            for ip, owner in layout.owners.items():
                assert claimants[owner.mac] == {owner.port}
                assert ip.startswith("fe80:") or sole[ip] == owner.port


def test_an_arrival_leaves_the_other_ports_as_they_were_even_with_a_shared_mac():
    binding_index = BindingIndex(lambda port: None)
    before = binding_index.update(
        {"md": localport("red"), "a": guest("a", VRRP, MACS[0]), "b": guest("b", VRRP, MACS[1])}
    )["red"]
    after = binding_index.update({"c": guest("c", VRRP, MACS[2])})["red"]
    assert [port.name for port in model.added_ports(before, after).ports] == ["c"]
    assert model.added_ports(after, before) is None
    assert model.added_ports(after, after) is None
    moved = dataclasses.replace(after, localport=dataclasses.replace(after.localport, mtu=9000))
    assert model.added_ports(before, moved) is None


def test_an_arrival_that_disputes_an_address_is_more_than_an_arrival():
    binding_index = BindingIndex(lambda port: None)
    before = binding_index.update({"md": localport("red"), "a": guest("a", f"{MACS[0]} 10.0.0.5")})[
        "red"
    ]
    after = binding_index.update({"b": guest("b", f"{MACS[1]} 10.0.0.5")})["red"]
    assert model.added_ports(before, after) is None


def test_a_plain_port_follows_its_instance_file():
    files, rows = {}, {"md": localport("red"), "a": guest("a", MACS[0], instance=None)}
    binding_index = BindingIndex(files.get)
    assert binding_index.update(rows)["red"].ports[0].refusal
    assert binding_index.update(rows) == {}
    files["a"] = ("id", "team")
    assert binding_index.update(rows)["red"].ports[0].instance == "id"


def test_two_switches_with_one_id_are_unservable_while_both_have_a_guest():
    binding_index = BindingIndex(lambda port: None)
    rows = {"a": guest("a", MACS[0]), "b": guest("b", MACS[1], datapath="two")}
    assert isinstance(binding_index.update({"md": localport("red"), **rows})["red"], Unservable)
    assert isinstance(binding_index.update({"b": None})["red"], Network)
