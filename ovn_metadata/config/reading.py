"""Turns config files and flags into a `Config`, or into one line that says what is wrong."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import re
import string
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from oslo_config import cfg

import ovn_metadata
from ovn_metadata.config import (
    Config,
    Flow,
    Identity,
    Macvtap,
    Nova,
    Outages,
    RateLimit,
    Remote,
    Timeouts,
    ini,
    options,
    selection,
    spelling,
)
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.errors import InputError
from ovn_metadata.model import Guard, parse_mac
from ovn_metadata.system import compat

_OVSDB_ADDRESS = re.compile(r"unix:.+|(tcp|ssl):(\[[^\]]+\]|[^:\s]+):\d{1,5}")
_LIBVIRT_SOCKETS = ("/run/libvirt/libvirt-sock-ro", "/run/libvirt/virtqemud-sock-ro")


def load(argv: Sequence[str] = ()) -> Config:
    """Return the configuration that flags such as `--config-file F` select."""
    return build(parse(cfg.ConfigOpts(), argv))


def parse(conf: Any, argv: Sequence[str], *, implicit: bool = True) -> Any:
    """Register our options with the ConfigOpts `conf`, read its files, and return it."""
    options.register(conf)
    if selection.runs_as(selection.SUCCESSORS):
        conf.set_default("register_as", "ovn-agent", "metadata")
    with one_line_errors():
        conf(
            [*(selection.implicit(argv) if implicit else ()), *argv],
            default_config_files=[],
            default_config_dirs=[],
            project="ovn-metadata",
            prog="ovn-metadata-agent",
            version=ovn_metadata.__version__,
        )
    return conf


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Have oslo.config read files as `ini` does, and fail with one line."""
    compat.read_config_with(ini.Parser)
    try:
        yield
    except cfg.ConfigFileParseError as error:
        raise InputError(_syntax_error(error.config_file, error.msg)) from None
    except cfg.ConfigFilesPermissionDeniedError as error:
        names = ", ".join(error.config_files)
        raise InputError(f"cannot read {names}: Permission denied") from None
    except IsADirectoryError as error:
        raise InputError(f"{error.filename} is a directory; give it as --config-dir") from None
    except (cfg.Error, OSError) as error:
        raise InputError(str(error)) from None


def flags(conf: Any) -> list[str]:
    """Return the flags that select the files of a parsed ConfigOpts, from any directory."""
    return [str(word) for flag in selection.read_by(conf) for word in flag]


def _syntax_error(path: str, detail: str) -> str:
    # oslo.config ends its message with the line itself, which may hold the secret.
    found = re.search(r":(\d+), (.*?)(: ['\"].*|: None)?$", detail, re.DOTALL)
    return f"{path}:{found[1]}: {found[2]}" if found else f"{path}: not an INI file"


def build(conf: Any) -> Config:
    """Return the checked values of a parsed ConfigOpts."""
    main, metadata, ovn, ovs, macvtap, haproxy = (
        _section(conf, name)
        for name in ["DEFAULT", "metadata", "ovn", "ovs", "macvtap", "metadata_haproxy"]
    )
    if metadata.register_as == "ovn-agent":
        spelling.refuse_other_extensions(ini.assignments(conf))
    return Config(
        state_path=Path(main.state_path).absolute(),
        external_pids=Path(main.external_pids).absolute(),
        proxy_socket=Path(main.metadata_proxy_socket).absolute(),
        proxy_socket_mode=main.metadata_proxy_socket_mode,
        proxy_user=main.metadata_proxy_user,
        proxy_group=main.metadata_proxy_group,
        backlog=main.metadata_backlog,
        agent_down_time_s=main.agent_down_time,
        shared_secret=main.metadata_proxy_shared_secret,
        datapaths=tuple(dict.fromkeys(metadata.datapaths)),
        backend=metadata.backend,
        instance_dir=Path(metadata.instance_dir).absolute(),
        publish_networks=metadata.publish_networks,
        register_as=metadata.register_as,
        metrics_listen=(
            host_and_port(metadata.metrics_listen, "[metadata] metrics_listen")
            if metadata.metrics_listen not in ("", "off")
            else None
        ),
        manage_northbound=_section(conf, "northbound").manage,
        nova=Nova(
            main.nova_metadata_host,
            main.nova_metadata_port,
            main.nova_metadata_protocol,
            main.nova_metadata_insecure,
            main.auth_ca_cert,
            main.nova_client_cert,
            main.nova_client_priv_key,
        ),
        southbound=_ovn_remote(ovn, "ovn_sb"),
        northbound=_ovn_remote(ovn, "ovn_nb"),
        vswitch=Remote(
            _addresses([ovs.ovsdb_connection], "[ovs] ovsdb_connection"),
            timeout_s=ovs.ovsdb_connection_timeout,
            retry_max_s=1,
        ),
        outages=Outages(
            metadata.outage_patience,
            metadata.stale_for,
            metadata.backend_concurrency,
            metadata.read_ahead,
        ),
        rate_limit=_rate_limit(_section(conf, "metadata_rate_limiting")),
        timeouts=Timeouts(
            **{name.removeprefix("timeout_"): seconds for name, seconds in vars(haproxy).items()}
        ),
        flow=_flow(_section(conf, "flow")),
        macvtap=Macvtap(macvtap.default_link, macvtap.default_mode),
        libvirt_uri=_libvirt_uri(conf, metadata.datapaths),
        answer_dhcp=metadata.answer_dhcp,
        guard=Guard(**vars(_section(conf, "guard"))),
        identity=_identity(_section(conf, "identity"), ovn),
    )


