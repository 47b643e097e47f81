"""What a guest has posted stands through a restart of the agent, and yields to a rebuilt guest."""

import urllib.parse

import pytest

from ovn_metadata.sandbox.machine import wait
from tests.unit.store.samples import KEY, OTHER_KEY

PASSWORD = "/openstack/latest/password"


def post(guest, key):
    """Return the statuses of a boot report with this key, and of a password made of it."""
    form = urllib.parse.urlencode({"pub_key_ed25519": key})
    posts = {"/ovn-metadata/boot": form, PASSWORD: key}
    return [
        guest.get(path, method="POST", body=body.encode()).status for path, body in posts.items()
    ]


@pytest.mark.parametrize("rig", ["namespace", "bridge", "tap"], indirect=True)
def test_a_report_and_a_password_belong_to_one_plug(rig):
    agent = rig.agent
    agent.configure({"metadata.backend": "local"})
    assert agent.tool("profile", "set", "default", "report_boot=true").returncode == 0
    agent.start()
    guest = rig.add_guest()
    if not (agent.instance_dir / f"{guest.instance}.json").exists():
        agent.write_instance(guest.port.instance_file())
    guest.wait_served()
    assert post(guest, KEY) == [200, 200]

    agent.restart()
    guest.wait_served()
    assert (post(guest, OTHER_KEY), post(guest, KEY)) == ([409, 409], [200, 200])

    rig.unplug(guest)
    wait(lambda: guest.instance not in agent.listed(), "its revocation")
    rig.plug(guest)
    guest.wait_served()
    assert guest.get(PASSWORD).body == b""
    assert post(guest, OTHER_KEY) == [200, 200]
    assert agent.tool("instance", "known-hosts").stdout.endswith(f" {OTHER_KEY}\n")

    assert agent.tool("instance", "reset", guest.instance).returncode == 0
    assert post(guest, KEY) == [200, 200]
