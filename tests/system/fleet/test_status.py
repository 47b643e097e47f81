"""`status --fleet`, which knows only what the southbound has."""

import signal

import ovn_metadata
from ovn_metadata.sandbox.machine import wait
from tests.functional.reports import report


def wait_until_shown(agent, hostname, problem):
    """Return the host's row, once it alone has a problem, and that one. "" is none."""

    def shown():
        status, found = report(agent, "status", "--fleet")
        print(rows := {row["hostname"]: row for row in found["hosts"]})
        troubled = [name for name, row in rows.items() if row["problems"]]
        assert status == bool(troubled)
        is_wanted = troubled == [hostname] * bool(problem) and problem in str(
            rows[hostname]["problems"]
        )
        return is_wanted and rows[hostname]

    return wait(shown, f"{hostname} to show {problem!r}", 90)


def test_it_names_the_host_that_does_not_serve_and_says_why(cloud, fleet):
    first, second = fleet.agents
    for agent in fleet.agents:
        agent.configure({"agent_down_time": 9})
    first.start()
    assert wait_until_shown(first, "hv2", "")["heartbeat"] == "none", "as a gateway has"
    guest = fleet.boot(second.host)
    wait_until_shown(first, "hv2", "no agent has registered")

    second.start()
    guest.wait_served()
    cloud.settle()  # raises nb_cfg, as neutron-server's ping does
    row = wait_until_shown(first, "hv2", "")
    assert (row["version"], row["heartbeat"]) == (ovn_metadata.__version__, "current")
    assert ovn_metadata.__version__ in first.tool("status", "--fleet").stdout

    second.kill()
    cloud.settle()
    assert wait_until_shown(first, "hv2", "no heartbeat")["heartbeat"] == "behind"
    second.start()
    wait_until_shown(first, "hv2", "")
    second.stop()
    assert wait_until_shown(first, "hv2", "stopped")["problems"] == ["stopped"]


def test_a_wrong_secret_shows_though_no_guest_asks_and_rest_costs_no_write(cloud, fleet):
    def versions():
        return {row["_version"] for row in cloud.sb.rows("Chassis_Private")}

    first, second = fleet.agents
    fleet.start()
    fleet.boot(second.host).wait_served()
    second.configure({"metadata_proxy_shared_secret": "old"})
    second.send_signal(signal.SIGHUP)
    wait_until_shown(first, "hv2", "signature_refused")
    before = versions()
    for _ in range(3):
        wait_until_shown(first, "hv2", "signature_refused")
    assert versions() == before
