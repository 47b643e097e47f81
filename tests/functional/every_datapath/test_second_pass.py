"""A pass over a host that is as it should be changes nothing."""

import signal
import time

from ovn_metadata.datapath.redirect import fence
from ovn_metadata.sandbox.machine import wait


def links(host):
    """A link that was made again has another index. The kernel adds link-local addresses itself."""
    return {
        (namespace, name): (
            link["ifindex"],
            link["address"],
            link["mtu"],
            [each for each in link["addr_info"] if each["scope"] != "link"],
        )
        for namespace in ["", *host.namespaces()]
        for name, link in host.links(namespace).items()
        if "address" in link
    }


def switch(host):
    if "ovsdb" not in host.daemons:
        return None
    rows = {row["_uuid"]: (row["name"], row["ofport"]) for row in host.ovsdb.rows("Interface")}
    return rows, {row["name"]: host.flows(row["name"]) for row in host.ovsdb.rows("Bridge")}


def chassis(host):
    if "southbound" not in host.daemons:
        return None
    return host.daemons["southbound"].rows("Chassis")  # `_version` changes with every write


def footprint(rig):
    files = {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in rig.agent.state_path.rglob("*")
        if path.is_file()
    }
    return {
        "links": links(rig.host),
        "switch": switch(rig.host),
        "chassis": chassis(rig.host),
        "files": files,
        "listeners": rig.agent.haproxies() + rig.agent.proxies(),
    }


def resync(agent):
    """Make the agent look at everything, which it needs its helper for, and wait for that."""
    helper = next(
        each
        for each in agent.processes()
        if each.parent == agent.pid and each.command == agent.processes()[0].command
    )
    idle_s = helper.cpu_s()

    def has_finished():
        spent_s = helper.cpu_s()
        time.sleep(0.3)
        return idle_s < spent_s == helper.cpu_s()

    agent.send_signal(signal.SIGHUP)
    wait(has_finished, "the resync")


def test_a_second_pass_changes_nothing(rig):
    guests = [*rig.serve(10, 11), rig.add_guest(10, network="b")]
    guests[-1].wait_served()
    rig.settle()

    def footprint_at_rest():  # the fence of links records a new one with a delay
        earlier = footprint(rig)
        time.sleep(1.2 * fence.REFRESH_S if rig.datapath in ("tap", "macvtap") else 0)
        return earlier == footprint(rig) and earlier

    before, repairs = wait(footprint_at_rest, "a host at rest"), rig.agent.status()["repairs"]
    resync(rig.agent)
    assert footprint(rig) == before
    assert rig.agent.status()["repairs"] == repairs
    assert [guest.get().instance for guest in guests] == [guest.instance for guest in guests]
