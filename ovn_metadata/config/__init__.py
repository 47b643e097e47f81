"""The configuration as typed values. Each field declares its option, and `reading` fills it in.

The options have the names that neutron-ovn-metadata-agent gives them, besides our additions.
The proxy imports this module, so it does without oslo.config.
"""

# ruff: noqa: RUF009 - `option` and `group` return fields, not defaults

from __future__ import annotations

import functools
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any

from ovn_metadata.config.datapaths import DATABASES, DATAPATHS
from ovn_metadata.model import Guard
from ovn_metadata.system import agent_lock

MACVTAP_MODES = ("bridge", "vepa", "private", "passthru")

_PEM = "PEM file with {}, for an ssl: connection to the {}."


def option(
    default: object, help: str, name: str = "", *, off: Any = MISSING, **details: Any
) -> Any:
    """Return a field that holds an option. `name` is the option's, if that is not the field's.

    `off` is the field's value where code leaves it out. `details` are oslo.config's, such as `min`
    and `choices`; or `section`, if it is not the group's; `kind`, if the default's type does not
    tell it; and `after`, the option that it follows in the manual.
    """
    metadata = {"default": default, "help": help, "name": name, **details}
    return field(default=off, repr=not details.get("secret"), metadata=metadata)


def group(kind: type, section: str) -> Any:
    """Return a field that holds a dataclass of options."""
    return field(metadata={"group": kind, "section": section})


_metadata = functools.partial(option, section="metadata")
_ovs = functools.partial(option, section="ovs")
_guard = functools.partial(option, section="guard")


@dataclass(frozen=True)
class Remote:
    """How to reach an OVSDB server."""

    addresses: tuple[str, ...]
    timeout_s: int = 180
    retry_max_s: int = 180
    probe_interval_ms: int = 60000
    private_key: str = ""
    certificate: str = ""
    ca_cert: str = ""

    def __str__(self) -> str:
        return ",".join(self.addresses)

    @property
    def has_tls(self) -> bool:
        return any(address.startswith("ssl:") for address in self.addresses)


@dataclass(frozen=True)
class Nova:
    host: str = option(
        "127.0.0.1",
        "Host of Nova's metadata API, or of 'ovn-metadata serve'.",
        "nova_metadata_host",
        kind="host",
    )
    port: int = option(8775, "Its TCP port.", "nova_metadata_port", kind="port")
    protocol: str = option(
        "http", "Its protocol.", "nova_metadata_protocol", choices=["http", "https"]
    )
    ca_cert: str = option(
        "", "PEM file with the CA of Nova's certificate. Empty: the system's CAs.", "auth_ca_cert"
    )
    insecure: bool = option(False, "Do not verify Nova's certificate.", "nova_metadata_insecure")
    client_cert: str = option(
        "",
        "PEM file with a client certificate for Nova. Used only with its key.",
        "nova_client_cert",
    )
    client_key: str = option("", "PEM file with that key.", "nova_client_priv_key")


@dataclass(frozen=True)
class Outages:
    """What the proxy does while the backend is slow or fails. 0 turns each off."""

    wait_timeout_s: float = option(
        120,
        "Seconds that a booting guest is kept waiting for a failing backend. 0: none.",
        "outage_patience",
        min=0,
        off=0,
    )
    stale_for_s: float = option(
        3600,
        "Age in seconds of the oldest last good answer that a guest gets while Nova fails. "
        "0: none.",
        "stale_for",
        min=0,
        off=0,
    )
    concurrency: int = option(
        16,
        "Requests that this host has at Nova at once. One instance has at most half.",
        "backend_concurrency",
        min=1,
        off=0,
    )
    read_ahead: bool = option(
        True,
        "At cloud-init's probe, fetch from Nova in parallel what it will ask for next.",
        off=False,
    )


