"""What a new NIC needs of the metadata service before its guest starts."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.datapath.redirect import link_types, tc
from ovn_metadata.errors import Error
from ovn_metadata.host.kernel import netlink
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.system import agent_lock, control

POLL_S = 0.02


def fence(config: Config, links: Sequence[Link]) -> None:
    """Keep the guest's requests off the wire, even if the agent is not running just now."""
    if "macvtap" in config.datapaths:
        with netlink.Socket() as route:
            for link in links:
                tc.ensure(route, link.ifindex, link_types.MACVTAP.drops, link_types.MACVTAP.qdisc)


def wait(
    config: Config, links: Sequence[Link], timeout_s: float, warn: Callable[[str], object]
) -> None:
    """Return once a running agent serves all of `links`, or at once if none is going to."""
    started = time.monotonic()
    while timeout_s:
        try:
            status = control.ask(config.state.agent_control, "status", timeout_s)
        except control.NotRunning:
            if not agent_lock.is_held(config.state.lock):  # an agent holds it before it answers
                if "macvtap" in config.datapaths:
                    warn("no agent is running, so the guest gets no metadata until one is")
                return
            obstacle = "it is still starting"
        except Error as error:  # as when it is being restarted
            obstacle = str(error)
        else:
            if "macvtap" not in status["datapaths"]:
                warn(
                    "the guest gets no metadata on its macvtap NICs: the running agent does not "
                    "have macvtap in [metadata] datapaths"
                )
                return
            obstacle = next(filter(None, (_obstacle(status, link) for link in links)), "")
            if not obstacle:
                return
        waited_s = time.monotonic() - started
        if waited_s > timeout_s:
            raise Error(
                f"the agent has not served the NICs in {timeout_s:g} s, so they were "
                f"removed: {obstacle}"
            )
        time.sleep(POLL_S + waited_s / 20)


def _obstacle(status: dict[str, Any], link: Link) -> str:
    ports = (
        port
        for attachment in status["attachments"]
        if attachment["datapath"] == "macvtap"
        for port in attachment["ports"]
        if port["attachment"] == str(link.ifindex)
    )
    port = next(ports, {"state": "not known to it", "error": ""})
    if port["state"] == "served":
        return ""
    return ": ".join(filter(None, [f"{link.name} is {port['state']}", port["error"]]))
