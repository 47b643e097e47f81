"""What the demo shows on every datapath: two guests with one address, each told its own data."""

from __future__ import annotations

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.agent import NOVA_PORT, Agent
from ovn_metadata.sandbox.demo.narrator import Narrator
from ovn_metadata.sandbox.demo.topology import Topology
from ovn_metadata.sandbox.guest import META_DATA, Guest, Reply
from ovn_metadata.sandbox.machine import Daemon
from ovn_metadata.sandbox.ports import Port
from ovn_metadata.system import control

USER_DATA = "/openstack/latest/user_data"
ADDRESS = "10.0.0.10/24"
DISK = {"type": "disk", "bus": "scsi", "address": "1:0:2:0", "serial": "vol-0042"}
TAG = "database"


class Tenant:
    """A guest's owner, and what its instance file holds."""

    def __init__(self, name: str, digit: int, package: str) -> None:
        self.name, self.key = name, f"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 ops@{name}.example"
        self.user_data = f"#cloud-config\npackages: [{package}]\n"
        instance = "xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx".replace("x", str(digit))
        self.port = Port([ADDRESS], None, f"{name}-eth0", f"fa:16:3e:0{digit}:00:10", instance)


class Story:
    """The demo's steps, in their order."""

    def __init__(self, topology: Topology, agent: Agent, narrator: Narrator) -> None:
        self._topology, self._agent, self._narrator = topology, agent, narrator
        self._tenants = [Tenant("red", 1, "nginx"), Tenant("blue", 2, "postgresql")]
        self.guests: dict[str, Guest] = {}

    def tell(self, *, with_outage: bool) -> None:
        red, blue = self._tenants
        self._topology.build({tenant.name: tenant.port for tenant in self._tenants})
        self._describe_instances()
        backend = self._start_backend() if with_outage else None
        self._start_agent("nova" if backend else "local")
        self.guests = self._topology.boot()
        if backend:
            self._outlast(backend, booting=red, running=blue)
        self._narrator.step(
            "Each guest fetches its own name, key and user data",
            "Both ask the same address, from the same address.",
        )
        for tenant in self._tenants:
            self._fetch(tenant)
        self._forge(red, blue)
        self._tag(blue, red)

    def _describe_instances(self) -> None:
        self._narrator.step(
            "An instance file describes each guest",
            "The built-in store answers from these, so no Nova is needed.",
        )
        for tenant in self._tenants:
            path = self._agent.instance_dir / f"{tenant.name}.yaml"
            nic = {"mac": tenant.port.mac, **self._topology.nic(tenant.port)}
            path.write_text(
                textwrap.dedent(f"""\
                id: {tenant.port.instance}
                name: {tenant.name}
                public_keys: {{ops: {tenant.key}}}
                user_data: {json.dumps(tenant.user_data)}
                nics:
                  - """)
                + "    ".join(f"{key}: {value}\n" for key, value in nic.items())
            )
        self._narrator.run(f"cat {self._agent.instance_dir / self._tenants[0].name}.yaml")

    def _start_backend(self) -> Daemon:
        self._narrator.step("A server offers those files in Nova's place")
        words = ["serve", "--listen", f"127.0.0.1:{NOVA_PORT}"]
        self._narrator.action("$", f"ovn-metadata {' '.join(words)} &")
        backend = self._agent.host.spawn("backend", self._agent.tool_argv(*words))
        backend.wait_for_log(f"http://{words[-1]}")
        return backend

    def _start_agent(self, backend: str) -> None:
        settings = {"metadata.backend": backend, **self._topology.settings}
        self._narrator.step("The agent starts")
        self._narrator.action("$", f"ovn-metadata-agent --config-file {self._agent.config_path} &")
        for key, value in sorted(settings.items()):
            self._narrator.quote("[{}] {} = {}".format(*key.split("."), value))
        self._agent.start(settings)

    def _get(self, tenant: Tenant, path: str, headers: dict[str, str] | None = None) -> Reply:
        self._narrator.action(f"{tenant.name}>", f"GET http://{METADATA_IPV4}{path}")
        for name, value in (headers or {}).items():
            self._narrator.quote(f"{name}: {value}")
        reply = self.guests[tenant.name].get(path, headers=headers)
        if reply.status != 200:
            self._narrator.check("status", reply.status or reply.body, 200)
        return reply

    def _fetch(self, tenant: Tenant) -> None:
        seen = self._get(tenant, META_DATA).seen
        self._narrator.check("name", seen.get("name"), tenant.name)
        self._narrator.check("key", seen.get("public_keys", {}).get("ops"), tenant.key)
        user_data = self._get(tenant, USER_DATA).body.decode(errors="replace")
        self._narrator.check("user data", user_data, tenant.user_data)

    def _outlast(self, backend: Daemon, booting: Tenant, running: Tenant) -> None:
        def someone_waits() -> object:
            return control.status(self._agent.state.proxy_control)["boots"]["waiting"]

        narrator = self._narrator
        narrator.step(
            "The backend stops, and a running guest keeps its answers",
            f"{running.name} asks before and after. The second answer is its own last good one.",
        )
        self._get(running, META_DATA)
        narrator.action("$", f"kill {backend.pid}")
        backend.stop()
        stale = self._get(running, META_DATA)
        narrator.check("name", stale.seen.get("name"), running.name)
        narrator.check("has an Age", "age" in stale.headers, True)
        narrator.step(
            "A first boot outlasts the outage",
            f"{booting.name} begins as cloud-init does. It is kept waiting, for an error would "
            "leave it without keys for good.",
        )
        self._get(booting, "/openstack")
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(self._get, booting, META_DATA)
            self._agent.wait_for(lambda: held.done() or someone_waits(), "the boot to be held")
            narrator.action("$", "ovn-metadata status | grep problem")
            said = self._agent.tool("status").stdout.splitlines()
            for line in said:
                if line.startswith("problem"):
                    narrator.say(line)
            narrator.check("waiting", not held.done(), True)
            narrator.say("The backend starts again.")
            backend.start()
            narrator.check("name", held.result().seen.get("name"), booting.name)

    def _forge(self, forger: Tenant, victim: Tenant) -> None:
        self._narrator.step(
            "A forged identity changes nothing",
            f"{forger.name} claims to be {victim.name}, but identity comes from "
            "where a guest is plugged in, never from what it says.",
        )
        headers = {"X-Instance-ID": victim.port.instance}
        if victim.port.network:
            headers["X-OVN-Network-ID"] = victim.port.network.id
        seen = self._get(forger, META_DATA, headers).seen
        self._narrator.check("name", seen.get("name"), forger.name)

    def _tag(self, owner: Tenant, other: Tenant) -> None:
        self._narrator.step("The operator tags a disk, and its guest sees that at once")
        flags = [word for key in ("serial", "bus", "address") for word in (f"--{key}", DISK[key])]
        self._narrator.tool("device", "attach", owner.name, "disk", *flags, "--tag", TAG)
        for tenant, expected in [(owner, f"{TAG}: {_describe(DISK)}"), (other, "none")]:
            devices = self._get(tenant, META_DATA).seen.get("devices", [])
            tags = [f"{tag}: {_describe(each)}" for each in devices for tag in each.get("tags", [])]
            self._narrator.check("tags", ", ".join(tags) or "none", expected)


def _describe(device: dict[str, Any]) -> str:
    return f"{device['type']} {device.get('serial')} at {device['bus']} {device['address']}"
