"""What an operator can see of br-meta, and of the host around it."""

import re

from ovn_metadata.system import control

NAMESPACE = "ovn-metadata-flow"
FENCE = "cookie=0x6d65746100010000"


def meta_ips(host):
    """Return the Meta IP of each port, as the Open vSwitch database has it."""
    return {
        text.split(" ", 4)[4]: key.rpartition(":")[2]
        for row in host.ovsdb.rows("Interface")
        for key, text in row["external_ids"].items()
        if key.startswith("ovn-metadata:lease:")
    }


def ofport(host, name):
    return host.ovsdb.row("Interface", name=name)["ofport"]


def youngest_flow_s(host, bridge):
    listing = host.run(["ovs-ofctl", "-OOpenFlow13", "dump-flows", bridge])
    return min(map(float, re.findall(r"duration=([\d.]+)s", listing)))


def footprint(rig):
    """Return all that the agent may make for guests, and all that it must leave alone."""
    host = rig.host
    bridges = [row["name"] for row in host.ovsdb.rows("Bridge")]
    return {
        "ports": {row["name"] for row in host.ovsdb.rows("Port")},
        "flows": {
            name: [flow for flow in host.flows(name) if FENCE not in flow]
            for name in set(bridges) - {"br-int", "br-meta"}
        },
        "links": set(host.links()),
        "namespaces": host.namespaces(),
        "haproxies": len(rig.agent.haproxies()),
    }


def faults(rig, guest):
    """Return the hops that are wrong on a guest's path, with what is wrong with each."""
    attachment = attachment_of(rig.agent, guest)
    findings = control.ask(
        rig.agent.state.agent_control,
        "inspect",
        datapath=attachment["datapath"],
        attachment=attachment["id"],
    )
    assert findings
    return {hop: detail for hop, is_ok, detail in findings if not is_ok}


def attachment_of(agent, guest):
    attachments = agent.status()["attachments"]
    return next((s for s in attachments if guest.port.name in [p["name"] for p in s["ports"]]), {})
