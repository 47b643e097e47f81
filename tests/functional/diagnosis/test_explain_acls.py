"""`explain` blames an ACL exactly when a real request fails, and names the right one."""

from ovn_metadata.sandbox.ports import Port
from tests.functional.reports import assert_broken, explain, hop

GROUP = "neutron_pg_drop"
TO_METADATA = f"inport == @{GROUP} && ip4.dst == 169.254.169.254 && tcp.dst == 80"


def add_acl(cloud, direction, priority, match, action):
    """Return how its UUID begins."""
    cloud.nbctl("--wait=hv", "acl-add", GROUP, direction, str(priority), match, action)
    return cloud.nb.row("ACL", match=match, priority=priority)["_uuid"][:8]


def assert_passes(agent, guest, **options):
    guest.wait_served(**options)
    port = explain(agent, guest.port.name)
    assert (port["ok"], hop(port, "ACLs")["state"]) == (True, "ok"), port


def assert_dropped(agent, guest, *words, **options):
    assert_broken(agent, guest.port.name, "ACLs", *words)
    assert not guest.get(timeout_s=0.5, **options).status


def test_security_groups_as_neutron_writes_them(cloud, agent):
    agent.start()
    guest = cloud.add_guest(cloud.add_network())
    cloud.add_network()  # so that logical flows are shared
    guest.wait_served()
    cloud.nbctl("pg-add", GROUP, guest.port.name)
    egress = add_acl(cloud, "from-lport", 1001, f"inport == @{GROUP} && ip", "drop")
    ingress = add_acl(cloud, "to-lport", 1001, f"outport == @{GROUP} && ip", "drop")
    assert_dropped(agent, guest, f"request is dropped by ACL {egress}, of priority 1001", "egress")

    add_acl(cloud, "from-lport", 1002, TO_METADATA, "allow-stateless")
    assert_dropped(agent, guest, f"reply is dropped by ACL {ingress}", "no rule of its security")

    add_acl(cloud, "to-lport", 1002, f"outport == @{GROUP} && tcp.dst == 22", "allow-related")
    assert_dropped(agent, guest, "reply is dropped", "stateless ingress rule")

    cloud.nbctl("acl-del", GROUP, "from-lport", "1002", TO_METADATA)
    add_acl(cloud, "from-lport", 1002, TO_METADATA, "allow-related")
    assert_passes(agent, guest)


def test_ipv6_a_rejection_and_a_trunks_subport(cloud, agent):
    agent.start({"metadata.datapaths": "flow"})
    guest = cloud.add_guest(cloud.add_network("fd00::/64"))
    assert_passes(agent, guest, v6=True)
    network = cloud.add_network()
    subport = Port([network.cidr(10)], network, instance=guest.instance)
    cloud.add_ports(subport, parent_name=guest.port.name, tag_request=7)
    cloud.nbctl("pg-add", GROUP, guest.port.name, "--", "pg-add", "sub", subport.name)
    acl = add_acl(cloud, "from-lport", 5, "ip6 && tcp.dst == 80", "reject")
    assert_dropped(agent, guest, f"ACL {acl}, of priority 5: ip6 && tcp.dst == 80", v6=True)

    agent.wait_for(lambda: explain(agent, subport.name)["ok"], "the subport to be served")
    assert hop(explain(agent, subport.name), "ACLs")["state"] == "ok"
    cloud.nbctl("--wait=hv", "acl-add", "sub", "to-lport", "7", "outport == @sub", "drop")
    assert_broken(agent, subport.name, "ACLs", "reply", "outport == @sub")
