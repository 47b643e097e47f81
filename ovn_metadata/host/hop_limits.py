"""The hop limits of our replies: one nftables table in each namespace that needs any.

A rule there holds whichever way a datapath carries the reply, and whatever becomes of links, routes
and haproxy. It covers the handshake too, so what is too far away cannot even send a request.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

from ovn_metadata.config import Config
from ovn_metadata.host import checks
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import netns
from ovn_metadata.http import wire
from ovn_metadata.system import programs

TABLE = "inet hop_limits"

_Limits = tuple[int, dict[str, int], bool]  # the arguments of `set_hop_limits`
_NONE: _Limits = (0, {}, False)


@privileged
def set_hop_limits(
    namespace: str, for_all: int, by_address: Mapping[str, int], last_hop: bool
) -> None:
    """Replace the table, atomically. An address's own limit only ever lowers a reply's.

    With `last_hop`, replies that haproxy has marked, which are identity tokens, get a limit of 1.
    """
    rules = []
    if checks.number(for_all, 0, 255):
        rules += [f"tcp sport 80 {field} set {for_all}" for field in ("ip ttl", "ip6 hoplimit")]
    groups: dict[tuple[bool, int], list[str]] = {}
    for address, limit in by_address.items():
        key = (":" in checks.ip(address), checks.number(limit, 1, 255))
        groups.setdefault(key, []).append(address)
    for (is_ipv6, limit), addresses in groups.items():
        ip, field = ("ip6", "ip6 hoplimit") if is_ipv6 else ("ip", "ip ttl")
        rules.append(
            f"tcp sport 80 {ip} daddr {{ {', '.join(addresses)} }} "
            f"{field} > {limit} {field} set {limit}"
        )
    for ip, field in [("ip", "ttl"), ("ip6", "hoplimit")] if last_hop else []:
        rules.append(f"tcp sport 80 {ip} dscp {wire.LAST_HOP_TOS >> 2} {ip} {field} set 1")
    lines = [f"add table {TABLE}", f"delete table {TABLE}"]
    if rules:
        lines += [
            f"add table {TABLE}",
            f"add chain {TABLE} replies {{ type filter hook output priority 0; }}",
            *(f"add rule {TABLE} replies {rule}" for rule in rules),
        ]
    with netns.inside(namespace):
        programs.run("nft", "-f", "-", stdin="\n".join([*lines, ""]))


class HopLimits:
    """The hop limits that are wanted and those that are set, for all datapaths together.

    An empty file marks each namespace that may have a table, so that a later agent can take the
    limits off, and a host that never had any needs no nft.
    """

    def __init__(self, config: Config) -> None:
        self.configure(config)
        self._marks = config.state.private / "hop-limits"
        self._lock = threading.Lock()
        self._wanted: dict[str, dict[object, Mapping[str, int]]] = {}  # by namespace and owner
        self._set: dict[str, _Limits] = {}
        self._has_last_hop: dict[str, bool] = {}  # by each namespace that serves guests

    def configure(self, config: Config) -> None:
        """Take the host's settings, which each namespace gets at its next `ensure`."""
        self.for_all = config.guard.hop_limit
        self._last_hop = bool(config.identity and not config.identity.allow_containers)

    def lacks_last_hop(self) -> bool:
        """Return whether a token could now reach a guest's containers, though it must not."""
        lacking = (name for name, has_it in self._has_last_hop.copy().items() if not has_it)
        return self._last_hop and any(map(netns.identity, lacking))

    def want(self, namespace: str, owner: object, by_address: Mapping[str, int]) -> None:
        """Record one owner's limits in a namespace, for the next `ensure`."""
        with self._lock:
            if by_address:
                self._wanted.setdefault(namespace, {})[owner] = by_address
            elif self._wanted.get(namespace, {}).pop(owner, None) and not self._wanted[namespace]:
                del self._wanted[namespace]

    def invalidate(self, namespace: str) -> None:
        with self._lock:
            self._set.pop(namespace, None)

    def resync(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._set.clear()
            for name in [name for name in self._has_last_hop if not netns.identity(name)]:
                del self._has_last_hop[name]
            for mark in self._marks.iterdir():
                if not netns.identity(mark.name):
                    mark.unlink()

    def ensure(self, namespace: str) -> None:
        """Make a namespace's table hold what is wanted, or raise HostError."""
        with self._lock:
            by_address: dict[str, int] = {}
            for limits in self._wanted.get(namespace, {}).values():
                by_address.update(limits)
            wanted, mark = (self.for_all, by_address, self._last_hop), self._marks / namespace
            known = self._set.get(namespace)
            self._has_last_hop.setdefault(namespace, False)
            if wanted == known or (wanted == _NONE and not known and not mark.exists()):
                return
            with contextlib.suppress(OSError):  # a full disk must not keep a guest waiting
                self._marks.mkdir(exist_ok=True)
                mark.touch()
            try:
                set_hop_limits(namespace, *wanted)
                self._set[namespace] = wanted
            finally:
                self._has_last_hop[namespace] = self._set.get(namespace, _NONE)[2]
            if wanted == _NONE:
                with contextlib.suppress(OSError):
                    mark.unlink()
