"""Commands and daemons in one set of namespaces: what hosts and guests have in common."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from ovn_metadata.errors import Error
from ovn_metadata.sandbox import seal

TIMEOUT_S = 30  # generous: nothing here takes a second on an idle machine

Command = str | Sequence[str | Path]  # text is a shell script that stops at its first failure
Condition = Callable[[], object]
_T = TypeVar("_T")


class SandboxError(Error):
    """A command failed, or what was waited for did not come."""


def wait(condition: Callable[[], _T | None], what: str, timeout_s: float = TIMEOUT_S) -> _T:
    """Poll `condition`, and return its first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started
        if waited_s > timeout_s:
            raise SandboxError(f"after {timeout_s:g} s, still waiting for {what}")
        time.sleep(min(0.1, 0.005 + waited_s / 10))
    return value


class Machine:
    """Runs programs behind `prefix`, a command that enters the machine's namespaces."""

    def __init__(self, name: str, prefix: Sequence[str], netns: str) -> None:
        seal.require()
        self.name, self.prefix, self.netns = name, list(prefix), netns
        self.directory = seal.DIRECTORY / name
        self.directory.mkdir()
        self.daemons: dict[str, Daemon] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def argv(self, command: Command) -> list[str]:
        """Return what to execute, in order to run `command` on this machine."""
        seal.require()
        words = ["sh", "-ec", command] if isinstance(command, str) else map(str, command)
        return [*self.prefix, *words]

    def attempt(
        self, command: Command, stdin: str = "", timeout_s: float = 2 * TIMEOUT_S
    ) -> subprocess.CompletedProcess[str]:
        """Run a command that may fail."""
        return subprocess.run(
            self.argv(command),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            env=_environment(),
            check=False,
        )

    def run(self, command: Command, stdin: str = "", timeout_s: float = 2 * TIMEOUT_S) -> str:
        """Run a command that must succeed, and return its output."""
        done = self.attempt(command, stdin, timeout_s)
        if done.returncode:
            raise SandboxError(
                f"{shlex.join(done.args)[:500]} exited with {done.returncode}: "
                f"{(done.stderr or done.stdout).strip()[-2000:]}"
            )
        return done.stdout.strip()

    def spawn(self, name: str, command: Command, ready: Condition = lambda: True) -> Daemon:
        """Start a program that stays in the foreground, and wait until it is `ready`."""
        daemon = Daemon(self, name, command, ready)
        daemon.start()
        return daemon

    def inside(self) -> contextlib.AbstractContextManager[None]:
        """Make the sockets that this thread creates belong to this machine."""
        return seal.network_namespace(self.netns)


class Daemon:
    """A process that can be stopped, killed, frozen and started again. Its output is its log."""

    def __init__(
        self, machine: Machine, name: str, command: Command, ready: Condition = lambda: True
    ) -> None:
        self.machine, self.name, self.command, self._ready = machine, name, command, ready
        self.log_path = machine.directory / f"{name}.log"
        self._process: subprocess.Popen[bytes] | None = None
        machine.daemons[name] = self

    @property
    def process(self) -> subprocess.Popen[bytes]:
        if not self._process:
            raise SandboxError(f"{self.name} has not been started")
        return self._process

    @property
    def pid(self) -> int:
        return self.process.pid

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        if self.is_running():
            raise SandboxError(f"{self.name} is running already")
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self.machine.argv(self.command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(),
                start_new_session=True,
            )
        self.wait_for(self._ready, f"{self.name} to start")

    def wait_for(self, condition: Condition, what: str) -> None:
        """Wait for something that this daemon does, but not beyond its death."""

        def holds() -> object:
            running, value = self.is_running(), condition()
            if not value and not running:
                raise SandboxError(
                    f"{self.name} exited with {self.process.returncode} while we "
                    f"waited for {what}: {self.log()[-2000:].strip()}"
                )
            return value

        wait(holds, what)

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)

    def stop(self, number: int = signal.SIGTERM) -> int:
        """Signal this one process, wait for its end, and return its exit status."""
        self.send_signal(number)
        return self.process.wait(TIMEOUT_S)

    def kill(self) -> int:
        return self.stop(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def freeze(self) -> contextlib.AbstractContextManager[object]:
        """Stall the process for the length of a `with` block."""
        thaw = contextlib.ExitStack()
        self.send_signal(signal.SIGSTOP)
        thaw.callback(self.send_signal, signal.SIGCONT)
        return thaw

    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def wait_for_log(self, text: str) -> None:
        self.wait_for(lambda: text in self.log(), f"{self.name} to log {text!r}")


def _environment() -> dict[str, str]:
    # Temporary files must go with the sandbox, and nothing is for the machine's syslog.
    return {**os.environ, "TMPDIR": "/run/tmp", "OVS_SYSLOG_METHOD": "null"}