@dataclass(frozen=True)
class Ovn:
    ovn_sb_connection: tuple[str, ...] = option(
        ["tcp:127.0.0.1:6642"],
        "The southbound database: unix:, tcp: or ssl: addresses of cluster members or relays.",
    )
    ovn_sb_private_key: str = option("", _PEM.format("our private key", "southbound"))
    ovn_sb_certificate: str = option("", _PEM.format("our certificate", "southbound"))
    ovn_sb_ca_cert: str = option("", _PEM.format("the CA certificate", "southbound"))
    ovn_nb_connection: tuple[str, ...] = option(
        ["tcp:127.0.0.1:6641"], "The northbound database, for northbound management alone."
    )
    ovn_nb_private_key: str = option("", _PEM.format("our private key", "northbound"))
    ovn_nb_certificate: str = option("", _PEM.format("our certificate", "northbound"))
    ovn_nb_ca_cert: str = option("", _PEM.format("the CA certificate", "northbound"))
    ovsdb_connection_timeout: int = option(180, "Seconds that a transaction may take.", min=1)
    ovsdb_retry_max_interval: int = option(
        180, "Most seconds between attempts to connect. Values above 8 count as 8.", min=1
    )
    ovsdb_probe_interval: int = option(
        60000, "Milliseconds of silence before a connection is probed. 0: never.", min=0
    )
    ovsdb_log_level: str = option(
        "INFO",
        "DEBUG logs all that the OVSDB library does; any other, only its errors.",
        choices=["CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG"],
    )

    def remote(self, prefix: str) -> Remote:
        addresses, *tls_files = (
            getattr(self, f"{prefix}_{name}")
            for name in ["connection", "private_key", "certificate", "ca_cert"]
        )
        times = self.ovsdb_connection_timeout, self.ovsdb_retry_max_interval
        return Remote(addresses, *times, self.ovsdb_probe_interval, *tls_files)


@dataclass(frozen=True)
class Flow:
    provider_cidr: str = option(
        "100.100.0.0/16", "Range of the Meta IPs that stand for ports on br-meta."
    )
    provider_base_mac: str = option("fa:16:ee:00:00:00", "First of the Meta MACs.")
    bridges: tuple[str, ...] = option(
        [], "Plain Open vSwitch bridges whose guests the bridge datapath serves."
    )
    next_hops: tuple[str, ...] = option(
        [], "Further addresses whose ARP is answered, such as a retired DHCP port's.", kind="ipv4"
    )


@dataclass(frozen=True)
class Macvtap:
    default_link: str = option("", "Lower link of a macvtap NIC whose instance file names none.")
    default_mode: str = option(
        "bridge", "Mode of a macvtap NIC whose instance file names none.", choices=MACVTAP_MODES
    )


@dataclass(frozen=True)
class Identity:
    issuer_url: str = option(
        "",
        "Where to ask for guests' identity tokens: the https URL of 'ovn-metadata issuer serve'. "
        "Empty: off.",
    )
    ca_cert: str = option(
        "",
        "PEM file with the CA of the issuer's certificate. Empty: ovn_sb_ca_cert or, without "
        "that, the system's CAs.",
    )
    certificate: str = option(
        "",
        "PEM file with the certificate by which the issuer knows this host. Empty: "
        "ovn_sb_certificate.",
    )
    private_key: str = option("", "PEM file with its key. Empty: ovn_sb_private_key.")
    allow_containers: bool = option(
        False, "Let a token reach what is behind the guest's own NAT, such as its containers."
    )


@dataclass(frozen=True)
class RateLimit:
    ip_versions: tuple[int, ...] = option(
        ["4"], "IP versions to limit: 4, 6 or both.", choices=["4", "6"]
    )
    base_window_s: int = option(10, "The long window, in seconds.", "base_window_duration", min=1)
    base_requests: int = option(
        10,
        "Requests allowed in it. One boot of cloud-init makes about 30.",
        "base_query_rate_limit",
        min=0,
    )
    burst_window_s: int = option(
        10, "The short window, in seconds.", "burst_window_duration", min=1
    )
    burst_requests: int = option(10, "Requests allowed in it.", "burst_query_rate_limit", min=0)


def _timeout(name: str, seconds: int, what: str) -> Any:
    return option(seconds, f"Seconds {what}.", f"timeout_{name}", min=1)


