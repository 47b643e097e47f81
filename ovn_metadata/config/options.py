"""The options that the fields of `Config` declare, as oslo.config takes them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from typing import Any

from oslo_config import cfg, types

from ovn_metadata.config import MACVTAP_MODES as MACVTAP_MODES
from ovn_metadata.config import Config

# What a reload applies, by section, besides oslo.log's options. Any other change takes a restart.
_RELOADABLE = {
    "DEFAULT": "nova_.*|auth_ca_cert|metadata_proxy_shared_secret",
    "metadata": "outage_patience|stale_for|backend_concurrency|read_ahead",
    "ovn": "ovsdb_log_level",
    **dict.fromkeys(["guard", "identity", "metadata_rate_limiting"], ".*"),
}


class _Publishing(types.String):  # type: ignore[misc]
    """Takes every spelling of a boolean too."""

    def __call__(self, value: Any) -> Any:
        with contextlib.suppress(ValueError):
            value = types.Boolean()(value)
        return super().__call__(str(value).lower())


_KINDS = {
    "str": cfg.StrOpt,
    "int": cfg.IntOpt,
    "bool": cfg.BoolOpt,
    "list": lambda choices=None, **rest: cfg.ListOpt(item_type=types.String(choices), **rest),
    "host": cfg.HostAddressOpt,
    "port": cfg.PortOpt,
    "ipv4": functools.partial(cfg.ListOpt, item_type=types.IPAddress(version=4)),
    "publishing": functools.partial(cfg.Opt, type=_Publishing(["true", "private", "false"])),
}

SECTIONS: dict[str, list[Any]] = {}
BY_FIELD: dict[dataclasses.Field[Any], tuple[str, Any]] = {}  # its section, and its option


def _declare(holder: Any, its_section: str) -> None:
    """Add the options of a dataclass, and of the groups in it."""
    for field in dataclasses.fields(holder):
        details = {**field.metadata, "name": field.metadata.get("name") or field.name}
        section, after = details.pop("section", its_section), details.pop("after", "")
        if "group" in details:
            _declare(details["group"], section)
            continue
        make: Any = _KINDS[details.pop("kind", type(details["default"]).__name__)]
        is_mutable = bool(re.fullmatch(_RELOADABLE.get(section, ""), details["name"]))
        option, members = make(mutable=is_mutable, **details), SECTIONS.setdefault(section, [])
        place = [each.dest for each in members].index(after) + 1 if after else len(members)
        members.insert(place, option)
        BY_FIELD[field] = section, option


_declare(Config, "DEFAULT")
STATE_PATH = SECTIONS["DEFAULT"][0]


def register(conf: Any) -> None:
    conf.register_cli_opt(STATE_PATH)
    for section, options in SECTIONS.items():
        conf.register_opts(options, group=None if section == "DEFAULT" else section)


def list_opts() -> list[tuple[str, list[Any]]]:
    """Return the options for oslo-config-generator."""
    return list(SECTIONS.items())
