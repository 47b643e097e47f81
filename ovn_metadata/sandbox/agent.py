"""ovn-metadata-agent as a process on a host, and the operator's tool beside it."""

from __future__ import annotations

import configparser
import io
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovn_metadata.config import State
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.machine import Daemon

SECRET, NOVA_PORT = "sandbox-secret", 8775

Settings = Mapping[str, object]  # by "section.option", or "option" in DEFAULT; None leaves it out


class Agent(Daemon):
    """The agent, not yet started. `stop` and `kill` end its main process alone, as systemd would.

    Its config holds what the host needs to reach its databases and the stand-in Nova, and then
    `settings`. To run it as another user, or to run another agent, change `command`.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.config_path = host.directory / "agent.conf"
        self.state_path = host.directory / "state"
        self.instance_dir = self.state_path / "instances"
        self.state = State(self.state_path / "ovn-metadata")
        self.settings: dict[str, object] = {}
        super().__init__(
            host, "agent", [*program("ovn-metadata-agent"), "--config-file", self.config_path]
        )
        self.instance_dir.mkdir(parents=True)

    def configure(self, settings: Settings | None = None) -> None:
        """Add to the settings, and write the config file."""
        self.settings |= settings or {}
        config = configparser.RawConfigParser()
        for key, value in {
            "state_path": self.state_path,
            "nova_metadata_port": NOVA_PORT,
            "metadata_proxy_shared_secret": SECRET,
            **self.host.settings,
            **self.settings,
        }.items():
            section, _, option = key.rpartition(".")
            if value is not None:
                config.read_dict({section or "DEFAULT": {option: str(value)}})
        config.write(buffer := io.StringIO())
        content = buffer.getvalue().encode()
        # Only if it differs, for an agent that is reloading would find it empty.
        if not self.config_path.exists() or self.config_path.read_bytes() != content:
            self.config_path.write_bytes(content)

    def start(self, settings: Settings | None = None) -> None:
        """Start the process. That a guest is served, only the guest can tell."""
        self.configure(settings)
        super().start()

    def tool_argv(self, *arguments: str | Path) -> list[str | Path]:
        self.configure()
        return [*program("ovn-metadata"), "--config-file", self.config_path, *arguments]

    def tool(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Run `ovn-metadata` on this host, with this agent's config."""
        return self.host.attempt(self.tool_argv(*arguments))

    def write_instance(self, instance: Mapping[str, Any]) -> Path:
        """Add or replace an instance file, atomically."""
        path = self.instance_dir / f"{instance['id']}.json"
        draft = self.state_path / "draft"
        draft.write_text(json.dumps(instance, indent=2))
        return draft.replace(path)


def program(name: str) -> list[str | Path]:
    """Return an entry point of the installation that we are part of, if it has a bin directory."""
    beside = Path(sys.executable).with_name(name)
    return [beside if beside.exists() else name]
