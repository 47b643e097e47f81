"""The host is repaired, whatever was done to it, and nothing of anyone else's is touched."""

import time

from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import new_id
from tests.functional.checks import kill, serve, warnings
from tests.functional.traffic import SteadyRequests

DAMAGE = [
    "ovs-vsctl del-port {outer}",
    "ovs-vsctl remove Interface {outer} external_ids iface-id",
    "ovs-vsctl clear Interface {outer} external_ids",
    "ovs-vsctl del-port {outer} -- add-port br-other {outer}",
    "ip link del {outer}",
    "ip link set {outer} down",
    "ip -n {namespace} link set {inner} down",
    "ip -n {namespace} link set {inner} address 02:00:00:00:00:01",
    f"ip -n {{namespace}} address del {METADATA_IPV4}/32 dev {{inner}}",
    f"ip -n {{namespace}} address del {METADATA_IPV6}/128 dev {{inner}}",
    "ip -n {namespace} address flush dev {inner}",
    "ip -n {namespace} route flush dev {inner}",
    "ip -n {namespace} neighbour flush dev {inner} nud permanent",
    "ip -n {namespace} neighbour replace 10.0.0.10 lladdr 02:00:00:00:00:01 dev {inner}",
    "ip netns del {namespace}",
    "ip netns del {namespace}; ip netns add {namespace}",
    "umount /run/netns/{namespace}",
    "kill -9 $(ip netns pids {namespace}); ip netns del {namespace}",
]

# Undone in this order, they leave what a set-up or a teardown that was cut short leaves.
LAYERS = [
    "kill -9 $(ip netns pids {namespace})",
    "ovs-vsctl del-port {outer}",
    "ip -n {namespace} address flush dev {inner}; ip -n {namespace} link set {inner} down",
    "ip link set {outer} down alias ''",
    "ip link del {outer}",
    "umount /run/netns/{namespace}",
    "rm /run/netns/{namespace}",
]


def names(network):
    return {
        "namespace": network.namespace,
        "outer": f"tap{network.id[:10]}0",
        "inner": f"tap{network.id[:10]}1",
    }


def add_guests(cloud, count):
    """Return guests, each on a network of its own."""
    networks = [cloud.add_network("10.0.0.0/24", "fd00::/64") for _ in range(count)]
    guests = [cloud.add_guest(network, subnets=(0, 1), plug=False) for network in networks]
    cloud.host.plug(*guests)
    return guests


def wait_for_exactly(cloud, agent, guests):
    """Wait until the host holds what these guests need, once, and no more."""
    host, networks = cloud.host, [guest.port.network for guest in guests]
    links = sorted(names(network)["outer"] for network in networks)
    wanted = {
        "namespaces": sorted(network.namespace for network in networks),
        "links": links,
        "OVS ports": links,
        "haproxies": len(networks),
        "published": sorted(network.id for network in networks),
    }

    def ours(listing):
        return sorted(name for name in listing if name.startswith("tap") and "-vm" not in name)

    def found():
        return {
            "namespaces": host.namespaces(),
            "links": ours(host.links()),
            "OVS ports": ours(host.vsctl("list-ports", "br-int").split()),
            "haproxies": len(agent.haproxies()),
            "published": cloud.published(),
        }

    try:
        wait(lambda: found() == wanted, "the host to converge")
    finally:
        assert found() == wanted
    for guest in guests:
        guest.wait_served()


