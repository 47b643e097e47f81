import os
import re
import signal
from pathlib import Path

from ovn_metadata.sandbox.machine import wait
from tests.functional.reports import assert_broken, explain, hop, report, scrape, wait_fine
from tests.sandbox.nova import Answer

ALERTS = Path(__file__).parents[3] / "etc/ovn-metadata-alerts.yaml"


def host_state(rig):
    host = rig.host
    bridges = host.vsctl("list-br").split() if hasattr(host, "ovsdb") else []
    return {
        "namespaces": host.namespaces(),
        "links": sorted(host.links()),
        "ports": {bridge: host.vsctl("list-ports", bridge) for bridge in bridges},
        "flows": {bridge: host.flows(bridge) for bridge in bridges if bridge != "br-int"},
        "haproxies": rig.agent.haproxies(),
        "files": sorted(path for path in rig.agent.state_path.rglob("*") if not path.is_dir()),
    }


def test_status_explain_and_metrics_describe_a_served_guest(rig):
    agent = rig.agent
    guest, _ = rig.serve(10, 11, settings={"metadata.metrics_listen": "127.0.0.1:9469"})
    rig.nova.answers["/missing"] = Answer(404)
    guest.get("/missing")

    status = wait_fine(agent)
    (row,) = [each for each in status["guests"] if each["instance"] == guest.instance]
    assert (row["state"], row["datapath"]) == ("served", rig.datapath)
    assert (row["last_request"]["path"], row["last_request"]["status"]) == ("/missing", 404)
    assert len(status["guests"]) == 2

    port = explain(agent, guest.mac.upper())
    assert (port["ok"], port["instance"], port["port"]) == (True, guest.instance, row["port"])
    for name in ["binding", "haproxy", "guest table", "backend", "signature", "last request"]:
        assert hop(port, name)["state"] == "ok"

    metrics = scrape()
    assert metrics["guests", rig.datapath, "served"] == 2
    assert metrics["guests", rig.datapath, "failing"] == 0
    assert metrics["networks", rig.datapath, "served"] == len(status["networks"])
    assert metrics["binding_to_served_seconds_count", rig.datapath] >= 1
    assert metrics["requests_total", "200"] >= 2
    assert metrics["backend_latency_seconds_bucket", "+Inf"] >= 3
    assert guest.instance not in str(metrics)
    alerted = set(re.findall(r"ovn_metadata_(\w+)", ALERTS.read_text()))
    may_be_absent = {"connection_up", "conditions", "boots_waiting", "boots_given_up_total"}
    may_be_absent |= {"southbound_server_info", "certificate_expiry_timestamp_seconds"}
    assert alerted - {name for name, *_ in metrics} <= may_be_absent

    os.kill(agent.haproxies()[0].pid, signal.SIGKILL)
    wait(lambda: scrape()["repairs_total", rig.datapath], "the repair to be counted")


def test_explain_says_that_the_agent_is_down_and_cleanup_undoes_its_work(rig):
    agent = rig.agent
    rig.host.run(["ip", "netns", "add", "not-ours"])
    guest = rig.add_guest()
    before = host_state(rig)
    agent.start()
    guest.wait_served()
    refused = agent.tool("cleanup")
    assert (refused.returncode, "stop it first" in refused.stderr) == (1, True)
    agent.stop()
    built = host_state(rig)

    port = assert_broken(agent, guest.instance, "agent", "not running")
    assert hop(port, "signature")["state"] == "ok"
    status, planned = report(agent, "cleanup", "--dry-run")
    assert (status, host_state(rig)) == (0, built)

    status, done = report(agent, "cleanup")
    assert (status, done["removed"]) == (0, planned["removed"])
    assert host_state(rig) == before != built
