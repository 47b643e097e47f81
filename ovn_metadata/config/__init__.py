"""The configuration as typed values. `reading` builds it from files and flags."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path

from ovn_metadata.config.datapaths import DATABASES, DATAPATHS
from ovn_metadata.model import Guard
from ovn_metadata.system import agent_lock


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
    host: str
    port: int
    protocol: str
    insecure: bool
    ca_cert: str
    client_cert: str
    client_key: str


@dataclass(frozen=True)
class RateLimit:
    ip_versions: tuple[int, ...]
    base_window_s: int
    base_requests: int
    burst_window_s: int
    burst_requests: int


@dataclass(frozen=True)
class Outages:
    """What the proxy does while the backend is slow or fails. 0 turns each off."""

    wait_timeout_s: float = 0
    stale_for_s: float = 0
    concurrency: int = 0
    read_ahead: bool = False


@dataclass(frozen=True)
class Timeouts:
    """haproxy's, in seconds."""

    connect: int
    http_request: int
    http_keep_alive: int
    client: int
    server: int


@dataclass(frozen=True)
class Flow:
    provider_cidr: str
    provider_base_mac: str
    bridges: tuple[str, ...]
    next_hops: tuple[str, ...]


@dataclass(frozen=True)
class Macvtap:
    default_link: str
    default_mode: str


@dataclass(frozen=True)
class Identity:
    issuer_url: str
    ca_cert: str
    certificate: str
    private_key: str
    allow_containers: bool = False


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
    state_path: Path
    external_pids: Path
    proxy_socket: Path
    proxy_socket_mode: str
    proxy_user: str
    proxy_group: str
    backlog: int
    agent_down_time_s: int
    shared_secret: str = field(repr=False)
    datapaths: tuple[str, ...]
    backend: str
    instance_dir: Path
    publish_networks: str  # true, private or false
    register_as: str
    metrics_listen: tuple[str, int] | None
    manage_northbound: bool
    nova: Nova
    southbound: Remote
    northbound: Remote
    vswitch: Remote
    rate_limit: RateLimit | None
    outages: Outages
    timeouts: Timeouts
    flow: Flow
    macvtap: Macvtap
    libvirt_uri: str  # empty: libvirt is not followed
    answer_dhcp: bool
    guard: Guard
    identity: Identity | None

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
