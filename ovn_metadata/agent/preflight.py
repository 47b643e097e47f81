"""What must hold before the agent starts. Each check raises an error that names the cause."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable

from ovn_metadata.config import Config, Remote
from ovn_metadata.datapath.br_meta import bridge as meta_bridge
from ovn_metadata.errors import InputError
from ovn_metadata.host import accounts
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.system import programs

PROGRAMS = {
    "namespace": ["ss"],
    "flow": ["ovs-ofctl", "ss"],
    "bridge": ["ovs-ofctl", "ss"],
    "macvtap": ["nft", "ss", "tc"],
}


def uses_southbound(config: Config) -> bool:
    return not {"namespace", "flow"}.isdisjoint(config.datapaths)


def check_programs(config: Config) -> None:
    needed = [name for datapath in config.datapaths for name in PROGRAMS[datapath]]
    for name in ["haproxy", "setpriv", *needed]:
        programs.find(name)


def check_account(config: Config) -> None:
    accounts.guest_facing(config, os.geteuid())


def check_backend_files(config: Config) -> None:
    if tls := Settings.of(config).tls:
        from ovn_metadata.proxy.backends.nova import (
            client,  # it brings webob, which the agent can do without
        )

        client.tls_context(tls)


def check_database_files(config: Config) -> None:
    if uses_southbound(config):
        _check_tls_files(config.southbound, "ovn_sb")
    if config.manage_northbound:
        _check_tls_files(config.northbound, "ovn_nb")


def _check_tls_files(remote: Remote, prefix: str) -> None:
    if not any(address.startswith("ssl:") for address in remote.addresses):
        return
    for name in ("private_key", "certificate", "ca_cert"):
        if not (path := getattr(remote, name)):
            raise InputError(f"[ovn] {prefix}_{name}: empty, but an ssl: connection needs it")
        try:
            open(path, "rb").close()
        except OSError as error:
            raise InputError(
                f"[ovn] {prefix}_{name}: cannot read {path}: {error.strerror}"
            ) from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        options = f"{prefix}_ca_cert"
        context.load_verify_locations(remote.ca_cert)
        options = f"{prefix}_certificate and {prefix}_private_key"
        context.load_cert_chain(remote.certificate, remote.private_key, password="")
    except ssl.SSLError as error:
        raise InputError(f"[ovn] {options}: not usable: {error.reason or 'not PEM'}") from None


CHECKS: dict[str, Callable[[Config], None]] = {
    "programs": check_programs,
    "flow options": meta_bridge.check_options,
    "proxy's user": check_account,
    "backend's files": check_backend_files,
    "databases' files": check_database_files,
}
