"""What an operator does to a running agent: health probes, reloads and rotations."""

import http.client
import os
import shutil
import signal
import socket

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority
from tests.functional.checks import serve, warnings
from tests.functional.traffic import SteadyRequests
from tests.sandbox.nova import PORT, Answer, Nova


def health_probe(path):
    """Ask as openstack-helm's liveness probe does."""
    client = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as client.sock:
        client.sock.settimeout(30)
        if client.sock.connect_ex(str(path)):
            return None
        client.request("GET", "/", headers={"X-Forwarded-For": METADATA_IPV4})
        return client.getresponse().status


def test_a_health_probe_gets_404_before_the_first_sync_and_leaves_no_warning(
    cloud, host, agent, nova, guest
):
    path = host.directory / "kolla/metadata_proxy"
    with cloud.sb.freeze():
        agent.start({"metadata_proxy_socket": path})
        assert wait(lambda: health_probe(path), "the socket") == 404
    guest.wait_served()
    before, asked = warnings(agent), len(nova.requests)
    assert [health_probe(path) for _ in range(3)] == [404] * 3
    path.unlink()
    assert wait(lambda: health_probe(path), "a deleted socket to come back") == 404
    assert len(nova.requests) == asked
    assert [line for line in warnings(agent)[len(before) :] if "proxy has ended" not in line] == []


def test_sighup_reloads_the_log_level_the_secret_and_novas_address(agent, nova, guest):
    successor = Nova(PORT + 1)
    successor.secret = "the-next-secret"
    nova.answers["/slow"] = Answer(delay_s=1)
    serve(agent, guest)
    processes = set(agent.processes())
    assert " DEBUG " not in agent.log()
    with SteadyRequests(guest), SteadyRequests(guest, path="/slow", method="POST", body=b"x"):
        agent.configure({"nova_metadata_port": "a typing error"})
        agent.send_signal(signal.SIGHUP)
        agent.wait_for_log("keeping the configuration")

        agent.configure(
            {
                "debug": True,
                "nova_metadata_port": successor.port,
                "metadata_proxy_shared_secret": successor.secret,
            }
        )
        agent.send_signal(signal.SIGHUP)
        wait(lambda: successor.requests, "the other Nova to be asked")
        agent.wait_for_log(" DEBUG ")
    assert processes <= set(agent.processes())
    assert successor.secret not in agent.log()
    successor.stop()


def condition_kinds(agent):
    return [each["kind"] for each in agent.status()["conditions"]]


def test_a_reload_that_would_take_a_restart_is_refused_whole_and_by_name(agent, nova, guest):
    serve(agent, guest)
    agent.configure({"metadata.instance_dir": "/run/moved", "metadata_proxy_shared_secret": "x"})
    done = agent.tool("reload")
    assert done.returncode == 1
    assert "[metadata] instance_dir: a change takes a restart" in done.stderr
    assert (guest.get().instance, condition_kinds(agent)) == (guest.instance, ["reload_refused"])
    nova.secret = "x"
    agent.configure({"metadata.instance_dir": None})
    assert (agent.tool("reload").returncode, condition_kinds(agent)) == (0, [])
    guest.wait_served()


def test_replaced_processes_run_on_the_accepted_settings_whatever_the_files_say(
    cloud, agent, guest
):
    serve(agent, guest)
    agent.config_path.write_text("[DEFAULT\n")
    for name in ("helper", "proxy"):
        os.kill(agent.status()[name]["pid"], signal.SIGKILL)
        wait(lambda name=name: agent.status()[name]["restarts"], f"another {name}")
    cloud.add_guest(cloud.add_network()).wait_served()


def test_replaced_tls_files_apply_with_no_signal_once_they_match(host, agent, nova, guest):
    options = ["auth_ca_cert", "nova_client_cert", "nova_client_priv_key"]
    paths = [host.directory / name for name in options]

    def files_of_a_new_nova(name):
        authority = Authority(host, name)
        nova.start(authority.issue("127.0.0.1"), authority.certificate)
        return list(zip([authority.certificate, *authority.issue("client")], paths, strict=True))

    for source, path in files_of_a_new_nova("old"):
        shutil.copy(source, path)
    files = dict(zip(options, paths, strict=True))
    serve(agent, guest, settings={"nova_metadata_protocol": "https", **files})
    *certificates, key = files_of_a_new_nova("new")
    for source, path in certificates:
        shutil.copy(source, path)
    wait(lambda: condition_kinds(agent) == ["tls_files"], "the key that does not match")
    shutil.copy(*key)
    wait(lambda: not condition_kinds(agent), "the files to be taken")
    assert wait(lambda: guest.probe(path="/unseen").instance, "an answer") == guest.instance
