"""Supervises the privileged helper. oslo.privsep starts the next one at the next call."""

from __future__ import annotations

import contextlib
import logging
import os
import select
from collections.abc import Collection

from oslo_privsep import comm, daemon

from ovn_metadata.config import Config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.host import helper, registration
from ovn_metadata.system import watcher
from ovn_metadata.system.supervisor import Supervisor

EXIT_TIMEOUT_S = 1
PING_EVERY_S = 4  # each wakes five threads, and is much of the CPU time at rest


class HelperProcess:
    def __init__(self, config: Config) -> None:
        """Register the agent, by way of a helper that has been started."""
        self.pid, state_path = registration.check_in()
        if state_path != str(config.state_path):
            raise InputError(
                "state_path must be set in a config file: the privileged helper reads "
                "no flag or environment variable of an agent that is not root"
            )
        helper.set_command([])  # a successor takes the registered settings, and reads no file
        self.restarts = 0
        self._has_answered, self._disconnected = True, 0
        self._caller = watcher.Task(self._call)
        self._supervisor = Supervisor("helper", self._ping, self._replace, PING_EVERY_S, (1, 2))
        self._supervisor.follow(self.pid)

    def stop(self) -> None:
        """Wait for the helper's last work, since a service manager may kill it once we end."""
        self._supervisor.close()
        logging.disable()  # a call that is cut off now is no fault
        helper.CONTEXT.start_lock.acquire(timeout=EXIT_TIMEOUT_S)  # no call starts another
        with contextlib.suppress(OSError):
            (ended := select.poll()).register(os.pidfd_open(self.pid), select.POLLIN)
            helper.disconnect()
            ended.poll(EXIT_TIMEOUT_S * 1000)

    def _ping(self, pids: list[int]) -> Collection[int]:
        """A call to a frozen helper takes minutes, so this goes by the call before."""
        has_answered, self._has_answered = self._has_answered, False
        self._caller.wake()
        return () if has_answered else pids

    def _call(self) -> None:
        with contextlib.suppress(
            Error, OSError, comm.PrivsepTimeout, daemon.FailedToDropPrivileges
        ):
            self._has_answered = registration.check_in()[0] == self.pid

    def _replace(self, pid: int, is_hung: bool) -> None:
        if is_hung and self._disconnected != pid:  # a second try would cut off the successor
            self._disconnected = pid
            helper.disconnect()
        self.pid, _ = registration.check_in(pid)
        self.restarts, self._has_answered = self.restarts + 1, True
        self._supervisor.follow(self.pid)
