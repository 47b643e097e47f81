"""Guests of real libvirtd are served with no command of ours. They are small, and ask with wget."""

import json
import sys

from ovn_metadata.sandbox.lan import Lan
from ovn_metadata.sandbox.machine import wait
from tests.functional.reports import explain, hop
from tests.system.libvirt.conftest import URI

FOLLOWING = {"metadata.datapaths": "tap,macvtap", "metadata.backend": "local", "libvirt.uri": URI}
MAC = "52:54:00:00:00:01"
# MemoryDenyWriteExecute=, where the kernel has it. libvirt's callbacks are code made at run time.
AS_IN_THE_UNIT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


def interface(kind, source, *more):
    inside = f"<source {source}/><model type='virtio'/>{''.join(more)}"
    return f"<interface type='{kind}'>{inside}</interface>"


def on_default(*more):
    return interface("network", "network='default'", *more)


def conditions(agent):
    return [each["kind"] for each in agent.status()["conditions"]]


def test_each_kind_of_nic_hot_plug_a_clone_and_a_restart_of_libvirtd(libvirt, agent, host):
    lan = Lan(host)
    bridge, lower = lan.add_bridge(), lan.add_lower()
    host.start_ovs()
    host.add_bridge("ovs0")
    # The userspace datapath would not complete a checksum.
    on_ovs = "<virtualport type='openvswitch'/><driver><host csum='off'/></driver>"
    no_spoofing = "<filterref filter='no-mac-spoofing'/>"
    original = libvirt.define(
        "web1",
        on_default(no_spoofing),
        interface("bridge", f"bridge='{bridge}'"),
        interface("direct", f"dev='{lower}' mode='bridge'"),
        interface("bridge", "bridge='ovs0'", on_ovs),
    )
    host.run(["virt-clone", "--connect", URI, "-o", "web1", "-n", "copy", "--auto-clone"])
    (agent.instance_dir / "web1.yaml").write_text("domain: web1\nmeta: {secret: yes}\n")
    agent.start(FOLLOWING | {"metadata.datapaths": "tap,macvtap,bridge", "flow.bridges": "ovs0"})
    web1 = libvirt.start("web1")
    for nic in ("eth0", "eth1", "eth2", "eth3"):
        seen = web1.wait_for("uuid", original, nic)
        assert (seen["hostname"], seen["meta"]) == ("web1", {"role": "web", "secret": "yes"})
        web1.wait_for("uuid", original, nic, v6=True)

    # libvirt takes an Open vSwitch port's interfaceid along, and the <metadata>.
    copy, its_uuid = libvirt.start("copy"), libvirt.virsh("domuuid", "copy")
    for nic in ("eth0", "eth1", "eth2", "eth3"):
        seen = copy.wait_for("uuid", "-", nic)
        assert (seen["uuid"], seen["name"], seen["meta"]) == (its_uuid, "copy", {"role": "web"})
    web1.wait_for("uuid", original, "eth3")
    libvirt.virsh("destroy", "copy")

    libvirt.daemon.stop()
    wait(lambda: "libvirt" in conditions(agent), "the agent to miss libvirtd")
    assert web1.ask()["uuid"] == original
    agent.restart()
    assert "503" in web1.ask()["complaint"]
    libvirt.daemon.start()
    libvirt.virsh("attach-interface", "web1", "bridge", bridge, "--model=virtio", f"--mac={MAC}")
    seen = web1.wait_for("devices", MAC, "eth4")
    assert (seen["uuid"], conditions(agent)) == (original, [])
    libvirt.virsh("detach-interface", "web1", "bridge", f"--mac={MAC}")
    wait(lambda: MAC not in str(web1.ask()), "the NIC to leave the metadata")

    links = {name: link["ifindex"] for name, link in host.links().items()}
    agent.restart()
    assert web1.ask()["uuid"] == original
    assert {name: link["ifindex"] for name, link in host.links().items()}.items() <= links.items()
    assert lan.metadata_frames() == []
    lan.close()


def test_a_rebuild_a_rename_and_bad_metadata(libvirt, agent, host):
    nic = on_default(f"<mac address='{MAC}'/>")
    agent.command = [sys.executable, "-c", AS_IN_THE_UNIT, *agent.command]
    agent.start(FOLLOWING)
    first = libvirt.define("db", nic, keys="")
    libvirt.virsh("start", "db", "--paused")
    assert not agent.tool("instance", "set", "db", "meta.secret=of-the-first").returncode
    record = {"format": 1, "password_base64": "", "domain": "db", "domain_id": first}
    (password := agent.state.passwords / f"{first}.json").write_text(json.dumps(record))
    assert first in (agent.instance_dir / "db.yaml").read_text()
    libvirt.virsh("destroy", "db")
    libvirt.virsh("undefine", "db")

    (agent.instance_dir / "kept.yaml").write_text("domain: db\nmeta: {kept: in-git}\n")
    second = libvirt.define("draft", nic, keys="", smbios=False)
    libvirt.virsh("domrename", "draft", "db")
    host.run(hop(explain(agent, "db"), "SMBIOS")["next_step"].partition(": ")[2])
    libvirt.define("bad", keys="public_keys_file: /etc/shadow")
    db, bad = libvirt.start("db"), libvirt.start("bad")
    seen = db.wait_for("uuid", "-")
    assert (seen["uuid"], seen["meta"]) == (second, {"kept": "in-git"})
    assert db.run("cat /sys/class/dmi/id/product_name") == "OpenStack Nova"
    assert explain(agent, "db")["ok"]
    wait(lambda: not password.exists(), "the first domain's password to be removed")

    bad.wait_for("complaint", "503")
    assert "<metadata> of domain 'bad'" in agent.tool("instance", "validate").stdout + agent.log()
    namespace = ["urn:ovn-metadata:instance:1", "--key=m", "--live"]
    libvirt.virsh("metadata", "bad", *namespace, "--set=<instance>hostname: fixed</instance>")
    bad.wait_for("hostname", "fixed")

    listed = json.loads(agent.tool("instance", "list", "--format=json").stdout)
    states = {each["id"]: each["libvirt"] for each in listed}
    assert (states[first], states[second]) == ("missing", "running")
    assert not agent.tool("instance", "delete", first).returncode
    assert not (agent.instance_dir / "db.yaml").exists()
    # As in a migration, the running guest arrives on a new tap.
    libvirt.virsh("managedsave", "db")
    assert libvirt.start("db").wait_for("uuid", "-")["uuid"] == second
