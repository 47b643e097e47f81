import socket

from ovn_metadata.sandbox.machine import wait
from tests.functional.reports import report


def chassis_keys(cloud):
    return [
        cloud.sb.row(table, name=cloud.host.chassis).get("external_ids", {})
        for table in ("Chassis", "Chassis_Private")
    ]


def test_only_our_chassis_keys_go_and_what_guests_posted_stays(cloud, agent):
    for table in ("Chassis", "Chassis_Private"):
        cloud.sbctl("set", table, cloud.host.chassis, "external_ids:theirs=kept")
    before = chassis_keys(cloud)
    agent.start()
    cloud.add_guest(cloud.add_network()).wait_served()
    wait(lambda: all(map(dict.__ne__, chassis_keys(cloud), before)), "our keys in both rows")
    agent.stop()
    posted = {folder / "some-instance" for folder in (agent.state.passwords, agent.state.boots)}
    for path in posted:
        path.write_text("posted once")

    assert report(agent, "cleanup")[0] == 0
    assert chassis_keys(cloud) == before
    assert {path for path in agent.state_path.rglob("*") if not path.is_dir()} == posted


def test_it_refuses_while_another_agent_listens_on_our_socket(cloud, agent):
    namespace = cloud.add_network().namespace
    cloud.host.run(["ip", "netns", "add", namespace])
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(agent.state_path / "metadata_proxy"))
        theirs.listen(1000)
        done = agent.tool("cleanup")
    assert (done.returncode, cloud.host.namespaces()) == (1, [namespace])
    assert "an agent is running" in done.stderr
    assert agent.tool("cleanup").returncode == 0
    assert agent.tool("cleanup").stdout == "nothing to remove\n"
