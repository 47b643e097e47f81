"""Both sides of the hand-over of instances, on a real socket and a real guest table."""

from types import SimpleNamespace

import pytest

from ovn_metadata import guest_table
from ovn_metadata.agent.agent_socket import AgentSocket
from ovn_metadata.config import State
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.proxy.backends.local import handover
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.store.directory import tracker, watches
from ovn_metadata.store.instance import Domain
from ovn_metadata.system import control, files
from tests.unit.store.conftest import stop
from tests.unit.store.samples import ID


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "CATCH_UP_S", 60)
    monkeypatch.setattr(handover, "FRESH_S", 3600)
    config = SimpleNamespace(instance_dir=tmp_path / "instances", state=State(tmp_path / "state"))
    vars(config).update(libvirt_uri="", identity=None, has_remote_backend=False, backlog=8)
    config.state.create()
    config.instance_dir.mkdir()
    (config.instance_dir / "a.yaml").write_text("id: a\nuser_data: first")
    parts, table, answers, ask = Parts(config, lambda: None), guest_table.Writer(), [], control.ask
    AgentSocket(parts, table).ensure()
    parts.start()
    monkeypatch.setattr(control, "ask", lambda *a, **k: answers.append(ask(*a, **k)) or answers[-1])
    proxy = handover.Handover(guest_table.Reader(table.descriptors), config.state.agent_socket)
    yield SimpleNamespace(
        look_up=proxy.look_up, answers=answers, directory=parts.instances, state=config.state
    )
    stop(parts.instances)


def test_the_next_request_sees_each_edit(host):
    for number in range(100):
        files.replace(host.directory.path / "a.yaml", b"id: a\nuser_data: n%d" % number)
        assert host.look_up("a").user_data == host.look_up("a").user_data == b"n%d" % number
    files.replace(host.directory.path / "a.yaml", b"id: a\nuser_dta: x")
    assert "a.yaml:2: unknown key" in host.look_up("a")
    assert host.look_up("stranger") == ""


def test_the_next_request_sees_a_domain_go(host):
    host.directory.set_domains({ID: Domain(ID, "web1")})
    assert host.look_up(ID).name == "web1"
    host.directory.set_domains({ID: None})
    assert host.look_up(ID) == ""


def test_a_request_normally_costs_no_round_trip_and_a_renewal_no_copy(host, monkeypatch):
    def is_kept():
        host.answers.clear()
        return all(host.look_up("a").user_data == b"first" for _ in range(5)) and not host.answers

    wait(is_kept, "requests that the agent does not see")
    monkeypatch.setattr(handover, "FRESH_S", 0)
    assert (host.look_up("a").user_data, host.answers) == (b"first", [{}])


def test_a_write_that_inotify_misses_is_seen_at_the_renewal(host, monkeypatch):
    assert host.look_up("a").user_data == b"first"
    changed = watches.Watches.changed
    monkeypatch.setattr(watches.Watches, "changed", lambda self: changed(self) & set())
    monkeypatch.setattr(handover, "FRESH_S", 0)
    files.replace(host.directory.path / "a.yaml", b"id: a\nuser_data: second")
    assert host.look_up("a").user_data == b"second"


def test_the_proxy_keeps_no_more_than_its_limit(host, monkeypatch):
    monkeypatch.setattr(handover, "MAX_KEPT_BYTES", 1)
    files.replace(host.directory.path / "b.yaml", b"id: b")
    assert [host.look_up(id).id for id in "aba"] == list("aba")
    assert all("instance" in answer for answer in host.answers[:3])
    assert len(host.answers) == 3


def test_with_no_agent_the_request_is_left_to_the_next_proxy(host):
    host.state.agent_socket.unlink()
    with pytest.raises(ConnectionAbortedError):
        host.look_up("a")
