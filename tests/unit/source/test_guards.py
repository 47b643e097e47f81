import threading
from types import SimpleNamespace

import pytest

from ovn_metadata.config import State
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.guest_table import Barrier
from ovn_metadata.model import Attachment, Guard, Port
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.source import guards
from ovn_metadata.source.base import View
from ovn_metadata.store.directory import tracker
from ovn_metadata.system import files
from tests.unit.store.conftest import stop

GUARDED = b"id: guest\nguard: {hop_limit: 2}\n"
PORTS = Port("p1", "guest", "shop"), Port("p2", "neighbour", "shop")


@pytest.fixture
def start(tmp_path):
    """Starts as an agent does. Returns a function that gives each port's guard, or its refusal."""
    (tmp_path / "instances").mkdir()
    (tmp_path / "instances/a.yaml").write_bytes(GUARDED)
    config = SimpleNamespace(
        instance_dir=tmp_path / "instances", libvirt_uri="", state=State(tmp_path)
    )
    started = []

    def begin():
        started.append(parts := Parts(config, lambda: None))
        views, ports = iter([View({"net": Attachment("net", PORTS)})]), []
        source = guards.GuardedSource(SimpleNamespace(poll=lambda: next(views, View({}))), parts)
        parts.start()

        def outcomes():
            parts.catch_up(Barrier.EVENTS)
            if attachment := source.poll().changed.get("net"):
                ports[:] = attachment.ports
            return [port.refusal if port.is_pending else port.guard for port in ports]

        wait(outcomes, "the first view")
        return outcomes

    yield begin
    for parts in started:
        stop(parts.instances)


def test_the_first_view_has_the_guard_and_a_copy_can_only_tighten_it(start, tmp_path):
    outcomes = start()
    assert outcomes() == [Guard(2), Guard()]
    files.replace(tmp_path / "instances/b.yaml", b"id: guest\nguard: {refuse_forwarded: true}")
    wait(lambda: outcomes() == [Guard(2, True), Guard()], "both guards")
    for path in (tmp_path / "instances").iterdir():
        path.unlink()
    wait(lambda: outcomes() == [Guard(), Guard()], "the guard to go with its file")


@pytest.mark.parametrize("broken", [GUARDED + b"hostnme: a", b"["])
def test_a_guest_waits_while_its_guards_file_is_broken_also_after_a_restart(
    start, tmp_path, broken
):
    outcomes = start()
    wait((tmp_path / "guards.json").exists, "the record")
    files.replace(tmp_path / "instances/a.yaml", broken)
    wait(lambda: "a.yaml:" in outcomes()[0], "the refusal")
    outcomes = start()
    refusal, neighbours = outcomes()
    assert ("a.yaml:" in refusal, neighbours) == (True, Guard())
    files.replace(tmp_path / "instances/a.yaml", GUARDED)
    wait(lambda: outcomes() == [Guard(2), Guard()], "the guard")


def test_a_directory_that_hangs_from_the_start_stops_only_guarded_guests(
    start, tmp_path, monkeypatch
):
    start()
    wait((tmp_path / "guards.json").exists, "the record")
    is_back, listing = threading.Event(), tracker.Tracker._changed_names
    monkeypatch.setattr(tracker, "HUNG_AFTER_S", 0.1)
    monkeypatch.setattr(guards, "HOLD_S", 0.1)
    monkeypatch.setattr(
        tracker.Tracker, "_changed_names", lambda self: is_back.wait(60) and listing(self)
    )
    try:
        outcomes = start()
        wait(lambda: outcomes()[1] == Guard(), "the neighbour")
        assert "have been read yet" in outcomes()[0]
    finally:
        is_back.set()
    wait(lambda: outcomes() == [Guard(2), Guard()], "the guard")
