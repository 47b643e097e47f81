import os
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.guest_table import Barrier, Entry, Key, Owner, Reader, SyncState, Writer
from ovn_metadata.model import Address, Guard, Port
from ovn_metadata.system import boot_state

KEY, OWNER = Key("net", "10.0.0.5"), Owner("namespace", "net")


@pytest.fixture(scope="module")
def shared():
    writer = Writer()
    return writer, Reader(writer.descriptors)


def test_the_reader_sees_every_table_as_soon_as_it_is_written():
    writer = Writer()
    reader = Reader(writer.descriptors)
    assert reader.look_up(KEY) == (None, SyncState.STARTING)
    for number in range(50):
        writer.put(OWNER, {KEY: Entry(Port("p\n", f"vm{number:02}", "é"))})
        writer.flush(SyncState.SETTLED)
        if number % 3 == 0:
            assert reader.look_up(KEY)[0][:5] == ("net", "p\n", f"vm{number:02}", "é", "")
    writer.put(OWNER, {})
    writer.flush(SyncState.EXPECTING)
    assert reader.look_up(KEY) == (None, SyncState.EXPECTING)


def test_a_table_whose_writer_is_stuck_in_the_middle_knows_nobody(monkeypatch):
    writer = Writer()
    reader = Reader(writer.descriptors)
    writer.put(OWNER, {KEY: Entry(Port("p", "vm", "project"))})
    writer.flush(SyncState.SETTLED)
    assert reader.look_up(KEY)[0]
    writer.put(OWNER, {})
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("builtins.open", None)
        writer.flush(SyncState.SETTLED)
    assert reader.look_up(KEY) == (None, SyncState.STARTING)


def test_a_reader_cannot_write(shared):
    with pytest.raises(OSError):
        os.pwrite(shared[0].descriptors[0], b"x", 0)


@pytest.mark.parametrize("barrier", Barrier)
def test_it_is_marked_as_synced_on_request_and_only_as_of_then(barrier):
    writer = Writer()
    reader = Reader(writer.descriptors)

    def mark_once():
        writer.wait_until_asked(barrier)
        writer.mark_synced(barrier, time.monotonic())

    before = time.monotonic()
    agent = threading.Thread(target=mark_once)
    agent.start()
    reader.is_synced(barrier, before)
    agent.join()
    assert reader.is_synced(barrier, before)
    assert not reader.is_synced(barrier, time.monotonic())
    assert not reader.is_synced(Barrier(1 - barrier), before)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["vm", "vm2"]))))
def test_the_reader_follows_any_sequence_of_tables(shared, tables):
    writer, reader = shared
    for table in tables:
        writer.put(OWNER, {Key("net", ip): Entry(Port("p", vm, "")) for ip, vm in table.items()})
        writer.flush(SyncState.SETTLED)
        assert {key.address: guest.instance for key, guest in reader.guests().items()} == table


def test_a_caller_has_the_strictest_guard_and_a_plug_that_a_reboot_changes(tmp_path, monkeypatch):
    port = Port("p", "vm", "shop", "7", addresses=(Address("10.0.0.2", ""),), guard=Guard(3))
    monkeypatch.setattr(boot_state, "BOOT_ID", tmp_path / "boot_id")
    callers = []
    for boot, address in [("first", "10.0.0.2"), ("second", "10.0.0.20")]:
        boot_state.BOOT_ID.write_text(boot)
        writer = Writer()
        writer.put(Owner("tap", "net"), {KEY: Entry(port)})
        writer.flush(SyncState.SETTLED)
        guest, _ = Reader(writer.descriptors).look_up(KEY)
        callers.append(guest.caller(address, Guard(5, True)))
    assert [(each.plug, each.is_confirmed, each.guard) for each in callers] == [
        ("first/7", True, Guard(3, True)),
        ("second/7", False, Guard(3, True)),
    ]
