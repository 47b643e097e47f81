"""Brings an instance's NICs up for good, or for the life of one command."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence

from ovn_metadata.config import Config
from ovn_metadata.datapath.redirect import tc
from ovn_metadata.datapath.redirect.link_types import MACVTAP
from ovn_metadata.errors import Error, InputError
from ovn_metadata.host.kernel import netlink
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.macvtap import device, nics, plan, process, qemu
from ovn_metadata.store.instance import Instance
from ovn_metadata.system import agent_lock, control

VHOST_NET = "/dev/vhost-net"
POLL_S = 0.02


class Launch:
    """One instance's macvtap NICs. Whatever fails, none is left half made."""

    def __init__(
        self, config: Config, instance: Instance, timeout_s: float, warn: Callable[[str], object]
    ) -> None:
        self._config, self._instance, self._timeout_s = config, instance, timeout_s
        self._warn = warn
        self._wanted = plan.wanted(instance, config.macvtap)
        self._links: list[Link] = []

    def up(self) -> list[Link]:
        with process.unwinding_on_signals(), contextlib.ExitStack() as undo:
            undo.callback(self._remove)
            with nics.lock():
                self._create()
            self._wait()
            undo.pop_all()
        return self._links

    def run(self, command: Sequence[str], *, vhost: bool) -> int:
        """Return the command's exit status."""
        if not shutil.which(command[0]):
            raise InputError(f"cannot run {command[0]}: no such program, or it is not executable")
        with process.unwinding_on_signals(), contextlib.ExitStack() as undo:
            undo.callback(self._remove)
            with nics.lock():  # until they are open, the links would look stale
                self._create()
                handovers = list(self._open(vhost))
            token = process.start_reaper(lambda: self._remove(nics.unheld), undo)
            self._wait()
            descriptors = [fd for each in handovers for fd in (*each.queues, *each.vhosts)]
            command = qemu.command(command, handovers, self._instance.id)
            status = process.run(command, [token, *descriptors])
            if not status and nics.unheld(self._links) != self._links:
                undo.pop_all()  # the guest lives on, as with -daemonize; the reaper removes them
        return status

    def _create(self) -> None:
        self._links = nics.create(self._instance, self._wanted)
        if "macvtap" in self._config.datapaths:  # keep requests off the wire, even with no agent
            with netlink.Socket() as route:
                for link in self._links:
                    tc.ensure(route, link.ifindex, MACVTAP.drops)

    def _wait(self) -> None:
        """Return once a running agent serves the links, or at once if none is going to."""
        awaited, started = [], time.monotonic()
        for link in self._links:
            if (lower := nics.lower_of(link)) and not lower.has_carrier:
                self._warn(
                    f"{lower.name} is down or has no carrier; until it has, NIC "
                    f"{link.mac} has neither a network nor metadata"
                )
            else:
                awaited.append(link)
        while self._timeout_s and (obstacle := self._obstacle(awaited)):
            if (waited_s := time.monotonic() - started) > self._timeout_s:
                raise Error(
                    f"the agent has not served the NICs in {self._timeout_s:g} s, so they were "
                    f"removed: {obstacle}"
                )
            time.sleep(POLL_S + waited_s / 20)

    def _obstacle(self, links: list[Link]) -> str:
        """Return why it is worth waiting for the agent, or ""."""
        try:
            status = control.ask(self._config.state.agent_control, "status", self._timeout_s)
        except control.NotRunning:
            if agent_lock.is_held(self._config.state.lock):  # an agent holds it before it answers
                return "it is still starting"
            if "macvtap" in self._config.datapaths:
                self._warn("no agent is running, so the guest gets no metadata until one is")
            return ""
        except Error as error:  # as when it is being restarted
            return str(error)
        if "macvtap" not in status["datapaths"]:
            self._warn(
                "the guest gets no metadata on its macvtap NICs: the running agent does not "
                "have macvtap in [metadata] datapaths"
            )
            return ""
        ours = (each for each in status["attachments"] if each["datapath"] == "macvtap")
        ports = {port["attachment"]: port for each in ours for port in each["ports"]}
        for link in links:
            port = ports.get(str(link.ifindex), {"state": "not known to it", "error": ""})
            if port["state"] != "served":
                return ": ".join(filter(None, [f"{link.name} is {port['state']}", port["error"]]))
        return ""

    def _open(self, vhost: bool) -> Iterator[qemu.Handover]:
        for each, link in zip(self._wanted, self._links, strict=True):
            queues, vhosts = device.open_queues(link, each.queues), []
            if vhost if each.vhost is None else each.vhost:
                try:
                    vhosts = [os.open(VHOST_NET, os.O_RDWR) for _ in queues]
                except OSError as error:
                    cause = f"{VHOST_NET}: {error.strerror}"
                    self._warn(f"NIC {link.mac} goes without vhost-net: {cause}")
            yield qemu.Handover(each.nic, queues, vhosts)

    def _remove(self, select: Callable[[list[Link]], list[Link]] = list) -> None:
        if self._links:
            with nics.lock():
                nics.remove(select(self._links))
