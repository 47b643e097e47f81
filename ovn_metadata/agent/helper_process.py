"""Replaces a helper that hangs. oslo.privsep replaces one that has ended, at the next call."""

from __future__ import annotations

import contextlib
import threading

from oslo_privsep import comm, daemon

from ovn_metadata.agent.heartbeat import Heartbeat
from ovn_metadata.errors import Error
from ovn_metadata.host import helper, hung
from ovn_metadata.system import conditions


class HelperProcess:
    def __init__(self) -> None:
        self.pid = hung.ping()
        self.restarts = 0
        self._heartbeat = Heartbeat("helper")
        self._due = threading.Event()
        threading.Thread(target=self._ping, name="helper", daemon=True).start()

    def supervise(self) -> None:
        """Call once a heartbeat's period."""
        if self._heartbeat.is_lost():
            helper.disconnect()
        self._due.set()

    def _ping(self) -> None:
        while self._due.wait():
            self._due.clear()
            try:
                pid = hung.ping()
            except daemon.FailedToDropPrivileges as error:
                self._heartbeat.allow(0)
                conditions.set("helper_hung", f"the helper cannot be started again: {error}")
                continue
            except (Error, OSError, comm.PrivsepTimeout):
                continue
            if pid != self.pid:
                # If it ever woke up, it would carry out what it was asked long ago.
                with contextlib.suppress(Error, OSError):
                    hung.kill(self.pid)
                self.pid, self.restarts = pid, self.restarts + 1
            self._heartbeat.beat()