@dataclass(frozen=True)
class Timeouts:
    """haproxy's, in seconds."""

    connect: int = _timeout("connect", 30, "to connect to the proxy")
    http_request: int = _timeout("http_request", 30, "for a guest to send a whole request")
    http_keep_alive: int = _timeout("http_keep_alive", 30, "that an idle connection is kept")
    client: int = _timeout("client", 32, "that a guest may stall")
    server: int = _timeout("server", 32, "before a slow backend costs the guest a 504")


class State:
    """The files below `state_path` that are ours alone.

    Only the agent's user can enter `private`. haproxy and the proxy are handed `shared` open,
    so they reach it whichever user they are, and no other process does.
    """

    def __init__(self, private: Path) -> None:
        self.private = private
        self.lock = private / agent_lock.LOCK
        self.agent_control = private / agent_lock.CONTROL_SOCKET
        self.proxy_control = private / "proxy-control.sock"
        self.proxy_launch = private / "proxy-launch.sock"
        self.last_bindings = private / "bindings.jsonl"
        self.shared = private / "shared"
        self.proxy_socket = self.shared / "proxy.sock"
        self.agent_socket = self.shared / "agent.sock"
        self.passwords = self.shared / "passwords"
        self.boots = self.shared / "boots"

    def create(self) -> None:
        self.private.parent.mkdir(parents=True, exist_ok=True)
        modes = {self.private: 0o700, self.shared: 0o755, self.passwords: 0o777, self.boots: 0o777}
        for path, mode in modes.items():
            path.mkdir(mode=0o700, exist_ok=True)
            path.chmod(mode)


