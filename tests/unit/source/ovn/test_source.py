"""The OVN source, between stand-ins for our own replica and copy of Open vSwitch."""

import dataclasses
import uuid
from types import SimpleNamespace

import pytest

from ovn_metadata.ovn.southbound.bindings import Binding, LocalBinding, Updates
from ovn_metadata.ovs.session import Position
from ovn_metadata.ovs.vswitch import Interface
from ovn_metadata.source.ovn import source
from ovn_metadata.source.ovn.last_bindings import LastBindings
from ovn_metadata.system import boot_state

NETWORK = "0b0c7c5e-6f0a-4c47-9d1b-1f2a3b4c5d6e"
GUEST = Binding("port", "", "dp", "", ("fa:16:3e:00:00:0a 10.0.0.5",), "old", "project", "", "", "")
LOCALPORT = Binding(
    *("md", "localport", "dp", "", ("fa:16:3e:00:00:02",)),
    *(f"ovnmeta-{NETWORK}", "", "10.0.0.2/24", "", ""),
)


class Host:
    """Plays both databases and the clock. `answer` is what a guest on `port` would get."""

    def __init__(self, path, interfaces=()):
        self.now, self.pings, self.searches = 1000.0, 0, 0
        self.updates, self.attachment, self.interfaces = None, None, {}
        self.database = SimpleNamespace(live=False, has_failed=False, ping=self._ping)
        vswitch = SimpleNamespace(
            loaded=True,
            system_id="hv1",
            integration_bridge="br-int",
            database=SimpleNamespace(live=True),
            subscribe=lambda subscriber: setattr(self, "notify", subscriber),
        )
        self.source = source.OvnSource(
            self, vswitch, LastBindings(path), lambda _: None, lambda: None, lambda: self.now
        )
        self.notify([(None, each) for each in interfaces])

    def _ping(self):
        self.pings += 1

    def search(self):
        self.searches += 1

    def set_chassis_name(self, name):
        pass

    def take_updates(self):
        updates = self.updates
        self.updates = updates and updates._replace(bindings={})
        return updates

    def hear(self, chassis="row", **bindings):
        self.now += 0.1
        self.database.live = True
        rows = {"md": LOCALPORT, **bindings}
        local = {row: binding and LocalBinding(binding, NETWORK) for row, binding in rows.items()}
        self.updates = Updates(local, chassis, True, self.now)

    def lose(self):
        self.database.live, self.database.has_failed = False, True
        self.updates = self.updates and Updates({}, self.updates.chassis)

    def plug(self, instance, name="tap0", key="vm-uuid", ofport=1):
        self.now += 0.1
        before, ids = self.interfaces.get(name), {"iface-id": "port", key: instance}
        row = before.uuid if before else str(uuid.uuid4())
        seen_at = before.seen_at if before and before.external_ids == ids else self.now
        self.interfaces[name] = Interface(row, name, "br-int", ofport, ids, seen_at)
        self.notify([(before, self.interfaces[name])])

    def unplug(self, name="tap0"):
        self.notify([(self.interfaces.pop(name), None)])

    def answer(self, after_s=0):
        self.now += after_s
        self.view = self.source.poll()
        self.attachment = self.view.changed.get(NETWORK, self.attachment)
        if not self.attachment:
            return None
        (port,) = self.attachment.ports
        return 503 if port.is_pending else port.refusal or port.instance


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(boot_state, "MEMORY", tmp_path)
    return tmp_path / "bindings.jsonl"


@pytest.fixture
def host(path):
    """It serves the instance `old`."""
    made = Host(path)
    made.plug("old")
    made.hear(port=GUEST)
    assert made.answer() == "old"
    return made


def test_unplugging_withdraws_a_guest_while_the_southbound_is_away(host):
    host.lose()
    assert (host.answer(3600), host.view.complete) == ("old", False)
    host.unplug()
    assert host.answer() is None


def test_a_new_plug_counts_only_once_the_southbound_has_been_heard_since(host):
    host.unplug()
    host.plug("")
    pings = host.pings
    assert (host.answer(), host.view.expecting, host.pings) == (None, True, pings + 1)
    host.hear()
    assert host.answer() == "old"


@pytest.mark.parametrize("key", ["vm-uuid", "vm-id"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_stale_server_cannot_give_a_new_guest_the_old_ones_data(host, key, in_place):
    if not in_place:
        host.unplug()
    host.plug("NEW", key=key)
    assert host.answer() is None
    host.hear()
    assert host.answer() == 503
    assert [(host.answer(step), host.searches) for step in (1, 1, 4, 60)] == [
        (503, count) for count in (0, 1, 2, 2)
    ]
    host.hear(port=GUEST._replace(device_id="new"))
    assert host.answer() == "new"
    host.hear(port=GUEST)
    assert host.answer() == 503


def test_the_old_guest_never_gets_the_data_of_the_ports_next_owner(host):
    host.hear(port=GUEST._replace(device_id="new"))
    assert host.answer() == 503
    host.plug("new", "tap1")
    host.hear()
    assert host.answer() == 503, "its tap is still there"
    host.plug("old", ofport=-1)
    assert host.answer() == "new"


def test_a_port_that_is_bound_in_time_is_not_searched_for(host):
    assert (host.answer(60), host.searches) == ("old", 0)


def test_an_external_port_waits_while_the_southbound_is_silent_or_away(path):
    host = Host(path)
    host.hear(port=GUEST._replace(type="external"))
    assert (host.answer(), host.pings) == ("old", 0)
    assert (host.answer(source.EXTERNAL_FRESH_S - 1), host.pings) == ("old", 1)
    assert host.answer(2) == 503
    host.hear()
    assert host.answer() == "old"
    host.lose()
    assert host.answer() == 503
    restarted = Host(path)
    restarted.lose()
    assert restarted.answer() == 503


def test_after_a_restart_the_last_bindings_stand_in_for_the_same_plug_alone(host, path):
    same = host.interfaces["tap0"]
    other_row = dataclasses.replace(same, uuid="another")
    other_guest = dataclasses.replace(same, external_ids={"iface-id": "port", "vm-id": "new"})
    for interface, answer in [(same, "old"), (other_row, None), (other_guest, 503)]:
        restarted = Host(path, [interface])
        assert restarted.answer() is None
        assert restarted.answer(source.WAIT_TIMEOUT_S + 1) == answer
        assert not restarted.view.complete
    restarted.hear()
    assert restarted.answer() is None, "the first full view replaces them"


def test_a_restart_keeps_how_far_the_clusters_log_was_read(host, path):
    host.database.position = Position("cluster", 42, 7.0)
    host.hear(port=GUEST._replace(project="another"))
    host.answer()
    assert Host(path).database.position == ("cluster", 42, 7.0)


def test_nothing_is_removed_while_a_rebuilt_southbound_fills_again(host):
    assert host.answer(source.BINDING_TIME_S + 1) == "old" and host.view.complete
    host.hear(chassis="new row", port=None)
    for after_s, is_complete in [(0, False), (source.LONGEST_WAIT_S - 1, False), (2, True)]:
        assert (host.answer(after_s), host.view.complete) == (None, is_complete)
