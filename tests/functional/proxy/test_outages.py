"""A boot does not fail because something else is away for a while."""

from concurrent.futures import ThreadPoolExecutor

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import new_id
from tests.functional.checks import kill, listed, serve, warnings
from tests.functional.traffic import SteadyRequests
from tests.sandbox.nova import Answer


def test_no_request_fails_while_the_southbound_is_away_even_over_restarts(
    cloud, host, agent, guest
):
    leaving = cloud.add_guest(guest.port.network, 11)
    serve(agent, guest, leaving, settings={"ovn.ovsdb_retry_max_interval": 1})
    haproxies = agent.haproxies()
    with SteadyRequests(guest) as requests:
        cloud.sb.kill()
        agent.wait_for_log("waiting for OVN_Southbound")
        host.unplug(leaving)
        wait(lambda: listed(agent) == {guest.instance}, "the revocation")
        for _ in range(2):
            agent.kill()
            agent.start()
            requests.wait_for_more(3)
        assert listed(agent) == {guest.instance}
        cloud.sb.start()
        cloud.add_guest(cloud.add_network()).wait_served()
    assert set(haproxies) < set(agent.haproxies())


def test_a_host_that_lost_its_namespaces_is_rebuilt_without_the_southbound(
    cloud, host, agent, guest
):
    serve(agent, guest)
    with cloud.sb.freeze():  # it accepts connections, and says nothing
        agent.kill()
        agent.kill_all()
        host.run(["ip", "netns", "delete", guest.port.network.namespace])
        agent.start()
        guest.wait_served()


def test_a_file_that_could_not_be_written_brings_back_no_identity(cloud, host, agent, guest):
    host.names_instances = False  # so that the southbound alone says whose a port is
    revoked, state = cloud.add_guest(guest.port.network, 11), agent.state.private
    serve(agent, guest, revoked)
    previous = revoked.instance
    wait(lambda: previous in agent.state.last_bindings.read_text(), "the file")
    host.run(f"mount --bind {state} {state}; mount -o remount,ro,bind {state}")
    revoked.port.instance = new_id()  # its OVS port stays, so only the southbound tells
    cloud.update_port(revoked.port)
    revoked.wait_served()
    agent.wait_for_log("bindings.jsonl: Read-only file system")
    agent.kill()
    cloud.sb.kill()
    host.run(["umount", "--lazy", state])
    assert previous in agent.state.last_bindings.read_text()
    serve(agent, guest, revoked)
    assert listed(agent) == {guest.instance, revoked.instance}


def test_a_get_is_sent_again_when_the_proxy_dies_but_a_post_is_not(agent, nova, guest):
    def arrivals(method):
        return [(r["method"], r["path"]) for r in nova.requests].count((method, "/slow"))

    serve(agent, guest)
    nova.answers["/slow"] = Answer(delay_s=600)
    with ThreadPoolExecutor() as pool:
        get = pool.submit(guest.get, "/slow")
        post = pool.submit(guest.get, "/slow", method="POST", body=b"password")
        wait(lambda: arrivals("GET") and arrivals("POST"), "both to reach Nova")
        nova.answers.clear()
        kill(agent.proxies())
    assert get.result().instance == guest.instance
    assert post.result().status == 502
    assert (arrivals("GET"), arrivals("POST")) == (2, 1)


def test_nova_being_slow_or_down_costs_a_504_or_503_and_nothing_afterwards(agent, nova, guest):
    serve(agent, guest, settings={"metadata_haproxy.timeout_server": 3})
    nova.answers["/slow"] = Answer(delay_s=600)
    assert guest.get("/slow").status == 504
    assert [request["path"] for request in nova.requests].count("/slow") == 1
    assert guest.get("/next").seen["path"] == "/next"

    nova.stop()
    replies = [guest.get("/new", v6=v6) for v6 in (False, True) * 20]
    assert {(reply.status, reply.headers.get("retry-after")) for reply in replies} == {(503, "1")}
    assert len(warnings(agent, "refused")) <= 1
    nova.start()
    assert [guest.get().instance for _ in range(5)] == [guest.instance] * 5
