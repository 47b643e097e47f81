"""No request fails, and nothing is rebuilt, while our processes come and go."""

from tests.functional.checks import kill
from tests.functional.traffic import SteadyRequests


def test_no_request_fails_while_the_agent_restarts_or_is_killed(rig):
    [guest] = rig.serve(10)
    haproxies = rig.agent.haproxies()
    with SteadyRequests(guest) as requests:
        assert rig.agent.stop() == 0
        rig.agent.start()
        rig.add_guest(11).wait_served()

        kill(rig.agent.proxies())
        requests.wait_for_more()

        rig.agent.kill()
        rig.agent.start()
        rig.add_guest(12).wait_served()
    assert set(haproxies) <= set(rig.agent.haproxies())


def test_a_dead_haproxy_is_started_again(rig):
    [guest] = rig.serve(10)
    kill(rig.agent.haproxies())
    guest.wait_served()
