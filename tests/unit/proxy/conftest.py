import dataclasses
import threading
import time

import pytest
import webob

from ovn_metadata import guest_table
from ovn_metadata.guest_table import Barrier, Entry, Owner, SyncState
from ovn_metadata.http import wire
from ovn_metadata.model import Port
from ovn_metadata.proxy import boot, memory, probe, stage
from ovn_metadata.proxy.activity import Activity
from ovn_metadata.proxy.app import Application
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Context
from ovn_metadata.proxy.stages import forward, identify
from ovn_metadata.system import conditions
from tests.unit.proxy.rig import NETWORK, Rig


class Proxy:
    """All the stages and a real guest table, with no sockets. It is its own backend and agent."""

    def __init__(self):
        self.writer, self.access_log = guest_table.Writer(), []
        self.meanwhile, self._is_closed = lambda: None, False
        self.before_syncing = dict.fromkeys(Barrier, lambda: True)  # false: it does not
        table = guest_table.Reader(self.writer.descriptors)
        self.app = Application(Context(table, self, Activity(self.access_log.append)))
        for barrier in Barrier:
            threading.Thread(target=self._mark_synced, args=[barrier], daemon=True).start()

    def _mark_synced(self, barrier):
        while not self._is_closed:
            self.writer.wait_until_asked(barrier)
            began = time.monotonic()
            if self.before_syncing[barrier]():
                self.writer.mark_synced(barrier, began)

    def close(self):
        """End the threads, which would keep the table's descriptors open."""
        self._is_closed = True
        for barrier in Barrier:
            self.app.context.table.ask(barrier)

    def answer(self, request, caller):
        self.meanwhile()
        return webob.Response(json=caller)

    def table(self, owners, sync_state=SyncState.SETTLED, refusal="", **fields):
        self.writer.put(
            Owner("namespace", NETWORK),
            {
                key: Entry(
                    dataclasses.replace(Port("port", instance, "project"), **fields), refusal
                )
                for key, instance in owners.items()
            },
        )
        self.writer.flush(sync_state)

    def ask(self, key, path="/a?secret", method="GET", **headers):
        request = webob.Request.blank(
            path,
            {"REQUEST_URI": path, "REQUEST_METHOD": method},
            headers={wire.SCOPE: key.scope, wire.SOURCE: key.address, **headers},
        )
        return request.get_response(self.app)


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.setattr(identify, "WAIT_TIMEOUT_S", dict.fromkeys(SyncState, 0.02))
    monkeypatch.setattr(conditions, "_details", {})
    yield (made := Proxy())
    made.close()


@pytest.fixture
def rig(proxy, monkeypatch):
    for name, seconds in {"FIRST_PAUSE_S": 0.02, "LONGEST_PAUSE_S": 0.05, "TICK_S": 0.02}.items():
        monkeypatch.setattr(forward, name, seconds)
    monkeypatch.setattr(stage, "CONTINUE_EVERY_S", 0.05)
    # These never run out, so that a busy machine changes no outcome.
    for name in ("SLOW_S", "LAST_GOOD_AFTER_S", "LONGEST_SILENCE_S"):
        monkeypatch.setattr(forward, name, 600)
    for name in ("IDLE_S", "OTHER_CLIENTS_IDLE_S"):
        monkeypatch.setattr(boot, name, 600)
    monkeypatch.setattr(probe, "FIRST_CHECK_S", (600, 600))
    monkeypatch.setattr(memory, "_bodies", type(memory._bodies)())
    rig = Rig(proxy)
    yield rig
    proxy.app.context.has_agent = False
    proxy.app.configure(Settings())
    rig.trouble.clear()
    if rig.turns:
        rig.turns.release(10_000)
    rig.pool.shutdown()
