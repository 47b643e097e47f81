"""What a guest's client, such as cloud-init or Ignition, will make of a whole instance."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ovn_metadata.store.format import user_data
from ovn_metadata.store.format.user_data import CLOUD_INIT, CLOUDBASE_INIT, IGNITION, Review
from ovn_metadata.store.instance import Instance, Nic, is_ipv6

_FALSE = ("false", "no", "off", "0")


def identify(user_agent: str, path: str) -> str:
    """Return the client that sends such a request, if it is one that never reports its boot."""
    if user_agent.startswith("Ignition/"):
        return IGNITION
    # cloudbase-init does not name itself, and nor do older Ec2 sources. Few use these old versions.
    if user_agent.startswith(("Cloud-Init/", "python-requests/")):
        if path == "/2009-04-04/user-data":
            return "cloud-init's Ec2 source"  # it reads no vendor data
        if user_agent.startswith("python") and "/2013-04-04/" in path:
            return CLOUDBASE_INIT
    return ""


def why_fatal(instance: Instance, client: str = "") -> str:
    """Return why the user data stops this guest's boot, and the fix; or "" if it does not."""
    content = instance.user_data or b"{"
    if (client or instance.client) != IGNITION or content.lstrip().startswith(b"{"):
        return ""
    where, _ = instance.typed("user_data")
    return (
        f"{where}: user_data is no Ignition config, and Ignition stops CoreOS's boot over it; "
        f"give {instance.name!r} an Ignition config of its own, or 'user_data: \"\"' (a "
        "profile's cloud-config is safe in vendor_data)"
    )


def why_no_report(instance: Instance, client: str = "") -> str:
    """Return why the guest will never report its boot, and the fix; or "" if it can.

    `client` is what `identify` made of the guest's requests.
    """
    if (client := client or instance.client) not in ("", CLOUD_INIT):
        fix = "wait for its SSH or RDP port instead"
        return why_fatal(instance, client) or f"it runs {client}, which sends no boot report; {fix}"
    (where, own), (_, vendors) = _config(instance, "user_data"), _config(instance, "vendor_data")
    if _turns_off(own or {}, "vendor_data2"):
        return f"{where}: user_data turns off vendor_data2, which asks for the report; turn it on"
    modules = {**(vendors or {}), **(own or {})}.get("cloud_final_modules")
    if modules and len(set(re.findall(r"scripts[-_](vendor|user)", str(modules)))) < 2:
        return f"{where}: the report needs scripts_vendor and scripts_user in cloud_final_modules"
    return ""


def warnings(instance: Instance) -> Iterator[str]:
    """Yield what goes wrong only once user data, vendor data, keys and NICs come together."""
    yield from filter(None, [why_fatal(instance)])
    if instance.client == CLOUDBASE_INIT and for_windows(instance.nics) != instance.nics:
        yield f"{instance.typed('nics')[0]}: Windows gets no VLAN, and one address per IP version"
    own_at, own = _config(instance, "user_data")
    vendor_at, vendors = _config(instance, "vendor_data")
    if own is None or instance.client not in ("", CLOUD_INIT):
        return
    vendors = {} if _turns_off(own, "vendor_data") else vendors or {}
    for key in user_data.replaced_lists(vendors, own):
        yield (
            f"{own_at}: user_data: cloud-init drops the {key!r} of {vendor_at} for this one; "
            "repeat its items here, or make that vendor data a script"
        )
    if instance.public_keys and _has_no_default_user({**vendors, **own}):
        yield (
            f"{own_at if 'users' in own else vendor_at}: 'users' leaves out the default user, "
            "so public_keys open no account; add '- default' to that list"
        )


def for_windows(nics: tuple[Nic, ...]) -> tuple[Nic, ...]:
    """Return what cloudbase-init can set up. A VLAN stops it, and an address replaces another."""

    def firsts(addresses: tuple[str, ...]) -> tuple[str, ...]:
        first = {is_ipv6(each): each for each in reversed(addresses)}
        return tuple(each for each in addresses if each in first.values())

    return tuple(replace(nic, vlans=(), addresses=firsts(nic.addresses)) for nic in nics)


def _config(instance: Instance, key: str) -> tuple[str, Mapping[str, Any] | None]:
    """Return where user or vendor data is written, and the outline of its cloud-config."""
    where, layer = instance.typed(key)
    return where, layer.reviews.get(key, Review()).config


def _turns_off(config: Mapping[str, Any], key: str) -> bool:
    return isinstance(config.get(key), dict) and str(config[key].get("enabled")).lower() in _FALSE


def _has_no_default_user(config: Mapping[str, Any]) -> bool:
    if config.get("user") or str(config.get("disable_root")).lower() in _FALSE:
        return False  # the keys open that account
    users = config.get("users", "default") or []
    listed = users if isinstance(users, list | dict) else [users]
    names = (each.get("name") if isinstance(each, dict) else each for each in listed)
    return "default" not in re.split("[, ]+", " ".join(map(str, names)))
