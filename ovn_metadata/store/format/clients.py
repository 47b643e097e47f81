"""What a guest's client, such as cloud-init or Ignition, will make of a whole instance."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ovn_metadata.store.format import user_data
from ovn_metadata.store.format.user_data import CLOUD_INIT, CLOUDBASE_INIT, IGNITION, Review
from ovn_metadata.store.instance import Instance, Nic, is_ipv6


def identify(user_agent: str, path: str) -> str:
    """Return the client that sends such a request, if it is one that never reports its boot."""
    if user_agent.startswith("Ignition/"):
        return IGNITION
    # cloudbase-init does not name itself, but no other client asks for this old version.
    is_windows = user_agent.startswith("python-requests/") and "/2013-04-04/" in path
    return CLOUDBASE_INIT if is_windows else ""


def why_fatal(instance: Instance, client: str = "") -> str:
    """Return why the user data stops this guest's boot, and the fix; or "" if it does not."""
    content = instance.user_data or b"{"
    if (client or instance.client) != IGNITION or content.lstrip().startswith(b"{"):
        return ""
    where = _where(instance, "user_data")
    return (
        f"{where}: user_data is no Ignition config, and Ignition stops CoreOS's boot over it; "
        f"give {instance.name!r} an Ignition config of its own, or 'user_data: \"\"' (a "
        "profile's cloud-config is safe in vendor_data)"
    )


def why_no_report(instance: Instance, client: str = "") -> str:
    """Return why the guest will never report its boot, and the fix; or "" if it can.

    `client` is what `identify` made of the guest's requests.
    """
    where, own = _review(instance, "user_data")
    if (client := client or instance.client) not in ("", CLOUD_INIT):
        return why_fatal(instance, client) or (
            f"it runs {client}, which sends no boot report; wait for its SSH or RDP port instead"
        )
    config = {**(_review(instance, "vendor_data")[1].config or {}), **(own.config or {})}
    if isinstance(switch := config.get("vendor_data2"), dict) and _is_off(switch.get("enabled")):
        return f"{where}: user_data turns off vendor_data2, which asks for the report; turn it on"
    modules = str(config.get("cloud_final_modules", "scripts_vendor scripts_user")).replace(
        "-", "_"
    )
    if "scripts_vendor" not in modules or "scripts_user" not in modules:
        return f"{where}: the report needs scripts_vendor and scripts_user in cloud_final_modules"
    return ""


def warnings(instance: Instance) -> Iterator[str]:
    """Yield what goes wrong only once user data, vendor data and keys come together."""
    yield from filter(None, [why_fatal(instance)])
    if instance.client == CLOUDBASE_INIT and for_windows(instance.nics) != instance.nics:
        yield f"{_where(instance, 'nics')}: nics: Windows gets no VLAN, and one address a version"
    own_at, own = _review(instance, "user_data")
    vendor_at, vendor = _review(instance, "vendor_data")
    if own.config is None or instance.client not in ("", CLOUD_INIT):
        return
    switch = own.config.get("vendor_data")
    is_used = not (isinstance(switch, dict) and _is_off(switch.get("enabled")))
    shared = (is_used and vendor.config) or {}
    for key in user_data.replaced_lists(shared, own.config):
        yield (
            f"{own_at}: user_data: cloud-init drops the {key!r} of {vendor_at} for this one; "
            "repeat its items here, or make that vendor data a script"
        )
    if instance.public_keys and _has_no_default_user({**shared, **own.config}):
        yield (
            f"{own_at if 'users' in own.config else vendor_at}: 'users' leaves out the default "
            "user, so public_keys open no account; add '- default' to that list"
        )


def for_windows(nics: tuple[Nic, ...]) -> tuple[Nic, ...]:
    """Return what cloudbase-init can set up. A VLAN stops it, and an address replaces another."""

    def firsts(addresses: tuple[str, ...]) -> tuple[str, ...]:
        first = {is_ipv6(each): each for each in reversed(addresses)}
        return tuple(each for each in addresses if each in first.values())

    return tuple(replace(nic, vlans=(), addresses=firsts(nic.addresses)) for nic in nics)


def _where(instance: Instance, key: str) -> str:
    """Return the file and line of the value in force; without layers, the instance's name."""
    found = [f"{each.source}:{each.lines[key]}" for each in instance.layers if key in each.values]
    return found[-1] if found else f"instance {instance.name!r}"


def _review(instance: Instance, key: str) -> tuple[str, Review]:
    found = [each.reviews[key] for each in instance.layers if key in each.reviews]
    return _where(instance, key), found[-1] if found else Review()


def _is_off(value: object) -> bool:
    return str(value).lower() in ("false", "no", "off", "0")


def _has_no_default_user(config: Mapping[str, Any]) -> bool:
    if "users" not in config or config.get("user") or _is_off(config.get("disable_root")):
        return False
    users = config["users"] or []
    return not any(
        each.get("name", "default") == "default"
        if isinstance(each, dict)
        else "default" in str(each).replace(",", " ").split()
        for each in (users if isinstance(users, list | dict) else [users])
    )
