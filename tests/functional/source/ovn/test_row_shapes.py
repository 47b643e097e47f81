"""Identity is right for every shape of Port_Binding that Neutron and OVN produce."""

import dataclasses

import pytest

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port, new_id, new_mac
from tests.functional.checks import listed, serve, wait_bound, warnings

VRRP_MAC = "00:00:5e:00:01:07"  # sorts before any of Neutron's


def assert_is_quiet(agent):
    wait(lambda: agent.tool("status").returncode == 0, "status to find nothing wrong")
    assert not warnings(agent, "is not answered")


def test_several_mac_entries_address_pairs_and_virtual_ports(cloud, agent):
    network = cloud.add_network()
    active, standby, double = (cloud.add_guest(network, number) for number in (10, 11, 12))
    vip = Port([network.cidr(100)], network, type="virtual", instance="")
    cloud.add_ports(
        vip,
        options={
            "virtual-ip": vip.ips[0],
            "virtual-parents": f"{active.port.name},{standby.port.name}",
        },
    )
    for guest in (active, standby):
        own = f"{guest.mac} {guest.ip}"
        cloud.update_port(
            guest.port,
            addresses=[own, VRRP_MAC],
            port_security=[f"{own} 10.0.0.100 10.0.0.101", f"{VRRP_MAC} 10.0.0.102"],
        )
    active.run("ip address add 10.0.0.100/24 dev eth0; ip address add 10.0.0.101/24 dev eth0")
    entries = [f"{double.mac.upper()} {double.ip} 10.0.0.13", f"{new_mac()} 10.0.0.14", "unknown"]
    cloud.update_port(double.port, addresses=entries, port_security=[])
    double.run("ip address add 10.0.0.13/24 dev eth0")
    serve(agent, active, standby, double)

    assert double.get(source="10.0.0.13").instance == double.instance
    active.wait_status(404, source="10.0.0.101")
    assert not active.probe(source=vip.ips[0]).instance
    assert listed(agent) == {active.instance, standby.instance, double.instance}
    assert_is_quiet(agent)


def test_a_port_whose_only_address_is_unknown_is_refused(cloud, agent):
    network = cloud.add_network("10.0.0.0/24", "fd00::/64")
    known, unknown = (cloud.add_guest(network, n, subnets=(0, 1), secure=False) for n in (10, 11))
    cloud.update_port(unknown.port, addresses=["unknown"])
    serve(agent, known)
    unknown.wait_status(404)
    unknown.connect(v6=True).close()
    assert "RemoteDisconnected" in unknown.get(v6=True).body.decode()
    assert warnings(agent, unknown.port.name)


def test_an_address_that_two_ports_claim_is_refused_until_one_lets_go(cloud, host, agent, guest):
    serve(agent, guest)
    rival = cloud.add_guest(guest.port.network, secure=False)
    assert rival.ip == guest.ip
    agent.wait_for_log("another port claims too")
    assert not guest.probe().instance and not rival.probe().instance
    assert guest.get(v6=True).instance == guest.instance
    host.unplug(rival)
    guest.wait_served()


def test_a_stale_or_unbound_port_with_the_same_address_does_not_count(cloud, host, agent, guest):
    network = guest.port.network
    unbound, stale, remote = (Port(guest.port.cidrs, network) for _ in range(3))
    cloud.add_ports(unbound, stale, remote)
    cloud.sbctl("chassis-add", "far", "geneve", "192.0.2.99")
    cloud.settle()
    cloud.sbctl("lsp-bind", remote.name, "far")
    wait_bound(cloud, guest.port)
    serve(agent, guest)
    with host.controller.freeze():  # or it would release the port at once
        cloud.sbctl("lsp-bind", stale.name, host.chassis)
        agent.restart()
        guest.wait_served()
        assert listed(agent) == {guest.instance}


@pytest.mark.usefixtures("ovn_datapath")
def test_a_trunks_subport_is_not_taken_for_its_parent_nor_the_parents_twin(cloud, host, agent):
    parent, twin = (cloud.add_guest(cloud.add_network(), number) for number in (10, 11))
    subport = Port(
        [twin.port.network.cidr(10)], twin.port.network, instance="", owner="trunk:subport"
    )
    cloud.add_ports(subport, parent_name=parent.port.name, tag_request=7)
    # Not every kernel has VLAN links, so a bridge does the tagging that the guest would do.
    tagged = cloud.boot(subport, plug=False)
    host.unplug(parent)
    host.add_bridge("br-trunk")
    host.run(f"""ovs-vsctl add-port br-trunk {tagged.tap} tag=7 -- add-port br-trunk {parent.tap} \
        -- add-port br-trunk trunk-out -- set Interface trunk-out type=patch options:peer=trunk-in \
        -- add-port br-int trunk-in -- set Interface trunk-in type=patch options:peer=trunk-out \
        external_ids:iface-id={parent.port.name}""")
    serve(agent, parent, twin)
    tagged.wait_status(404)
    assert_is_quiet(agent)

    subport.instance = parent.instance
    cloud.update_port(subport)
    tagged.wait_served()
    host.vsctl("del-port", "trunk-in")
    wait(lambda: listed(agent) == {twin.instance}, "the subport to go with its parent")


