"""What a service manager does to the agent: health probes, and SIGHUP."""

import http.client
import signal
import socket

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.nova import PORT, Answer, Nova
from tests.functional.traffic import SteadyRequests
from tests.functional.trust.checks import serve, warnings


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
