"""Secrets and certificates that change under running agents."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

from ovn_metadata.sandbox.database import Database
from ovn_metadata.sandbox.host import FIRST_HOST_IP
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority
from tests.functional.traffic import SteadyRequests

CLOUD_INIT = {"User-Agent": "Cloud-Init/22.4.2"}


def boot(guest):
    """Return the statuses of the documents that cloud-init needs."""
    paths = ["", "/latest/meta_data.json", "/latest/user_data", "/latest/network_data.json"]
    return {guest.get(f"/openstack{path}", headers=CLOUD_INIT).status for path in paths}


def install(authority, name, directory):
    """Replace the files of a client or a server. Return the key, the certificate and the CA's."""
    identity, paths = authority.issue(name), [directory / f"{name}.{n}" for n in range(3)]
    for source, path in zip(
        (identity.key, identity.certificate, authority.certificate), paths, strict=True
    ):
        shutil.copy(source, path)
    return paths


def test_a_boot_between_novas_new_secret_and_the_hosts_reload_is_whole(fleet, nova):
    agent = fleet.agents[1]
    agent.start()
    running = fleet.boot(agent.host)
    running.wait_served()
    assert boot(running) == {200}
    booting = fleet.boot(agent.host, running.port.network, 11)
    assert agent.tool("wait", booting.port.name).returncode == 0
    wait(lambda: booting.instance in agent.listed(), "the guest to be known")
    nova.secret = "new"
    with ThreadPoolExecutor() as pool:
        statuses = pool.submit(boot, booting)
        wait(
            lambda: any(each["instance"] == booting.instance for each in nova.requests), "a refusal"
        )
        agent.configure({"metadata_proxy_shared_secret": "new"})
        agent.send_signal(signal.SIGHUP)
        assert statuses.result() == {200}


def test_novas_certificates_are_replaced_without_a_signal(fleet, host, nova):
    def rotate(name):
        authority = Authority(host, name)
        nova.start(authority.issue(FIRST_HOST_IP), authority.certificate)
        return install(authority, "client", host.directory)

    options = ["nova_client_priv_key", "nova_client_cert", "auth_ca_cert"]
    agent, files = fleet.agents[1], dict(zip(options, rotate("old"), strict=True))
    agent.start({"nova_metadata_protocol": "https", **files})
    fleet.boot(agent.host).wait_served()
    rotate("new")
    fleet.boot(agent.host).wait_served()


def test_the_southbounds_authority_is_replaced_without_a_signal(cloud, fleet, host):
    def rotate(name):
        authority = Authority(host, name)
        return [install(authority, each, host.directory) for each in (FIRST_HOST_IP, "client")]

    (key, certificate, ca), own = rotate("old")
    tls = ["--remote=pssl:6642", "-p", key, "-c", certificate, "-C", ca]
    relay = Database(host, "relay", "OVN_Southbound", host.directory / "relay.sock", *tls)
    relay.relay(cloud.southbound)
    options = [f"ovn.ovn_sb_{name}" for name in ("private_key", "certificate", "ca_cert")]
    agent, files = fleet.agents[1], dict(zip(options, own, strict=True))
    agent.start({"ovn.ovn_sb_connection": f"ssl:{FIRST_HOST_IP}:6642", **files})
    running = fleet.boot(agent.host)
    running.wait_served()
    with SteadyRequests(running):
        rotate("new")
        relay.restart()
        fleet.boot(agent.host).wait_served()
