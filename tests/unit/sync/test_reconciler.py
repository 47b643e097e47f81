import dataclasses

import pytest

from ovn_metadata.guest_table import Key, SyncState
from ovn_metadata.sync import reconciler
from tests.unit.sync.fakes import STEPS, World, port

RED, BLUE = Key("red", "10.0.0.1"), Key("blue", "10.0.0.1")


@pytest.fixture
def world():
    world = World()
    world.cloud.ports["a"] = ("red", port("a", RED.address))
    world.run_for(1)
    world.host.calls.clear()
    return world


def test_a_change_costs_work_for_its_own_network_alone(world):
    world.cloud.ports["b"] = ("blue", port("b", BLUE.address))
    world.run_for(10)
    assert world.host.calls == [("provision", "blue")]


def test_the_timer_repairs_drift_that_nobody_noticed(world):
    world.host.parts["red"].remove("port")
    world.run_for(reconciler.RESYNC_INTERVAL_S)
    assert (world.host.parts["red"], world.reconciler.repairs) == (set(STEPS), 1)


def test_a_partial_view_withdraws_a_guest_but_removes_nothing(world):
    world.cloud.complete = False
    del world.cloud.ports["a"]
    world.run_for(60)
    assert (world.served(), world.host.calls, world.host.published) == ({}, [], {"red"})


def test_set_up_does_not_wait_for_a_teardown(world):
    set_up, check, tear_down = world.workers
    del world.cloud.ports["a"]
    world.run_for(1, [set_up, check])
    world.cloud.ports["b"] = ("blue", port("b", BLUE.address))
    world.run_for(1, [set_up, check])
    assert tear_down.moves and world.host.published == {"blue"}


def test_a_failing_network_backs_off_alone_and_is_logged_once(world, caplog):
    world.host.failing = {("blue", "haproxy")}
    world.cloud.ports["b"] = ("blue", port("b", BLUE.address))
    world.run_for(60)
    assert 5 < world.host.calls.count(("provision", "blue")) < 12
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
        "fake blue cannot be set up, and will be retried: haproxy fails"
    ]
    assert (world.served(), world.host.published) == ({RED: "vm-a"}, {"red"})
    assert world.table.look_up(BLUE) == (None, SyncState.EXPECTING)  # for a 404 would be final
    world.run_for(90)
    assert world.table.look_up(BLUE) == (None, SyncState.SETTLED)


def test_a_refusal_is_logged_at_once_but_a_doubt_only_if_it_lasts(world, caplog):
    def warnings_after(seconds, **changes):
        caplog.clear()
        world.cloud.ports["a"] = ("red", dataclasses.replace(port("a", RED.address), **changes))
        world.run_for(seconds)
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    refused, unread = {"refusal": "no file"}, {"refusal": "unread", "is_pending": True}
    assert warnings_after(1, **unread) + warnings_after(10) == []
    assert warnings_after(1, **refused) == ["fake red: port 'a' is not answered: no file"]
    assert warnings_after(1, **unread) + warnings_after(10, **refused) == []
    assert warnings_after(10, **unread) == ["fake red: port 'a' is not answered: unread"]


def test_a_restart_leaves_the_published_networks_alone(world):
    world.restart()
    for _ in range(20):
        world.loop.step()
        assert world.host.published == {"red"}
        for worker in world.workers:
            worker.move()
    assert world.served() == {RED: "vm-a"}


def test_a_missing_address_is_in_doubt_only_while_work_is_under_way(world):
    world.restart()
    world.loop.step()
    assert world.table.look_up(RED) == (None, SyncState.STARTING)
    world.run_for(1)
    world.cloud.ports["b"] = ("blue", port("b", BLUE.address))
    world.loop.step()
    assert world.table.look_up(BLUE) == (None, SyncState.EXPECTING)
    world.run_for(1)
    assert world.table.look_up(Key("red", "10.0.0.9")) == (None, SyncState.SETTLED)


def test_a_network_that_cannot_be_removed_holds_up_no_other_of_its_batch(world):
    world.cloud.ports["b"] = ("blue", port("b", BLUE.address))
    world.run_for(1)
    world.host.failing = {("blue", "haproxy")}
    world.cloud.ports.clear()
    world.run_for(5)
    assert set(world.host.parts) == {"blue"}