def host_and_port(text: str, what: str) -> tuple[str, int]:
    """Split `HOST:PORT` or `[IPV6]:PORT`."""
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]*)):(\d{1,5})", text)
    if not found or int(found[3]) > 65535:
        raise InputError(f"{what}: {text!r} is not HOST:PORT, such as 127.0.0.1:9469")
    return found[1] or found[2], int(found[3])


def https_url(text: str, what: str) -> str:
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(text)
        is_plain = re.fullmatch(r"[!-~]+", text) and not re.search(r"[?#@]", text)
        if is_plain and url.scheme == "https" and url.hostname and url.port != 0:
            return text
    raise InputError(f"{what}: {text!r} is not https://HOST[:PORT][/PATH]")


def _section(conf: Any, name: str) -> SimpleNamespace:
    return SimpleNamespace(
        **{option.dest: value_of(conf, name, option) for option in options.SECTIONS[name]}
    )


def value_of(conf: Any, section: str, option: Any) -> Any:
    """Return an option's value; an empty one counts as unset."""
    try:
        value = (conf if section == "DEFAULT" else conf[section])[option.dest]
    except (cfg.Error, ValueError) as error:
        if _is_left_empty(conf, section, option.dest):
            return option.default
        if option.secret:  # the error would quote part of it
            cause = "holds a '$', which starts the name of another option; write it as '$$'"
        elif "\\n" in repr(str(error)):  # and so may the next line
            cause = ini.INDENTED
        elif isinstance(error, cfg.NoSuchOptError):
            cause = f"${error.opt_name} names no option; write a dollar sign as '$$'"
        else:
            cause = str(error).rpartition("is not valid: ")[2]
        raise InputError(f"{_place(conf, section, option.dest)}: {cause}") from None
    if any("\n" in str(item) for item in (value if isinstance(value, list) else [value])):
        raise InputError(f"{_place(conf, section, option.dest)}: {ini.INDENTED}")
    if value not in (None, "", []):
        return value
    if isinstance(option.default, str):
        return string.Template(option.default).substitute(
            state_path=conf.state_path or options.STATE_PATH.default
        )
    return option.default


def _assignment(conf: Any, section: str, name: str) -> ini.Assignment | None:
    """Return the one that counts."""
    found = reversed(ini.assignments(conf))
    return next((each for each in found if (each.section, each.name) == (section, name)), None)


def _is_left_empty(conf: Any, section: str, name: str) -> bool:
    assignment = _assignment(conf, section, name)
    return bool(assignment and assignment.text in ("", '""', "''"))


def _place(conf: Any, section: str, name: str) -> str:
    return str(_assignment(conf, section, name) or f"[{section}] {name}")


def _addresses(addresses: Sequence[str], what: str) -> tuple[str, ...]:
    for address in addresses:
        if not _OVSDB_ADDRESS.fullmatch(address):
            raise InputError(
                f"{what}: {address!r} is none of unix:PATH, tcp:HOST:PORT and ssl:HOST:PORT"
            )
    return tuple(addresses)


def _ovn_remote(ovn: SimpleNamespace, prefix: str) -> Remote:
    addresses, *tls_files = (
        getattr(ovn, f"{prefix}_{name}")
        for name in ["connection", "private_key", "certificate", "ca_cert"]
    )
    return Remote(
        _addresses(addresses, f"[ovn] {prefix}_connection"),
        ovn.ovsdb_connection_timeout,
        ovn.ovsdb_retry_max_interval,
        ovn.ovsdb_probe_interval,
        *tls_files,
    )


def _libvirt_uri(conf: Any, datapaths: Sequence[str]) -> str:
    uri: str = _section(conf, "libvirt").uri
    if uri != "auto":
        return uri
    is_wanted = conf.libvirt.uri and any(DATAPATHS[name].source != "ovn" for name in datapaths)
    if is_wanted and any(map(os.path.exists, _LIBVIRT_SOCKETS)):
        with contextlib.suppress(OSError):  # a container may see the socket, and lack the library
            ctypes.CDLL("libvirt.so.0")
            return "qemu:///system"
    return ""


def _rate_limit(limits: SimpleNamespace) -> RateLimit | None:
    if not limits.rate_limit_enabled:
        return None
    return RateLimit(
        tuple(sorted({int(version) for version in limits.ip_versions})),
        limits.base_window_duration,
        limits.base_query_rate_limit,
        limits.burst_window_duration,
        limits.burst_query_rate_limit,
    )


def _identity(identity: SimpleNamespace, ovn: SimpleNamespace) -> Identity | None:
    if not identity.issuer_url:
        return None
    files = {
        name: getattr(identity, name) or getattr(ovn, f"ovn_sb_{name}")
        for name in ("ca_cert", "certificate", "private_key")
    }
    for name in ("certificate", "private_key"):
        if not files[name]:
            raise InputError(
                f"[identity] {name}: empty, as is [ovn] ovn_sb_{name}, but the issuer knows a "
                "host by its certificate"
            )
    return Identity(
        https_url(identity.issuer_url, "[identity] issuer_url"),
        **files,
        allow_containers=identity.allow_containers,
    )


def _flow(flow: SimpleNamespace) -> Flow:
    try:
        cidr = ipaddress.IPv4Network(flow.provider_cidr)
    except ValueError as error:
        raise InputError(f"[flow] provider_cidr: {error}") from None
    if not (mac := parse_mac(flow.provider_base_mac)):
        raise InputError(
            f"[flow] provider_base_mac: {flow.provider_base_mac!r} is not a MAC address"
        )
    return Flow(str(cidr), mac, tuple(flow.bridges), tuple(flow.next_hops))
