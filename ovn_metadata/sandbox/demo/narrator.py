"""How the demo talks: numbered steps, the commands that it runs, and its checks."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Callable

from ovn_metadata.sandbox.agent import Agent, Settings
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.machine import Command

Paint = Callable[[str, str], str]  # text and the name of a colour

_WIDTH = 96


class Narrator:
    """Prints the demo of one agent and its host, and counts its checks."""

    def __init__(self, paint: Paint) -> None:
        self.host = Host()
        self.agent, self._paint = Agent(self.host), paint
        self._steps = self.checks = self.failures = 0

    def step(self, title: str, explanation: str = "") -> None:
        self._steps += 1
        print("\n" + self._paint(f"{self._steps}. {title}", "bold"), flush=True)
        self.say(explanation)

    def say(self, text: str) -> None:
        self._print(textwrap.fill(" ".join(text.split()), _WIDTH - 3))

    def action(self, actor: str, text: str) -> None:
        self._print(f"{self._paint(actor, 'dim')} {self._paint(text, 'cyan')}")

    def quote(self, text: str) -> None:
        self._print(textwrap.indent(text, "  "))

    def quote_settings(self, settings: Settings) -> None:
        for key, value in settings.items():
            self.quote("[{}] {} = {}".format(*key.split("."), value))

    def run(self, script: str, command: Command = "") -> None:
        """Show a line of shell, run it or `command` on the host, and show the output."""
        self.action("$", script)
        self.quote(self.host.run(command or script))

    def tool(self, *arguments: str) -> None:
        """Likewise for `ovn-metadata`, which is given the agent's config."""
        self.run(shlex.join(["ovn-metadata", *arguments]), self.agent.tool_argv(*arguments))

    def check(self, what: str, found: object, expected: object) -> None:
        """Show what was found. If it is not what was expected, the demo will fail."""
        self.checks += 1
        if found == expected:
            one_line = str(found).strip().replace("\n", "\\n")
            self.quote(f"{self._paint('ok', 'green')}  {what:<10} {one_line}")
        else:
            self.failures += 1
            self.quote(
                f"{self._paint('WRONG', 'red')}  {what}: {found!r}, but should be {expected!r}"
            )

    def conclude(self, elapsed_s: float) -> None:
        if self.failures:
            verdict = self._paint(f"{self.failures} of {self.checks} checks failed", "red")
        else:
            verdict = self._paint(f"All {self.checks} checks passed", "green")
        print(f"\n{verdict}, in {elapsed_s:.1f} s.", flush=True)

    def _print(self, text: str) -> None:
        for line in text.splitlines():
            print(f"   {line}".rstrip(), flush=True)