@pytest.mark.usefixtures("ovn_datapath")
def test_an_external_port_is_served_by_the_chassis_that_it_is_bound_to(cloud, host, agent):
    network = cloud.add_network()
    host.add_bridge("br-ex")
    host.vsctl("set", "Open_vSwitch", ".", "external_ids:ovn-bridge-mappings=physnet:br-ex")
    port = Port([network.cidr(10)], network, type="external", owner="baremetal:none")
    cloud.add_ports(port)
    host.run(f"""ovn-nbctl lsp-add {network.switch} uplink -- lsp-set-type uplink localnet \
        -- lsp-set-addresses uplink unknown -- lsp-set-options uplink network_name=physnet \
        -- ha-chassis-group-add ha -- ha-chassis-group-add-chassis ha {host.chassis} 1""")
    group = cloud.nb.row("HA_Chassis_Group")["_uuid"]
    cloud.update_port(port, ha_chassis_group=("uuid", group))
    server = cloud.boot(port, plug=False)
    host.vsctl("add-port", "br-ex", server.tap)
    serve(agent, server)

    # Nothing on this host would show that it has changed hands.
    inside = cloud.add_guest(network, 11)
    inside.wait_served()
    cloud.sb.stop()
    server.wait_status(503)
    agent.stop()
    serve(agent, inside, settings={"ovn.ovsdb_retry_max_interval": 1})
    assert wait(lambda: server.probe().status, "a reply") == 503
    cloud.sb.start()
    server.wait_served()

    cloud.update_port(port, ha_chassis_group=[])
    wait(lambda: server.instance not in listed(agent), "its revocation")


def test_other_localports_are_not_taken_for_the_metadata_port(cloud, host, agent):
    network = cloud.add_network(localport=False)
    cloud.add_ports(
        *(
            Port(
                [network.cidr(number)],
                network,
                name=f"0-{number}",
                type="localport",
                secure=False,
                owner=owner,
                instance=device,
            )
            for number, owner, device in [
                (3, "ovn-lb-hm:distributed", f"ovn-lb-hm-{new_id()}"),
                (4, "network:distributed", f"ovn-lb-hm-{new_id()}"),
                (5, "network:distributed", f"ovnmeta-{new_id()}"),
            ]
        )
    )
    impostor = cloud.add_guest(network, 11, instance=network.namespace)
    elsewhere = cloud.add_network()
    cloud.add_ports(
        Port(
            [elsewhere.cidr(6)],
            elsewhere,
            name="0-elsewhere",
            type="localport",
            instance=network.namespace,
        )
    )
    localport = cloud.add_localport(network)
    localport.owner = "network:dhcp"  # as before Victoria
    cloud.update_port(localport)
    serve(agent, cloud.add_guest(network), cloud.add_guest(elsewhere))
    plugged = {row["external_ids"].get("iface-id") for row in host.ovsdb.rows("Interface")}
    assert localport.name in plugged and impostor.port.name in plugged
    assert not [name for name in plugged if name and name.startswith("0-")]


def test_an_instance_with_several_nics_is_served_on_each(cloud, host, agent, guest):
    same = {"instance": guest.instance, "project": guest.project}
    beside = cloud.add_guest(guest.port.network, 11, **same)
    apart = cloud.add_guest(cloud.add_network("10.1.0.0/24"), **same)
    serve(agent, guest, beside, apart)
    assert [nic.get().seen["address"] for nic in (guest, beside, apart)] == [
        "10.0.0.10",
        "10.0.0.11",
        "10.1.0.10",
    ]
    host.unplug(guest, apart)
    wait(lambda: len(cloud.published()) == 1, "the second network to go")
    assert beside.get().instance == guest.instance


def test_it_follows_a_ports_instance_project_address_and_mac(cloud, agent, guest):
    def change(**fields):
        guest.port = dataclasses.replace(guest.port, **fields)
        cloud.update_port(guest.port)

    serve(agent, guest)
    change(instance=new_id())
    guest.wait_status(503)  # the host still says that it plugged in the old one
    agent.wait_for_log("but this host has plugged in")
    cloud.host.plug(guest)
    guest.wait_served()
    change(project="another")
    wait(lambda: guest.get().seen.get("project") == "another", "the new project")
    change(mac=new_mac())
    guest.run(["ip", "link", "set", "eth0", "address", guest.mac])
    guest.wait_served()
    change(cidrs=["10.0.0.20/24"], secure=False)
    guest.wait_status(404)
    guest.configure()
    assert guest.wait_served().seen["address"] == "10.0.0.20"
    change(instance="")
    guest.wait_status(404)


def test_it_follows_the_metadata_ports_mtu_mac_subnets_and_replacement(cloud, host, agent, guest):
    network, localport = guest.port.network, guest.port.network.localport

    def inner():
        return host.links(network.namespace)[f"tap{network.id[:10]}1"]

    def addresses():
        return {each["local"] for each in inner()["addr_info"] if each["family"] == "inet"}

    serve(agent, guest)
    for network.mtu in (1200, 1400):  # below 1280 a link loses IPv6, and all its settings
        cloud.update_port(localport)
        wait(lambda: inner()["mtu"] == network.mtu, "the new MTU")
        guest.wait_served()
    guest.wait_served(v6=True)

    localport.mac, localport.cidrs = new_mac(), ["10.0.0.3/24", "10.0.1.2/24"]
    cloud.update_port(localport)
    wait(lambda: addresses() == {METADATA_IPV4, "10.0.0.3"}, "the new address alone")
    guest.next_hop = "10.0.0.3"
    guest.configure()
    guest.wait_served()
    assert inner()["address"] == localport.mac

    cloud.remove_port(localport)
    wait(lambda: not cloud.published() and not host.namespaces(), "the network to go")
    guest.next_hop = cloud.add_localport(network).ips[0]
    guest.configure()
    guest.wait_served()
