"""The options, under the names that neutron-ovn-metadata-agent gives them, and our additions."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from oslo_config import cfg, types

from ovn_metadata.config.datapaths import DATAPATHS

MACVTAP_MODES = ("bridge", "vepa", "private", "passthru")


class _Publishing(types.String):  # type: ignore[misc]
    """Takes every spelling of a boolean too."""

    def __call__(self, value: Any) -> Any:
        with contextlib.suppress(ValueError):
            value = types.Boolean()(value)
        return super().__call__(str(value).lower())


def _tls_files(database: str, prefix: str) -> list[Any]:
    return [
        cfg.StrOpt(
            f"{prefix}_{name}",
            default="",
            help=f"PEM file with {what}, for an ssl: connection to the {database}.",
        )
        for name, what in [
            ("private_key", "our private key"),
            ("certificate", "our certificate"),
            ("ca_cert", "the CA certificate"),
        ]
    ]


STATE_PATH = cfg.StrOpt(
    "state_path",
    default="/var/lib/neutron",
    help="Directory for sockets and other state.",
)

SECTIONS: dict[str, list[Any]] = {
    "DEFAULT": [
        STATE_PATH,
        cfg.HostAddressOpt(
            "nova_metadata_host",
            default="127.0.0.1",
            help="Host of Nova's metadata API, or of 'ovn-metadata serve'.",
        ),
        cfg.PortOpt("nova_metadata_port", default=8775, help="Its TCP port."),
        cfg.StrOpt(
            "nova_metadata_protocol",
            default="http",
            choices=["http", "https"],
            help="Its protocol.",
        ),
        cfg.StrOpt(
            "metadata_proxy_shared_secret",
            default="",
            secret=True,
            help="Key that signs the instance id. Nova has the same option in its "
            "[neutron] section. Write a dollar sign as $$.",
        ),
        cfg.StrOpt(
            "auth_ca_cert",
            default="",
            help="PEM file with the CA of Nova's certificate. Empty: the system's CAs.",
        ),
        cfg.BoolOpt(
            "nova_metadata_insecure", default=False, help="Do not verify Nova's certificate."
        ),
        cfg.StrOpt(
            "nova_client_cert",
            default="",
            help="PEM file with a client certificate for Nova. Used only with its key.",
        ),
        cfg.StrOpt("nova_client_priv_key", default="", help="PEM file with that key."),
        cfg.StrOpt(
            "external_pids",
            default="$state_path/external/pids",
            help="Directory for haproxy's pid files.",
        ),
        cfg.StrOpt(
            "metadata_proxy_socket",
            default="$state_path/metadata_proxy",
            help="UNIX socket of the proxy, for health probes and for the haproxy "
            "processes that Neutron's agent left running.",
        ),
        cfg.StrOpt(
            "metadata_proxy_socket_mode",
            default="deduce",
            choices=["deduce", "user", "group", "all"],
            help="Who may connect to that socket, and so ask as any guest: user is 0644, group "
            "0664, all 0666. deduce is user, or 0660 if metadata_proxy_user is another.",
        ),
        cfg.StrOpt(
            "metadata_proxy_user",
            default="",
            help="User of haproxy and the proxy, by name or number. Empty: the agent's. "
            "Never root: nobody takes its place.",
        ),
        cfg.StrOpt("metadata_proxy_group", default="", help="Their group. Empty: that user's own."),
        cfg.IntOpt(
            "metadata_backlog",
            default=4096,
            min=1,
            help="Connections that may queue on the proxy's socket.",
        ),
        cfg.IntOpt(
            "agent_down_time",
            default=75,
            min=1,
            help="Neutron's option of that name, in seconds. Heartbeats are spread over a "
            "third of it, but at least 3 and at most 10 seconds.",
        ),
    ],
    "metadata": [
        cfg.ListOpt(
            "datapaths",
            default=["namespace"],
            item_type=types.String(choices=list(DATAPATHS)),
            help="How requests reach the proxy: namespace or flow on OVN, bridge on plain "
            "Open vSwitch, tap on a Linux bridge, macvtap. namespace and flow exclude each other.",
        ),
        cfg.StrOpt(
            "backend",
            default="nova",
            choices=["nova", "local"],
            help="Who answers: Nova, or the built-in store of instance files.",
        ),
        cfg.IntOpt(
            "outage_patience",
            default=120,
            min=0,
            help="Seconds that a booting guest is kept waiting for a failing backend. 0: none.",
        ),
        cfg.IntOpt(
            "stale_for",
            default=3600,
            min=0,
            help="Age in seconds of the oldest last good answer that a guest gets while Nova "
            "fails. 0: none.",
        ),
        cfg.IntOpt(
            "backend_concurrency",
            default=16,
            min=1,
            help="Requests that this host has at Nova at once. One instance has at most half.",
        ),
        cfg.BoolOpt(
            "read_ahead",
            default=True,
            help="At cloud-init's probe, fetch from Nova in parallel what it will ask for next.",
        ),
        cfg.StrOpt(
            "instance_dir", default="$state_path/instances", help="Directory of instance files."
        ),
        cfg.BoolOpt(
            "answer_dhcp",
            default=True,
            help="On the tap and macvtap datapaths, lease a NIC the static IPv4 address that its "
            "instance file gives it.",
        ),
        cfg.Opt(
            "publish_networks",
            type=_Publishing(choices=["true", "private", "false"]),
            default="true",
            help="Where the served networks are listed, for 'ovn-metadata wait'. true: in this "
            "host's Chassis and Chassis_Private rows. private: in the latter alone, which costs "
            "the other hypervisors nothing, and spares a recent ovn-northd a full recompute.",
        ),
        cfg.StrOpt(
            "register_as",
            default="metadata-agent",
            choices=["metadata-agent", "ovn-agent"],
            help="Which of Neutron's agents this is to neutron-server. Choose ovn-agent only "
            "where it replaces neutron-ovn-agent, not beside one.",
        ),
        cfg.StrOpt(
            "metrics_listen",
            default="",
            help="HOST:PORT on which to serve Prometheus metrics at /metrics. Empty: off.",
        ),
    ],
    "ovn": [
        cfg.ListOpt(
            "ovn_sb_connection",
            default=["tcp:127.0.0.1:6642"],
            help="The southbound database: unix:, tcp: or ssl: addresses of cluster "
            "members or relays.",
        ),
        *_tls_files("southbound", "ovn_sb"),
        cfg.ListOpt(
            "ovn_nb_connection",
            default=["tcp:127.0.0.1:6641"],
            help="The northbound database, for northbound management alone.",
        ),
        *_tls_files("northbound", "ovn_nb"),
        cfg.IntOpt(
            "ovsdb_connection_timeout",
            default=180,
            min=1,
            help="Seconds that a transaction may take.",
        ),
        cfg.IntOpt(
            "ovsdb_retry_max_interval",
            default=180,
            min=1,
            help="Most seconds between attempts to connect. Values above 8 count as 8.",
        ),
        cfg.IntOpt(
            "ovsdb_probe_interval",
            default=60000,
            min=0,
            help="Milliseconds of silence before a connection is probed. 0: never.",
        ),
        cfg.StrOpt(
            "ovsdb_log_level",
            default="INFO",
            choices=["CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG"],
            help="DEBUG logs all that the OVSDB library does; any other, only its errors.",
        ),
    ],
    "ovs": [
        cfg.StrOpt(
            "ovsdb_connection",
            default="unix:/usr/local/var/run/openvswitch/db.sock",
            help="This host's Open vSwitch database.",
        ),
        cfg.IntOpt(
            "ovsdb_connection_timeout",
            default=180,
            min=1,
            help="Seconds that a transaction may take.",
        ),
    ],
    "northbound": [
        cfg.BoolOpt(
            "manage",
            default=False,
            help="Create metadata localports and routes, for OVN without Neutron.",
        ),
    ],
    "flow": [
        cfg.StrOpt(
            "provider_cidr",
            default="100.100.0.0/16",
            help="Range of the Meta IPs that stand for ports on br-meta.",
        ),
        cfg.StrOpt(
            "provider_base_mac", default="fa:16:ee:00:00:00", help="First of the Meta MACs."
        ),
        cfg.ListOpt(
            "bridges",
            default=[],
            help="Plain Open vSwitch bridges whose guests the bridge datapath serves.",
        ),
        cfg.ListOpt(
            "next_hops",
            default=[],
            item_type=types.IPAddress(version=4),
            help="Further addresses whose ARP is answered, such as a retired DHCP port's.",
        ),
    ],
    "macvtap": [
        cfg.StrOpt(
            "default_link",
            default="",
            help="Lower link of a macvtap NIC whose instance file names none.",
        ),
        cfg.StrOpt(
            "default_mode",
            default="bridge",
            choices=MACVTAP_MODES,
            help="Mode of a macvtap NIC whose instance file names none.",
        ),
    ],
    "libvirt": [
        cfg.StrOpt(
            "uri",
            default="auto",
            help="The libvirt whose domains are followed and served. auto: qemu:///system, if "
            "the tap, macvtap or bridge datapath is on and libvirt's socket is in place. "
            "Empty: none.",
        ),
    ],
    "guard": [
        cfg.IntOpt(
            "hop_limit",
            default=0,
            min=0,
            max=255,
            help="TTL and hop limit of replies. At 1 they reach a guest, but no container "
            "behind its NAT. It needs nft. 0: the kernel's.",
        ),
        cfg.BoolOpt(
            "refuse_forwarded",
            default=False,
            help="Answer 403 to a request with X-Forwarded-For or Forwarded, which a proxy in "
            "the guest has passed on.",
        ),
    ],
    "identity": [
        cfg.StrOpt(
            "issuer_url",
            default="",
            help="Where to ask for guests' identity tokens: the https URL of 'ovn-metadata "
            "issuer serve'. Empty: off.",
        ),
        cfg.StrOpt(
            "ca_cert",
            default="",
            help="PEM file with the CA of the issuer's certificate. Empty: ovn_sb_ca_cert or, "
            "without that, the system's CAs.",
        ),
        cfg.StrOpt(
            "certificate",
            default="",
            help="PEM file with the certificate by which the issuer knows this host. Empty: "
            "ovn_sb_certificate.",
        ),
        cfg.StrOpt(
            "private_key", default="", help="PEM file with its key. Empty: ovn_sb_private_key."
        ),
        cfg.BoolOpt(
            "allow_containers",
            default=False,
            help="Let a token reach what is behind the guest's own NAT, such as its containers.",
        ),
    ],
    "metadata_rate_limiting": [
        cfg.BoolOpt(
            "rate_limit_enabled",
            default=False,
            help="Answer 429 to an address that exceeds either window.",
        ),
        cfg.ListOpt(
            "ip_versions",
            default=["4"],
            item_type=types.String(choices=["4", "6"]),
            help="IP versions to limit: 4, 6 or both.",
        ),
        cfg.IntOpt("base_window_duration", default=10, min=1, help="The long window, in seconds."),
        cfg.IntOpt(
            "base_query_rate_limit",
            default=10,
            min=0,
            help="Requests allowed in it. One boot of cloud-init makes about 30.",
        ),
        cfg.IntOpt(
            "burst_window_duration", default=10, min=1, help="The short window, in seconds."
        ),
        cfg.IntOpt("burst_query_rate_limit", default=10, min=0, help="Requests allowed in it."),
    ],
    "metadata_haproxy": [
        cfg.IntOpt(f"timeout_{name}", default=seconds, min=1, help=f"Seconds {what}.")
        for name, seconds, what in [
            ("connect", 30, "to connect to the proxy"),
            ("http_request", 30, "for a guest to send a whole request"),
            ("http_keep_alive", 30, "that an idle connection is kept"),
            ("client", 32, "that a guest may stall"),
            ("server", 32, "before a slow backend costs the guest a 504"),
        ]
    ],
}

# What a reload applies, by section, besides oslo.log's options. Any other change takes a restart.
_RELOADABLE = {
    "DEFAULT": "nova_.*|auth_ca_cert|metadata_proxy_shared_secret",
    "metadata": "outage_patience|stale_for|backend_concurrency|read_ahead",
    "ovn": "ovsdb_log_level",
    **dict.fromkeys(["guard", "identity", "metadata_rate_limiting"], ".*"),
}
for _section, _names in _RELOADABLE.items():
    for _option in SECTIONS[_section]:
        _option.mutable = bool(re.fullmatch(_names, _option.dest))


def register(conf: Any) -> None:
    conf.register_cli_opt(STATE_PATH)
    for section, options in SECTIONS.items():
        conf.register_opts(options, group=None if section == "DEFAULT" else section)


def list_opts() -> list[tuple[str, list[Any]]]:
    """Return the options for oslo-config-generator."""
    return list(SECTIONS.items())
