"""A host that runs the last release is upgraded with pip and a restart, while its guests ask.

The sudoers line, the rootwrap files, the unit, the state and each haproxy are the release's.
"""

import configparser
import contextlib
import json
import shlex
from pathlib import Path

import pytest

from ovn_metadata.config import State
from ovn_metadata.sandbox.machine import wait
from tests.functional import rigs
from tests.functional.agent.test_service import AS_AGENT, CONFIG, UNIT, open_the_way_to_our_code
from tests.functional.traffic import SteadyRequests
from tests.system.upgrade.prepare import PIP_IN_PREFIX, PREFIX, WHEELS

TOOL = PREFIX / "bin/ovn-metadata"
STATE_PATH = Path("/var/lib/ovn-metadata")
PASSWORD = "/openstack/latest/password"


@pytest.fixture
def service(cloud, host, agent, need):
    """The agent, as the release's `install` sets it up in the sandbox's own /etc and /var/lib."""
    need("sudo", "systemd-sysusers")
    assert TOOL.exists(), "run 'python -m tests.system.upgrade.prepare' first"
    open_the_way_to_our_code(host)
    host.run(f"""cp -a /etc /run/etc; mount --bind /run/etc /etc
        cp -a {PREFIX} /run/prefix; mount -t tmpfs -o mode=755 tmpfs {PREFIX}
        cp -a /run/prefix/. {PREFIX}
        mount -t tmpfs -o mode=755 tmpfs /var/lib; mount -t tmpfs tmpfs /var/log
        find /etc -depth -path '*ovn-metadata*' -delete
        echo "127.0.0.1 $(uname -n)" >> /etc/hosts
        {TOOL} install""")
    admit_agent(host)
    unit = configparser.RawConfigParser()
    unit.read(UNIT)
    agent.command = [*AS_AGENT, *shlex.split(unit["Service"]["ExecStart"])]
    agent.config_path, agent.state_path = CONFIG, STATE_PATH
    agent.instance_dir, agent.state = STATE_PATH / "instances", State(STATE_PATH / "ovn-metadata")
    agent.configure({"state_path": STATE_PATH, "metadata_proxy_user": "ovn-metadata-proxy"})
    return agent


def admit_agent(host):
    for path in ["/run/openvswitch/db.sock", "/run/ovn/ovnsb_db.sock"]:
        host.run(f"chgrp ovn-metadata {path}; chmod g+w {path}")


@pytest.mark.parametrize(
    ("names", "backend"),
    [(["namespace", "macvtap-bridge"], "nova"), (["flow", "bridge", "tap"], "local")],
    ids=["namespace,macvtap", "flow,bridge,tap"],
)
def test_no_request_fails(request, cloud, host, service, names, backend):
    def add_guests(number):
        guests = [rig.add_guest(number) for rig in chosen]
        if backend == "local":
            service.write_instance(guests[0].port.instance_file())
        return guests

    def status():
        return json.loads(host.attempt([TOOL, "status", "--format=json"]).stdout)

    chosen = [rigs.discover()[name](request) for name in names]
    for rig in chosen:
        request.addfinalizer(rig.close)
    guests = add_guests(10)
    datapaths = ",".join(rig.datapath for rig in chosen)
    service.start({"metadata.datapaths": datapaths, "metadata.backend": backend})
    for guest in guests:
        guest.wait_served()
    wait(lambda: status()["ok"] and cloud.published(), "the release to serve them all")
    if backend == "local":
        assert guests[0].get(PASSWORD, method="POST", body=b"c2VjcmV0").status == 200
    haproxies = len(service.haproxies())

    with contextlib.ExitStack() as stack:
        asking = [stack.enter_context(SteadyRequests(guest)) for guest in guests]
        (wheel,) = WHEELS.glob("*.whl")
        host.run([*PIP_IN_PREFIX, "install", "--no-index", "--no-deps", "--force-reinstall", wheel])
        assert list(PREFIX.glob("lib/*/site-packages/ovn_metadata/agent/datapaths.py"))
        assert service.stop() == 0
        cloud.sb.stop()  # so the guest on OVN is known from the release's bindings.jsonl alone
        service.start()
        for requests in asking:
            requests.wait_for_more()
        cloud.sb.start()
        admit_agent(host)
        for guest in add_guests(11):
            guest.wait_served()
        wait(lambda: status()["ok"], "a fine status")

    if backend == "local":
        assert guests[0].get(PASSWORD).body == b"c2VjcmV0"
    wait(lambda: len(service.haproxies()) == haproxies, "any haproxy that was replaced to end")
    assert "Traceback" not in service.log()
    service.stop()
    host.run([*AS_AGENT, TOOL, "cleanup"])
    assert (host.namespaces(), service.haproxies()) == ([], [])
