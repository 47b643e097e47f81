"""The keys by which neutron-server knows us."""

import pytest

from ovn_metadata.ovn.southbound import chassis
from ovn_metadata.ovn.southbound.chassis import METADATA_AGENT, OVN_AGENT, Heartbeat


def test_the_ids_are_those_that_neutrons_agents_derive():
    assert METADATA_AGENT.id_on("compute-0") == "eca540f8-aa0d-50f2-baf6-185d2a9cb948"
    assert OVN_AGENT.id_on("compute-0") == "fff193a3-3ddf-5641-8178-b95c12e8e101"


@pytest.mark.parametrize("now", [0, 1e6])
def test_the_keys_of_a_neutron_ovn_agent_stay_however_long_it_is_silent(now):
    ids = {OVN_AGENT.id_key: "theirs", OVN_AGENT.heartbeat_key: "1"}
    edits = Heartbeat("metadata-agent", 75).edits(ids, "hv", 9, now)
    assert edits == {
        METADATA_AGENT.id_key: METADATA_AGENT.id_on("hv"),
        METADATA_AGENT.heartbeat_key: "9",
    }


def test_a_ping_is_echoed_at_a_random_moment_within_ten_seconds():
    heartbeat, key = Heartbeat("metadata-agent", 75), METADATA_AGENT.heartbeat_key
    heartbeat.edits({key: "1"}, "hv", 1, 0)
    assert heartbeat.edits({key: "1"}, "hv", 2, 100)[key] == "1"
    assert 100 < heartbeat.echo_at <= 110
    assert heartbeat.edits({key: "1"}, "hv", 2, 110)[key] == "2"


OURS = {chassis.VERSION_KEY: "2.0.0", chassis.STATE_KEY: "stopped@7"}
AS_METADATA = {chassis.METADATA_AGENT.id_key: "id", chassis.METADATA_AGENT.heartbeat_key: "7"}
AS_OVN = {chassis.OVN_AGENT.id_key: "id", chassis.OVN_AGENT.heartbeat_key: "7"}


def test_our_version_and_state_do_not_count_once_another_agent_has_echoed():
    assert chassis.record_in(OURS | AS_METADATA) == (7, "2.0.0", chassis.STOPPED, False)
    rolled_back = OURS | AS_METADATA | {chassis.METADATA_AGENT.heartbeat_key: "8"}
    assert chassis.record_in(rolled_back) == chassis.Record(8)
    assert chassis.record_in({chassis.OVN_AGENT.heartbeat_key: "²"}) == chassis.Record()


def test_neutron_ovn_agents_keys_are_ours_only_if_we_stood_in_for_it():
    assert set(chassis.own_keys_in(OURS | AS_OVN)) == {*OURS, *AS_OVN}
    assert set(chassis.own_keys_in(OURS | AS_METADATA | AS_OVN)) == {*OURS, *AS_METADATA}
    assert chassis.own_keys_in(AS_OVN) == []
