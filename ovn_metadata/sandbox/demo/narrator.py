"""How the demo talks: numbered steps, the commands that it runs, and its checks."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Callable

from ovn_metadata.sandbox.agent import Agent

Paint = Callable[[str, str], str]  # text and the name of a colour

_WIDTH = 96


class Narrator:
    def __init__(self, agent: Agent, paint: Paint) -> None:
        self._agent, self._paint = agent, paint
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

    def run(self, script: str) -> str:
        """Run a line of shell on the host, and show it and its output."""
        return self._shown(script, lambda: self._agent.host.run(script))

    def tool(self, *arguments: str) -> str:
        """Likewise for `ovn-metadata`, which is given the agent's config."""
        return self._shown(
            shlex.join(["ovn-metadata", *arguments]),
            lambda: self._agent.host.run(self._agent.tool_argv(*arguments)),
        )

    def check(self, what: str, found: object, expected: object) -> None:
        """Show what was found. If it is not what was expected, the demo will fail."""
        self.checks += 1
        if found == expected:
            self.quote(f"{self._paint('ok', 'green')}  {what:<10} {_one_line(found)}")
        else:
            self.failures += 1
            self.quote(
                f"{self._paint('WRONG', 'red')}  {what}: {found!r}, but should be {expected!r}"
            )

    def _shown(self, command: str, run: Callable[[], str]) -> str:
        self.action("$", command)
        output = run()
        self.quote(output)
        return output

    def _print(self, text: str) -> None:
        for line in text.splitlines():
            print(f"   {line}".rstrip(), flush=True)


def _one_line(value: object) -> str:
    return str(value).strip().replace("\n", "\\n")
