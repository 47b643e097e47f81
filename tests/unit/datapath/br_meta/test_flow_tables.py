"""The flows that ports get, and what the helper accepts in their place."""

import re

import pytest

from ovn_metadata.config import Flow
from ovn_metadata.datapath.br_meta import flow, flow_mods
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.flow_tables import (
    Common,
    Diversion,
    Fence,
    Guard,
    OvnPort,
    PlainPort,
    render,
)
from ovn_metadata.errors import HostError
from ovn_metadata.model import Address, Port
from ovn_metadata.source.ovn.networks import Localport, Network

META = MetaRange(Flow("100.100.0.0/16", "fa:16:ee:00:00:00", (), ()))
MAC, OTHER_MAC = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"
HOPS = ("10.0.0.3", "10.0.0.3", "169.254.169.254")
GROUPS = {
    "br-meta": [
        Common(),
        OvnPort(2, 7, MAC, OTHER_MAC, ("10.0.0.10",), HOPS),
        PlainPort(3, 8, MAC, HOPS),
    ],
    "br0": [Guard(0, 9), Diversion(3, 9, 1, HOPS), Fence(0x10000, (4, 5))],
}


@pytest.mark.parametrize("bridge", GROUPS)
def test_no_two_flows_share_a_match_and_none_floods(bridge):
    flows = [line for group in GROUPS[bridge] for line in render(group, META)]
    matches = [line.partition(",")[2].partition(" actions=")[0] for line in flows]
    assert len(set(matches)) == len(flows)
    assert not re.search(r"(?i)\b(normal|flood|all|controller|learn|ct)\b", " ".join(flows))


def test_a_plain_bridge_gets_flows_in_table_0_alone_each_for_one_port():
    for line in render(Diversion(3, 9, 1, ()), META):
        assert re.match(r"cookie=0x6d65746100000003,table=0,priority=60001,in_port=[19],", line)


def test_a_port_is_given_the_next_hops_of_its_own_subnets_and_none_that_a_guest_owns():
    ports = (
        Port(
            "a", "i", "p", macs=(MAC,), addresses=(Address("10.0.1.3", MAC), Address("fd::1", MAC))
        ),
        Port("without a MAC", "i", "p"),
    )
    localport = Localport("lp", OTHER_MAC, ("10.0.0.2/24", "10.0.1.2/24", "fd::2/64"), None)
    [nic] = flow.plan(Network("id", ports, localport), 7, ["10.0.0.3", "10.0.1.3"]).nics
    assert nic.groups(5) == {
        "br-meta": OvnPort(5, 7, MAC, OTHER_MAC, ("10.0.1.3",), ("10.0.1.2", "10.0.0.3"))
    }


@pytest.mark.parametrize("bridge", GROUPS)
def test_the_helper_takes_a_group_only_for_its_kind_of_bridge(bridge):
    for group, packed in zip(GROUPS[bridge], flow_mods.pack(GROUPS[bridge]), strict=True):
        assert flow_mods.unpack(bridge, packed, ["br0"]) == group
        for elsewhere in {"br-meta", "br0", "br-int"} - {bridge}:
            with pytest.raises(HostError, match="do not belong"):
                flow_mods.unpack(elsewhere, packed, ["br0"])


@pytest.mark.parametrize(
    "bad", ["1 actions=NORMAL", f"{MAC}\nadd actions=NORMAL", -1, 65537, True, None, ("fd::1",)]
)
def test_the_helper_takes_nothing_but_numbers_and_addresses_in_any_field(bad):
    for bridge, groups in GROUPS.items():
        for packed in flow_mods.pack(groups):
            for index in range(len(packed)):
                with pytest.raises(HostError):
                    flow_mods.unpack(bridge, (*packed[:index], bad, *packed[index + 1 :]), ["br0"])
