"""Finds the datapaths by name, and tells what those in use ask of this host."""

from __future__ import annotations

import importlib
from types import ModuleType

from ovn_metadata.config import Config
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.errors import InputError


def get(name: str) -> Descriptor:
    found: Descriptor = importlib.import_module(f"{__package__}.{DATAPATHS[name]}").DESCRIPTOR
    return found


def module(name: str, part: str) -> ModuleType:
    """Import a datapath's "driver", "diagnosis" or "demo"."""
    return importlib.import_module(f"{__package__}.{DATAPATHS[name]}.{part}")


def in_use(config: Config) -> list[Descriptor]:
    return [get(name) for name in config.datapaths]


def uses(config: Config, database: str) -> bool:
    return any(database in descriptor.databases for descriptor in in_use(config))


def check_options(config: Config) -> None:
    for name in config.datapaths:
        for rival in set(get(name).replaces).intersection(config.datapaths):
            raise InputError(
                f"[metadata] datapaths: {rival} and {name} exclude each other; keep one"
            )
        get(name).check_options(config)


def retired(config: Config, *, thorough: bool = False) -> list[str]:
    """Return the datapaths that are off, and may have left something that is to be removed.

    `thorough` adds those that show no sign of it, but may have rows in a database that is in use.
    """
    from ovn_metadata.host import netns, processes

    def has_left_something(descriptor: Descriptor) -> bool:
        if not (namespace := descriptor.namespace):
            return False  # what looks like its own may be another agent's, which is still at work
        if (config.state.shared / processes.haproxy_config_file(namespace)).exists():
            return True
        # The state may have been lost. But a host need not have a database that is not in use.
        return any(uses(config, database) for database in descriptor.databases) and (
            thorough or namespace in netns.names()
        )

    replaced = {name for descriptor in in_use(config) for name in descriptor.replaces}
    return [
        name
        for name in DATAPATHS
        if name not in config.datapaths and (name in replaced or has_left_something(get(name)))
    ]
