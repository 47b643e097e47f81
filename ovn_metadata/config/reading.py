"""Turns config files and flags into a `Config`, or into one line that says what is wrong."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import ipaddress
import os
import re
import string
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from oslo_config import cfg

import ovn_metadata
from ovn_metadata.config import Config, Identity, ini, options, selection, spelling
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.errors import InputError
from ovn_metadata.model import parse_mac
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
    config: Config = _fill(Config, conf)
    if config.register_as == "ovn-agent":
        spelling.refuse_other_extensions(ini.assignments(conf))
    return dataclasses.replace(
        config,
        libvirt_uri=_libvirt_uri(conf, config),
        rate_limit=config.rate_limit if config.rate_limit_enabled else None,
        identity=_identity(config),
    )


def _fill(holder: Any, conf: Any) -> Any:
    """Return a dataclass of options, with their values."""

    def value(field: dataclasses.Field[Any]) -> Any:
        if "group" in field.metadata:
            return _fill(field.metadata["group"], conf)
        section, option = options.BY_FIELD[field]
        found = value_of(conf, section, option)
        if convert := _CONVERTERS.get(option.dest):
            return convert(found, f"[{section}] {option.dest}")
        if field.type == "Path":
            return Path(found).absolute()
        return tuple(found) if isinstance(found, list) else found

    return holder(*map(value, dataclasses.fields(holder)))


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


def _libvirt_uri(conf: Any, config: Config) -> str:
    if config.libvirt_uri != "auto":
        return config.libvirt_uri
    sources = {DATAPATHS[name].source for name in config.datapaths}
    if conf.libvirt.uri and sources - {"ovn"} and any(map(os.path.exists, _LIBVIRT_SOCKETS)):
        with contextlib.suppress(OSError):  # a container may see the socket, and lack the library
            ctypes.CDLL("libvirt.so.0")
            return "qemu:///system"
    return ""


def _identity(config: Config) -> Identity | None:
    if not ((identity := config.identity) and identity.issuer_url):
        return None
    files = {
        name: getattr(identity, name) or getattr(config.southbound, name)
        for name in ("ca_cert", "certificate", "private_key")
    }
    for name in ("certificate", "private_key"):
        if not files[name]:
            raise InputError(
                f"[identity] {name}: empty, as is [ovn] ovn_sb_{name}, but the issuer knows a "
                "host by its certificate"
            )
    https_url(identity.issuer_url, "[identity] issuer_url")
    return dataclasses.replace(identity, **files)


def _network(text: str, what: str) -> str:
    try:
        return str(ipaddress.IPv4Network(text))
    except ValueError as error:
        raise InputError(f"{what}: {error}") from None


def _mac(text: str, what: str) -> str:
    if not (mac := parse_mac(text)):
        raise InputError(f"{what}: {text!r} is not a MAC address")
    return mac


# By option: what checks its value further, and gives it the form of its field.
_CONVERTERS: dict[str, Callable[[Any, str], object]] = {
    "datapaths": lambda names, _: tuple(dict.fromkeys(names)),
    "metrics_listen": lambda text, what: None if text in ("", "off") else host_and_port(text, what),
    "ovn_sb_connection": _addresses,
    "ovn_nb_connection": _addresses,
    "ovsdb_connection": lambda address, what: _addresses([address], what)[0],
    "provider_cidr": _network,
    "provider_base_mac": _mac,
    "ip_versions": lambda versions, _: tuple(sorted(set(map(int, versions)))),
}