@dataclass(frozen=True)
class Config:
    state_path: Path = option("/var/lib/neutron", "Directory for sockets and other state.")
    nova: Nova = group(Nova, "DEFAULT")
    shared_secret: str = option(
        "",
        "Key that signs the instance id. Nova has the same option in its [neutron] section. "
        "Write a dollar sign as $$.",
        "metadata_proxy_shared_secret",
        secret=True,
        after="nova_metadata_protocol",
    )
    external_pids: Path = option("$state_path/external/pids", "Directory for haproxy's pid files.")
    proxy_socket: Path = option(
        "$state_path/metadata_proxy",
        "UNIX socket of the proxy, for health probes and for the haproxy processes that "
        "Neutron's agent left running.",
        "metadata_proxy_socket",
    )
    proxy_socket_mode: str = option(
        "deduce",
        "Who may connect to that socket, and so ask as any guest: user is 0644, group 0664, "
        "all 0666. deduce is user, or 0660 if metadata_proxy_user is another.",
        "metadata_proxy_socket_mode",
        choices=["deduce", "user", "group", "all"],
    )
    proxy_user: str = option(
        "",
        "User of haproxy and the proxy, by name or number. Empty: the agent's. Never root: "
        "nobody takes its place.",
        "metadata_proxy_user",
    )
    proxy_group: str = option("", "Their group. Empty: that user's own.", "metadata_proxy_group")
    backlog: int = option(
        4096, "Connections that may queue on the proxy's socket.", "metadata_backlog", min=1
    )
    agent_down_time_s: int = option(
        75,
        "Neutron's option of that name, in seconds. Heartbeats are spread over a third of it, "
        "but at least 3 and at most 10 seconds.",
        "agent_down_time",
        min=1,
    )
    datapaths: tuple[str, ...] = _metadata(
        ["namespace"],
        "How requests reach the proxy: namespace or flow on OVN, bridge on plain Open vSwitch, "
        "tap on a Linux bridge, macvtap. namespace and flow exclude each other.",
        choices=list(DATAPATHS),
    )
    backend: str = _metadata(
        "nova",
        "Who answers: Nova, or the built-in store of instance files.",
        choices=["nova", "local"],
    )
    outages: Outages = group(Outages, "metadata")
    instance_dir: Path = _metadata("$state_path/instances", "Directory of instance files.")
    answer_dhcp: bool = _metadata(
        True,
        "On the tap and macvtap datapaths, lease a NIC the static IPv4 address that its "
        "instance file gives it.",
    )
    publish_networks: str = _metadata(
        "true",
        "Where the served networks are listed, for 'ovn-metadata wait'. true: in this host's "
        "Chassis and Chassis_Private rows. private: in the latter alone, which costs the other "
        "hypervisors nothing, and spares a recent ovn-northd a full recompute.",
        kind="publishing",
    )
    register_as: str = _metadata(
        "metadata-agent",
        "Which of Neutron's agents this is to neutron-server. Choose ovn-agent only where it "
        "replaces neutron-ovn-agent, not beside one.",
        choices=["metadata-agent", "ovn-agent"],
    )
    metrics_listen: tuple[str, int] | None = _metadata(
        "", "HOST:PORT on which to serve Prometheus metrics at /metrics. Empty: off."
    )
    ovn: Ovn = group(Ovn, "ovn")
    ovsdb_connection: str = _ovs(
        "unix:/usr/local/var/run/openvswitch/db.sock", "This host's Open vSwitch database."
    )
    ovsdb_connection_timeout: int = _ovs(180, "Seconds that a transaction may take.", min=1)
    manage_northbound: bool = option(
        False,
        "Create metadata localports and routes, for OVN without Neutron.",
        "manage",
        section="northbound",
    )
    flow: Flow = group(Flow, "flow")
    macvtap: Macvtap = group(Macvtap, "macvtap")
    libvirt_uri: str = option(
        "auto",
        "The libvirt whose domains are followed and served. auto: qemu:///system, if the tap, "
        "macvtap or bridge datapath is on and libvirt's socket is in place. Empty: none.",
        "uri",
        section="libvirt",
    )
    hop_limit: int = _guard(
        0,
        "TTL and hop limit of replies. At 1 they reach a guest, but no container behind its "
        "NAT. It needs nft. 0: the kernel's.",
        min=0,
        max=255,
    )
    refuse_forwarded: bool = _guard(
        False,
        "Answer 403 to a request with X-Forwarded-For or Forwarded, which a proxy in the guest "
        "has passed on.",
    )
    identity: Identity | None = group(Identity, "identity")
    rate_limit_enabled: bool = option(
        False,
        "Answer 429 to an address that exceeds either window.",
        section="metadata_rate_limiting",
    )
    rate_limit: RateLimit | None = group(RateLimit, "metadata_rate_limiting")
    timeouts: Timeouts = group(Timeouts, "metadata_haproxy")

    @property
    def southbound(self) -> Remote:
        return self.ovn.remote("ovn_sb")

    @property
    def northbound(self) -> Remote:
        return self.ovn.remote("ovn_nb")

    @property
    def vswitch(self) -> Remote:
        return Remote((self.ovsdb_connection,), self.ovsdb_connection_timeout, retry_max_s=1)

    @property
    def guard(self) -> Guard:
        return Guard(self.hop_limit, self.refuse_forwarded)

    @property
    def has_remote_backend(self) -> bool:
        return self.backend == "nova"

    @property
    def mechanisms(self) -> list[str]:
        return sorted({DATAPATHS[name].mechanism for name in self.datapaths})

    def uses(self, database: str) -> bool:
        """Whether a datapath reads the "vswitch" or the "southbound" database."""
        return any(database in DATABASES[DATAPATHS[name].source] for name in self.datapaths)

    def tls_files(self) -> dict[str, str]:
        """Return the paths of the certificates and keys that are in use, by option."""
        files, southbound, northbound = {}, self.southbound, self.northbound
        if self.has_remote_backend and self.nova.protocol == "https":
            files["[DEFAULT] auth_ca_cert"] = "" if self.nova.insecure else self.nova.ca_cert
            files["[DEFAULT] nova_client_cert"] = self.nova.client_cert
            files["[DEFAULT] nova_client_priv_key"] = self.nova.client_key
        peers = {
            "[identity] ": self.identity,
            "[ovn] ovn_sb_": self.uses("southbound") and southbound.has_tls and southbound,
            "[ovn] ovn_nb_": self.manage_northbound and northbound.has_tls and northbound,
        }
        for prefix, peer in peers.items():
            for name in ("ca_cert", "certificate", "private_key") if peer else ():
                files[prefix + name] = getattr(peer, name)
        return {option: path for option, path in files.items() if path}

    @functools.cached_property
    def state(self) -> State:
        return State(self.state_path / "ovn-metadata")
