"""The keys by which neutron-server knows us."""

import math

from ovn_metadata.ovn.southbound.chassis import METADATA_AGENT, OVN_AGENT, Heartbeat

DOWN_TIME_S = 75


def removed(heartbeat, their_echo, ping, now):
    ids = {OVN_AGENT.id_key: "theirs", OVN_AGENT.heartbeat_key: str(their_echo)}
    ids[METADATA_AGENT.heartbeat_key] = str(ping)
    return {key for key, value in heartbeat.edits(ids, "hv", ping, now).items() if value is None}


def test_the_ids_are_those_that_neutrons_agents_derive():
    assert METADATA_AGENT.id_on("compute-0") == "eca540f8-aa0d-50f2-baf6-185d2a9cb948"
    assert OVN_AGENT.id_on("compute-0") == "fff193a3-3ddf-5641-8178-b95c12e8e101"


def test_a_neutron_ovn_agent_keeps_its_keys_while_nobody_pings_or_it_echoes_however_late():
    heartbeat = Heartbeat("metadata-agent", DOWN_TIME_S)
    assert not removed(heartbeat, 1, 1, 0) and not removed(heartbeat, 1, 1, 1000)
    assert heartbeat.next_at(1000) == math.inf
    for ping in range(2, 20):
        assert not removed(heartbeat, ping - 1, ping, 1000 + 40 * ping)


def test_it_loses_them_once_it_has_left_a_ping_unanswered_for_the_down_time():
    heartbeat = Heartbeat("metadata-agent", DOWN_TIME_S)
    assert not removed(heartbeat, 1, 2, 100) and not removed(heartbeat, 1, 3, 174)
    assert heartbeat.next_at(174) == 175
    assert removed(heartbeat, 1, 3, 175) == {OVN_AGENT.id_key, OVN_AGENT.heartbeat_key}
