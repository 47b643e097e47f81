"""Real Ignition fetches its config from the store."""

import json

from tests.system.clients.prepare import unpacked

IGNITION = unpacked("bookworm") / "usr/lib/dracut/modules.d/30ignition/ignition"
CONFIG = {"ignition": {"version": "3.3.0"}, "passwd": {"users": [{"name": "core"}]}}
PROFILE = 'report_boot: true\nuser_data: "#cloud-config\\ntimezone: UTC"'


def fetch(guest):
    """Return the config with which Ignition would go on; None if it stops the boot."""
    files = ["-config-cache", "/run/c.json", "-state-file", "/run/state", "-neednet", "/run/net"]
    stage = ["-platform", "openstack", "-stage", "fetch", "-root", "/tmp", "-log-to-stdout"]
    done = guest.in_root(IGNITION, *stage, *files)
    print(done.stdout, done.stderr)
    return None if done.returncode else json.loads((guest.root / "run/c.json").read_text())


def why_wait_fails(guest):
    done = guest.agent.tool("instance", "wait", guest.name, "--timeout", "20")
    assert done.returncode
    return done.stderr


def test_its_own_config_wins_over_a_profiles_cloud_config(guest):
    guest.serve(PROFILE, user_data=json.dumps(CONFIG))
    assert fetch(guest)["passwd"] == CONFIG["passwd"]
    assert "it runs Ignition, which sends no boot report" in why_wait_fails(guest)


def test_a_profiles_cloud_config_is_fatal_and_the_operator_is_told_the_fix(guest):
    guest.serve(PROFILE)
    assert fetch(guest) is None
    assert "default.yaml:2: user_data is no Ignition config" in why_wait_fails(guest)
    guest.agent.wait_for_log("""'user_data: ""'""")


def test_empty_user_data_shields_it_from_the_profile(guest):
    guest.serve(PROFILE, user_data="")
    assert not fetch(guest).get("passwd")
