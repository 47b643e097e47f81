"""Brings an instance's NICs up for good, or for the life of one command."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Sequence

from ovn_metadata.config import Config
from ovn_metadata.errors import InputError
from ovn_metadata.host.kernel import links, rtnetlink
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.macvtap import device, nics, plan, process, qemu, service
from ovn_metadata.macvtap.plan import Wanted
from ovn_metadata.store.instance import Instance

VHOST_NET = "/dev/vhost-net"


class Launch:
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
                handovers = [
                    self._open(each, link, vhost)
                    for each, link in zip(self._wanted, self._links, strict=True)
                ]
            successor = process.Successor(self._remove_unheld)
            undo.callback(successor.dismiss)
            self._wait()
            status = process.run(
                qemu.command(command, handovers, self._instance.id),
                [
                    successor.token,
                    *(fd for each in handovers for fd in (*each.queues, *each.vhosts)),
                ],
            )
            if not status and nics.unheld(self._links) != self._links:
                undo.pop_all()  # the guest lives on, as with -daemonize; the heir will tidy up
        return status

    def _create(self) -> None:
        self._links = nics.create(self._instance, self._wanted)
        service.fence(self._config, self._links)

    def _wait(self) -> None:
        awaited = []
        with rtnetlink.session("look at the lower links") as route:
            for link in self._links:
                if (lower := links.get(route, link.lower)) and not lower.has_carrier:
                    self._warn(
                        f"{lower.name} is down or has no carrier; until it has, NIC "
                        f"{link.mac} has neither a network nor metadata"
                    )
                else:
                    awaited.append(link)
        service.wait(self._config, awaited, self._timeout_s, self._warn)

    def _open(self, each: Wanted, link: Link, vhost: bool) -> qemu.Handover:
        queues, vhosts = device.open_queues(link, each.queues), []
        if vhost if each.vhost is None else each.vhost:
            try:
                vhosts = [os.open(VHOST_NET, os.O_RDWR) for _ in queues]
            except OSError as error:
                self._warn(f"NIC {link.mac} goes without vhost-net: {VHOST_NET}: {error.strerror}")
        return qemu.Handover(each.nic, queues, vhosts)

    def _remove(self) -> None:
        if self._links:
            with nics.lock():
                nics.remove(self._links)

    def _remove_unheld(self) -> None:
        with nics.lock():
            nics.remove(nics.unheld(self._links))
