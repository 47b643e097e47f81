"""The agent, with its processes and what they say."""

import contextlib
import os
import resource
import signal
from typing import Any

from ovn_metadata.guest_table import Guest
from ovn_metadata.sandbox import agent
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import control
from tests.sandbox import processes
from tests.sandbox.processes import Process


class Agent(agent.Agent):
    def out_of_descriptors(self) -> contextlib.AbstractContextManager[object]:
        """Let it open no descriptor during a `with` block. With a limit of 0, `poll` would fail."""
        limits, restore = resource.prlimit(self.pid, resource.RLIMIT_NOFILE), contextlib.ExitStack()
        resource.prlimit(self.pid, resource.RLIMIT_NOFILE, (6, limits[1]))
        restore.callback(resource.prlimit, self.pid, resource.RLIMIT_NOFILE, limits)
        return restore

    def status(self) -> dict[str, Any]:
        """Return what the agent says on its control socket."""
        status: dict[str, Any] = control.ask(self.state.agent_control, "status")
        return status

    def listed(self) -> set[str]:
        """Return the instances in the guest table, as the proxy has it."""
        return {
            Guest(*guest).instance for _, guest in control.ask(self.state.proxy_control, "guests")
        }

    def processes(self) -> list[Process]:
        """Return the agent and all that it started, also what an earlier one left running."""
        everyone = {process.pid: process for process in processes.living()}
        main = self.pid if self.is_running() else None

        def is_ours(process: Process | None) -> bool:
            while process and process.pid not in (1, os.getpid()):
                if process.pid == main or process.parent == 1:  # the orphans' new parent
                    return True
                process = everyone.get(process.parent)
            return False

        return [
            process for process in everyone.values() if is_ours(process) and self.host.runs(process)
        ]

    def haproxies(self) -> list[Process]:
        return [process for process in self.processes() if process.name == "haproxy"]

    def proxies(self) -> list[Process]:
        """Return the proxy; two of them while one replaces another, none while it is dead."""
        return [
            process for process in self.processes() if " -m ovn_metadata.proxy " in process.command
        ]

    def kill_all(self) -> None:
        """End the agent and all that it started, as stopping its container would."""

        def none_left() -> bool:
            left = self.processes()
            for process in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            return not left and not self.is_running()

        wait(none_left, "the agent's processes to end")
