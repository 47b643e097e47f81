"""The namespace datapath: what it makes for a network, which guests that serves, and its end."""

from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.machine import wait
from tests.sandbox.cloud import next_hop


def addresses(link):
    return {address["local"] for address in link["addr_info"]}


def test_a_network_gets_a_namespace_a_veth_as_its_localport_and_a_haproxy(cloud, host, agent):
    network = cloud.add_network("10.0.0.0/24", "10.0.1.0/24", "fd00::/64", mtu=1400)
    cloud.add_guest(cloud.add_network(), plug=False)
    guest = cloud.add_guest(network, subnets=(0, 2))
    agent.start()
    guest.wait_served()

    assert host.namespaces() == [network.namespace]
    outer, inner = (f"tap{network.id[:10]}{end}" for end in "01")
    link = host.links(network.namespace)[inner]
    assert (link["address"], link["mtu"]) == (network.localport.mac, 1400)
    assert addresses(link) >= {METADATA_IPV4, METADATA_IPV6, "10.0.0.2"}
    assert "10.0.1.2" not in addresses(link)
    assert not addresses(host.links()[outer])
    assert host.vsctl("port-to-br", outer) == "br-int"
    interface = host.ovsdb.row("Interface", name=outer)
    assert interface["external_ids"]["iface-id"] == network.localport.name
    [haproxy] = agent.haproxies()
    assert host.run(["ip", "netns", "pids", network.namespace]).split() == [str(haproxy.pid)]


def test_all_of_it_goes_with_the_last_port_and_comes_back_with_it(cloud, host, agent):
    def found():
        return (
            host.namespaces(),
            set(host.links()),
            host.vsctl("list-ports", "br-int"),
            agent.haproxies(),
            cloud.published(),
        )

    staying = cloud.add_guest(cloud.add_network())
    network = cloud.add_network()
    first, last = (cloud.add_guest(network, number, plug=False) for number in (10, 11))
    agent.start()
    staying.wait_served()
    wait(cloud.published, "the network that stays to be published")
    before = found()

    host.plug(first, last)
    first.wait_served()
    host.unplug(first)
    cloud.settle()
    last.wait_served()
    host.unplug(last)
    wait(lambda: found() == before, "the host to be as it was")
    assert not [path for path in agent.state_path.rglob("*") if network.id in path.name]
    assert staying.get().instance == staying.instance

    host.plug(last)
    last.wait_served()


def test_a_network_is_served_once_its_metadata_port_arrives(cloud, host, agent):
    network = cloud.add_network(localport=False)
    guest = cloud.add_guest(network)
    other = cloud.add_guest(cloud.add_network())
    agent.start()
    other.wait_served()
    assert network.id not in cloud.published()
    cloud.add_localport(network)
    guest.wait_served()


def test_it_follows_guests_onto_other_subnets(cloud, agent):
    network = cloud.add_network("10.0.0.0/24", "10.0.1.0/24", "10.0.2.0/24")
    guest = cloud.add_guest(network)
    agent.start()
    guest.wait_served()
    second = cloud.add_guest(network, 11, subnets=(1,))
    assert second.wait_served().seen["address"] == "10.0.1.11"

    guest.port.cidrs = [network.cidr(10, 2)]
    cloud.update_port(guest.port)
    guest.next_hop = next_hop(guest.port)
    guest.configure()
    assert guest.wait_served().seen["address"] == "10.0.2.10"
    assert second.get().instance == second.instance


def test_an_ipv6_only_network_is_served(cloud, agent):
    guest = cloud.add_guest(cloud.add_network("2001:db8:1::/64"))
    agent.start()
    guest.wait_served(v6=True)
    assert guest.get(v6=True, source=guest.ip).instance == guest.instance


def test_a_guest_with_only_a_default_route_is_served_through_the_router(cloud, agent):
    network = cloud.add_network()
    cloud.add_router(network)
    cloud.nbctl("lr-route-add", "router", f"{METADATA_IPV4}/32", network.localport.ips[0])
    guest = cloud.add_guest(network)
    guest.run(f"ip route del {METADATA_IPV4}; ip route add default via {network.ip(1)}")
    agent.start()
    assert guest.wait_served().seen["address"] == guest.ip