def test_every_kind_of_drift_is_repaired(cloud, host, agent):
    def is_whole(guest):
        namespace = guest.port.network.namespace
        neighbours = host.attempt(["ip", "-n", namespace, "neighbour", "show", guest.ip]).stdout
        return (
            f"{guest.mac} PERMANENT" in neighbours
            and guest.probe().instance == guest.probe(v6=True).instance == guest.instance
        )

    host.add_bridge("br-other")
    bystander, *guests = add_guests(cloud, 1 + len(DAMAGE))
    serve(agent, bystander, *guests)
    wait_for_exactly(cloud, agent, [bystander, *guests])
    with SteadyRequests(bystander):
        broken = dict(zip(DAMAGE, guests, strict=True))
        for damage, guest in broken.items():
            host.run(damage.format(**names(guest.port.network)))

        def all_are_whole():
            for damage in [damage for damage, guest in broken.items() if is_whole(guest)]:
                del broken[damage]
            return not broken

        try:
            wait(all_are_whole, "the repairs")
        finally:
            assert not list(broken)
        wait_for_exactly(cloud, agent, [bystander, *guests])
    assert "Traceback" not in agent.log()


def test_it_converges_from_every_stage_of_set_up_and_teardown(cloud, host, agent):
    staying, leaving = add_guests(cloud, len(LAYERS)), add_guests(cloud, len(LAYERS))
    serve(agent, *staying, *leaving)
    agent.kill()
    host.unplug(*leaving)
    for guests in (staying, leaving):
        for depth, guest in enumerate(guests, 1):
            host.run("\n".join(LAYERS[:depth]).format(**names(guest.port.network)))
    agent.start()
    wait_for_exactly(cloud, agent, staying)
    assert not [
        path for guest in leaving for path in agent.state_path.rglob(f"*{guest.port.network.id}*")
    ]


def test_it_converges_after_being_killed_in_the_middle_of_its_work(cloud, host, agent):
    guests = add_guests(cloud, 8)
    for sign in (host.namespaces, agent.haproxies):
        agent.start()
        agent.wait_for(sign, "the work to begin")
        agent.kill()
    agent.start()
    wait_for_exactly(cloud, agent, guests)
    host.unplug(*guests[1:])
    agent.wait_for(lambda: len(host.namespaces()) < len(guests), "the teardown to begin")
    agent.kill()
    agent.start()
    wait_for_exactly(cloud, agent, guests[:1])


def test_it_survives_the_death_of_its_helper(cloud, agent, guest):
    serve(agent, guest)
    others = {*agent.haproxies(), *agent.proxies()}
    with SteadyRequests(guest):
        kill([each for each in agent.processes() if each not in others and each.pid != agent.pid])
        cloud.add_guest(cloud.add_network()).wait_served()


def test_it_follows_open_vswitch_through_a_restart_and_the_loss_of_its_bridge(
    cloud, host, agent, guest
):
    serve(agent, guest)
    host.vswitchd.kill()
    host.ovsdb.restart()
    host.vswitchd.start()
    guest.wait_served()
    late = cloud.add_guest(cloud.add_network())
    late.wait_served()

    host.vsctl("del-br", "br-int")  # ovn-controller makes it again
    wait(lambda: "br-int" in host.vsctl("list-br"), "the bridge")
    host.plug(guest)
    wait_for_exactly(cloud, agent, [guest])


def test_nothing_is_torn_down_when_the_chassis_or_the_southbound_is_made_again(
    cloud, host, agent, guest
):
    def wait_until_registered():
        wait(lambda: cloud.published() == [guest.port.network.id], "the network to be published")
        wait(
            lambda: (
                "neutron:ovn-metadata-id" in cloud.sb.row("Chassis_Private").get("external_ids", ())
            ),
            "the registration",
        )
        guest.wait_served()

    serve(agent, guest)
    haproxies = agent.haproxies()
    cloud.sbctl("chassis-del", host.chassis)
    wait_until_registered()

    with cloud.northd.freeze():
        cloud.sb.kill()
        cloud.sb.file.unlink()
        cloud.sb.start()
        guest.wait_status(503)
    wait(lambda: cloud.sb.rows("Port_Binding"), "ovn-northd to fill it")
    host.controller.kill()  # that of OVN 23.03 believes that it still holds its ports
    host.controller.start()
    wait_until_registered()
    cloud.add_guest(cloud.add_network()).wait_served()
    assert set(haproxies) < set(agent.haproxies())


