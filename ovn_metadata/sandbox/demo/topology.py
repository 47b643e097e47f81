"""The part of the demo that differs by datapath."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import ClassVar

from ovn_metadata.sandbox.agent import Agent
from ovn_metadata.sandbox.demo.narrator import Narrator
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.ports import Port


class Topology(abc.ABC):
    """The story calls `build`, writes the instance files, starts the agent and calls `boot`."""

    programs: ClassVar[Mapping[str, str]]  # what it runs, and the Debian package of each
    settings: ClassVar[Mapping[str, str]]  # the agent's, as "section.option"
    suggestions: ClassVar[tuple[str, ...]]  # commands to try under --shell

    def __init__(self, agent: Agent, narrator: Narrator) -> None:
        self.agent, self.host, self.narrator = agent, agent.host, narrator
        self.ports: Mapping[str, Port] = {}

    def build(self, ports: Mapping[str, Port]) -> None:
        """Make a place for each port, by its guest's name. The ports have the same address."""
        self.ports = ports

    def nic(self, port: Port) -> dict[str, str]:
        """Return the keys of the port's NIC in its instance file, besides `mac`, as YAML."""
        return {"port": port.name}

    @abc.abstractmethod
    def boot(self) -> dict[str, Guest]:
        """Return the guests, by name, once they would be served; show what the agent made."""
