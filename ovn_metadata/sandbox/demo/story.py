"""What the demo shows on every datapath: two guests with one address, each told its own data."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.agent import NOVA_PORT
from ovn_metadata.sandbox.cloud import Cloud
from ovn_metadata.sandbox.demo.narrator import Narrator, Paint
from ovn_metadata.sandbox.guest import META_DATA, Guest, Reply
from ovn_metadata.sandbox.machine import Daemon
from ovn_metadata.sandbox.ports import Port
from ovn_metadata.system import control

USER_DATA = "/openstack/latest/user_data"
SUBNET, ADDRESS = "10.0.0.0/24", "10.0.0.10/24"
DISK = {"type": "disk", "bus": "scsi", "address": "1:0:2:0", "serial": "vol-0042"}
TAG = "database"

# Both by the guest's name.
_USER_DATA = {
    "red": "#cloud-config\npackages: [nginx]\n",
    "blue": "#cloud-config\npackages: [postgresql]\n",
}
_KEYS = {name: f"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 ops@{name}.example" for name in _USER_DATA}


class Story(Narrator):
    """The demo's steps.

    First a datapath's function makes a place for each of `ports`, calls `start_agent`, and boots
    `guests` until they would be served. Then `tell` goes on alike for all.
    """

    cloud: Cloud  # on OVN's datapaths

    def __init__(self, paint: Paint, datapath: str, *, with_outage: bool) -> None:
        super().__init__(paint)
        self.datapath, self._with_outage = datapath, with_outage
        self.ports = {"red": _port("red", "1"), "blue": _port("blue", "2")}
        self.guests: dict[str, Guest] = {}
        self.suggestions: list[str] = []  # commands to try under --shell

    def start_agent(self, settings: dict[str, str], nic: dict[str, str] | None = None) -> None:
        """Write the instance files and start it. `nic` is YAML that replaces the key `port`."""
        self.step(
            "An instance file describes each guest",
            "The built-in store answers from these, so no Nova is needed.",
        )
        for name, port in self.ports.items():
            keys = {"mac": port.mac, **({"port": port.name} if nic is None else nic)}
            (self.agent.instance_dir / f"{name}.yaml").write_text(
                f"id: {port.instance}\n"
                f"name: {name}\n"
                f"public_keys: {{ops: {_KEYS[name]}}}\n"
                f"user_data: {json.dumps(_USER_DATA[name])}\n"
                "nics:\n  - " + "    ".join(f"{key}: {value}\n" for key, value in keys.items())
            )
        self.run(f"cat {self.agent.instance_dir}/red.yaml")
        if self._with_outage:
            self.step("A server offers those files in Nova's place")
            words = ["serve", "--listen", f"127.0.0.1:{NOVA_PORT}"]
            self.action("$", f"ovn-metadata {' '.join(words)} &")
            backend = self.host.spawn("backend", self.agent.tool_argv(*words))
            backend.wait_for_log(f"http://{words[-1]}")
        kind = "nova" if self._with_outage else "local"
        settings = {"metadata.backend": kind, "metadata.datapaths": self.datapath, **settings}
        self.step("The agent starts")
        self.action("$", f"ovn-metadata-agent --config-file {self.agent.config_path} &")
        self.quote_settings(dict(sorted(settings.items())))
        self.agent.start(settings)

    def tell(self) -> None:
        if self._with_outage:
            self._outlast(self.host.daemons["backend"])
        self.step(
            "Each guest fetches its own name, key and user data",
            "Both ask the same address, from the same address.",
        )
        for name in self.guests:
            seen = self._get(name, META_DATA).seen
            self.check("name", seen.get("name"), name)
            self.check("key", seen.get("public_keys", {}).get("ops"), _KEYS[name])
            user_data = self._get(name, USER_DATA).body.decode(errors="replace")
            self.check("user data", user_data, _USER_DATA[name])
        self._forge()
        self._tag()

    def _get(self, guest: str, path: str, headers: dict[str, str] | None = None) -> Reply:
        self.action(f"{guest}>", f"GET http://{METADATA_IPV4}{path}")
        for name, value in (headers or {}).items():
            self.quote(f"{name}: {value}")
        reply = self.guests[guest].get(path, headers=headers)
        if reply.status != 200:
            self.check("status", reply.status or reply.body, 200)
        return reply

    def _outlast(self, backend: Daemon) -> None:
        def someone_waits() -> object:
            return control.status(self.agent.state.proxy_control)["boots"]["waiting"]

        self.step(
            "The backend stops, and a running guest keeps its answers",
            "blue asks before and after. The second answer is its own last good one.",
        )
        self._get("blue", META_DATA)
        self.action("$", f"kill {backend.pid}")
        backend.stop()
        stale = self._get("blue", META_DATA)
        self.check("name", stale.seen.get("name"), "blue")
        self.check("has an Age", "age" in stale.headers, True)
        self.step(
            "A first boot outlasts the outage",
            "red begins as cloud-init does. It is kept waiting, for an error would "
            "leave it without keys for good.",
        )
        self._get("red", "/openstack")
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(self._get, "red", META_DATA)
            self.agent.wait_for(lambda: held.done() or someone_waits(), "the boot to be held")
            self.action("$", "ovn-metadata status | grep problem")
            for line in self.agent.tool("status").stdout.splitlines():
                if line.startswith("problem"):
                    self.say(line)
            self.check("waiting", not held.done(), True)
            self.say("The backend starts again.")
            backend.start()
            self.check("name", held.result().seen.get("name"), "red")

    def _forge(self) -> None:
        self.step(
            "A forged identity changes nothing",
            "red claims to be blue, but identity comes from "
            "where a guest is plugged in, never from what it says.",
        )
        victim = self.ports["blue"]
        headers = {"X-Instance-ID": victim.instance}
        if victim.network:
            headers["X-OVN-Network-ID"] = victim.network.id
        self.check("name", self._get("red", META_DATA, headers).seen.get("name"), "red")

    def _tag(self) -> None:
        self.step("The operator tags a disk, and its guest sees that at once")
        flags = [word for key in ("serial", "bus", "address") for word in (f"--{key}", DISK[key])]
        self.tool("device", "attach", "blue", "disk", *flags, "--tag", TAG)
        for guest, expected in [("blue", f"{TAG}: {_describe(DISK)}"), ("red", "none")]:
            devices = self._get(guest, META_DATA).seen.get("devices", [])
            tags = [f"{tag}: {_describe(each)}" for each in devices for tag in each.get("tags", [])]
            self.check("tags", ", ".join(tags) or "none", expected)


def _port(name: str, digit: str) -> Port:
    instance = "xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx".replace("x", digit)
    return Port([ADDRESS], None, f"{name}-eth0", f"fa:16:3e:0{digit}:00:10", instance)


def _describe(device: dict[str, Any]) -> str:
    return f"{device['type']} {device.get('serial')} at {device['bus']} {device['address']}"