def test_malformed_rows_harm_no_other_and_are_logged_once(cloud, agent, guest):
    odd_values, no_mac = (cloud.add_guest(cloud.add_network()) for _ in range(2))
    for key, value in [("cidrs", "nonsense 10.0.0.2/99 0.0.0.0/0 10.0.0.2/24"), ("mtu", "²")]:
        cloud.nbctl(
            "set",
            "Logical_Switch_Port",
            odd_values.port.network.localport.name,
            f'external_ids:"neutron:{key}"="{value}"',
        )
    cloud.update_port(no_mac.port.network.localport, addresses=["unknown"])
    network = guest.port.network
    injector = cloud.add_guest(network, 11, instance="a\r\nX-Instance-ID: b")
    garbled = cloud.add_guest(network, 12)
    cloud.update_port(
        garbled.port,
        addresses=[
            f"{garbled.mac} 10.0.0.12 10.0.0.255 10.0.0.2 10.0.0.0 300.1.1.1 fd00:: fe80::1",
            "",
            "ff:ff:ff:ff:ff:ff 10.0.0.10",
        ],
    )
    serve(agent, guest, odd_values, garbled)
    injector.wait_status(404)
    for _ in range(2):
        cloud.add_guest(cloud.add_network()).wait_served()
    assert len(warnings(agent, no_mac.port.network.id)) == 1
    assert len(warnings(agent, f"{injector.port.name}' is not answered")) == 1
    assert no_mac.port.network.id not in cloud.published()
    assert "Traceback" not in agent.log()


def test_a_network_that_cannot_be_built_is_logged_once_and_retried(cloud, host, agent, guest):
    blocked = cloud.add_guest(cloud.add_network())
    network = blocked.port.network
    host.run(["ip", "netns", "add", network.namespace])
    squatter = host.spawn(
        "squatter",
        ["ip", "netns", "exec", network.namespace, "busybox", "httpd", "-f", "-h", "/run/netns"],
        lambda: host.run(["ss", "-N", network.namespace, "-Hltn"]),
    )
    serve(agent, guest)
    agent.wait_for_log("will be retried")
    time.sleep(1)  # for further attempts, which must not be logged
    assert len(warnings(agent, network.id)) == 1
    assert network.id not in cloud.published()
    squatter.kill()
    blocked.wait_served()


def test_it_removes_nothing_that_is_not_provably_its_own(cloud, host, agent, guest):
    stale = new_id()
    lookalike, taken = f"tap{stale[:10]}0", names(guest.port.network)["outer"]
    namespaces = ["ovnmeta-backup", f"qdhcp-{stale}", f"ovnmeta-{stale}-old"]
    for namespace in [*namespaces, f"ovnmeta-{stale}"]:
        host.run(["ip", "netns", "add", namespace])
    for number, link in enumerate([lookalike, taken]):
        host.run(f"ip link add {link} type veth peer name peer{number} netns qdhcp-{stale}")
        host.vsctl("add-port", "br-int", link)
    bystander = host.spawn("bystander", ["sleep", "infinity"])
    pids = agent.state_path / "external/pids"
    pids.mkdir(parents=True)
    for network in (stale, guest.port.network.id):
        (pids / f"{network}.pid.haproxy").write_text(f"{bystander.pid}\n")

    serve(agent, guest)
    host.unplug(guest)
    wait(lambda: host.namespaces() == sorted(namespaces), "its own namespaces to go")
    assert host.vsctl("list-ports", "br-int").split() == sorted([lookalike, taken])
    assert {lookalike, taken} <= set(host.links())
    assert bystander.is_running()


def test_networks_whose_ids_begin_alike_are_both_served(cloud, agent):
    prefix = new_id()[:24]
    guests = [cloud.add_guest(cloud.add_network(id=f"{prefix}{n:012}")) for n in range(2)]
    serve(agent, *guests)
    agent.restart()
    cloud.host.unplug(guests[0])
    wait(lambda: len(cloud.host.namespaces()) == 1, "the first to go")
    assert guests[1].get().instance == guests[1].instance
