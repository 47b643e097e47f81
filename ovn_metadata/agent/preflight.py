"""What must hold before the agent starts. Each check raises an error that names the cause."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable

from ovn_metadata.config import Config, Remote
from ovn_metadata.config.datapaths import PROGRAMS
from ovn_metadata.errors import InputError
from ovn_metadata.host import accounts
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.system import programs


def check(config: Config) -> None:
    check_options(config)
    for each in checks(config).values():
        each(config)


def check_options(config: Config) -> None:
    if {"namespace", "flow"} <= set(config.datapaths):
        raise InputError("[metadata] datapaths: namespace and flow exclude each other; keep one")
    if "bridge" in config.datapaths and not config.flow.bridges:
        raise InputError("[flow] bridges: empty, but the bridge datapath needs at least one")


def checks(config: Config) -> dict[str, Callable[[Config], object]]:
    """Return the checks that apply, by the names that `check-config` prints."""
    return {
        "programs": check_programs,
        **({"flow options": check_flow_options} if "br_meta" in config.mechanisms else {}),
        "proxy's user": lambda config: accounts.guest_facing(config, os.geteuid()),
        "backend's files": check_backend_files,
        **({"identity's files": check_identity_files} if config.identity else {}),
        "databases' files": check_database_files,
    }


def check_programs(config: Config) -> None:
    needed = [name for mechanism in config.mechanisms for name in PROGRAMS[mechanism]]
    if config.guard.hop_limit or (config.identity and not config.identity.allow_containers):
        needed.append("nft")
    for name in ["haproxy", "setpriv", *needed]:
        programs.find(name)


def check_flow_options(config: Config) -> None:
    from ovn_metadata.datapath.br_meta import bridge

    bridge.check_options(config)


def check_backend_files(config: Config) -> None:
    if tls := Settings.of(config).tls:
        from ovn_metadata.proxy.backends.nova import connections

        connections.tls_context(tls)


def check_identity_files(config: Config) -> None:
    if config.identity:
        from ovn_metadata.identity import client

        client.tls_context(config.identity)


def check_database_files(config: Config) -> None:
    if config.uses("southbound") and config.southbound.has_tls:
        _check_tls_files(config.southbound, "ovn_sb")
    if config.manage_northbound and config.northbound.has_tls:
        _check_tls_files(config.northbound, "ovn_nb")


def _check_tls_files(remote: Remote, prefix: str) -> None:
    for name in ("private_key", "certificate", "ca_cert"):
        if not (path := getattr(remote, name)):
            raise InputError(f"[ovn] {prefix}_{name}: empty, but an ssl: connection needs it")
        try:
            open(path, "rb").close()
        except OSError as error:
            detail = f"cannot read {path}: {error.strerror}"
            raise InputError(f"[ovn] {prefix}_{name}: {detail}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        options = f"{prefix}_ca_cert"
        context.load_verify_locations(remote.ca_cert)
        options = f"{prefix}_certificate and {prefix}_private_key"
        context.load_cert_chain(remote.certificate, remote.private_key, password="")
    except ssl.SSLError as error:
        raise InputError(f"[ovn] {options}: not usable: {error.reason or 'not PEM'}") from None
