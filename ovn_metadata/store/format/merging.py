"""Makes one instance of its profiles, its domain and its file."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from ovn_metadata.store.format import clients, devices, ssh_keys
from ovn_metadata.store.instance import Disk, Domain, Instance, Layer, Nic, one_per_mac

MAX_HOSTNAME_BYTES = 64  # Linux's HOST_NAME_MAX

_TOP_DOMAINS = ("com", "home", "internal", "lan", "local", "localdomain", "net", "org")
_LIBVIRTS = ("mac", "port", "mtu", "devname", "vlan", "serial", "path")  # if it has them
_FIELDS = {each.name for each in dataclasses.fields(Instance)}


def merge(
    layers: Sequence[Layer], file: str, domain: Domain | None = None, refusal: str = ""
) -> Instance:
    """Return the instance. `meta` and keys add up; of any other key, the last value wins."""
    values: dict[str, Any] = {}
    meta: dict[str, str] = {}
    for layer in layers:
        values.update(layer.values)
        meta.update(layer.values.get("meta", ()))
    given = {key: each for key, each in values.items() if key in _FIELDS and each not in ("", b"")}
    keys = (each for layer in layers for each in layer.values.get("public_keys", ()))
    given.update(meta=meta, public_keys=ssh_keys.PublicKeys(keys))
    if domain:
        given.update(
            domain=domain.name,
            domain_id=domain.id,
            is_running=domain.is_running,
            nics=_as_libvirt_has(domain.nics, one_per_mac(given.get("nics", ()))),
            disks=_as_libvirt_has(domain.disks, given.get("disks", ())),
        )
    reviews = [each.reviews["user_data"] for each in layers if "user_data" in each.reviews]
    given["client"] = (domain and domain.client) or (reviews[-1].client if reviews else "")
    count = len(domain.nics) if domain else 0
    if count != 1 and not all(nic.mac for nic in values.get("nics", ())):
        at = next(each for each in reversed(layers) if "nics" in each.values)
        cause = f"domain {domain.name!r} has {count} NICs" if domain else "no domain gives it"
        refusal = refusal or f"{at.source}:{at.lines['nics']}: nics: 'mac' is missing, and {cause}"
    given.setdefault("id", domain.id if domain else given.get("domain_uuid", ""))
    first_label = given.get("hostname", "").partition(".")[0]
    given.setdefault("name", given.get("domain") or first_label or given["id"])
    if "hostname" not in given:
        given["hostname"] = _hostname(given["name"]) or _hostname(given["id"])
    return Instance(**given, file=file, refusal=refusal, layers=tuple(layers))


def _hostname(name: str) -> str:
    """Return a host name whose first label tells `name` from others; "" if nothing is left."""
    folded = unicodedata.normalize("NFKD", name).lower()
    letters = "".join(each for each in folded if not unicodedata.combining(each))
    plain = re.sub(r"[^a-z0-9.-]", "", re.sub(r"[ _]|\.(?=[0-9])", "-", letters))
    labels = [label for each in plain.split(".") if (label := each.strip("-"))]
    if not labels:
        return ""
    if len(labels) == 2 and labels[1] not in _TOP_DOMAINS:
        labels = ["-".join(labels)]
    if labels[0].isdigit():  # a resolver would take it for an address
        labels[0] = f"vm-{labels[0]}"
    if len(labels[0]) > 63 or not letters.isascii():  # what is lost may be the whole difference
        labels[0] = f"{labels[0][:56]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    whole = ".".join(labels)
    return whole if len(whole) <= MAX_HOSTNAME_BYTES else labels[0]


def _match(described: Nic | Disk, present: Sequence[Nic | Disk]) -> int | None:
    """Return which of a domain's devices a file means. If unsure, none: a tag must not stray."""

    def sign(device: Nic | Disk) -> object:
        if isinstance(device, Nic):
            return device.mac if getattr(described, "mac", "") else "any"
        return device.serial if getattr(described, "serial", "") else devices.slot(device)

    found = [index for index, each in enumerate(present) if sign(each) == sign(described) != ()]
    return found[0] if len(found) == 1 else None


def _as_libvirt_has(
    present: Sequence[Nic | Disk], described: Sequence[Nic | Disk]
) -> tuple[Nic | Disk, ...]:
    """Return a domain's devices, each with what a file adds to it."""
    merged = list(present)
    for device in described:
        if (index := _match(device, present)) is not None:
            real = present[index]
            facts = {key: getattr(real, key) for key in _LIBVIRTS if getattr(real, key, None)}
            if isinstance(real, Nic):
                facts.update(tap=real.tap, macvtap=real.macvtap)
            merged[index] = dataclasses.replace(device, bus=real.bus, address=real.address, **facts)
    return tuple(merged)


def warnings(instance: Instance) -> Iterator[str]:
    """Yield what no one layer shows, such as a described device that the domain does not have."""
    yield from clients.warnings(instance)
    for key in ["nics", "disks"] if instance.domain_id else []:
        where, layer = instance.typed(key)
        for device in layer.values.get(key, ()):
            if _match(device, getattr(instance, key)) is None:
                cause = f"domain {instance.domain!r} has no such device, or several"
                yield f"{where}: {devices.label(device)} is left out, as {cause}"


def origins(instance: Instance) -> dict[str, str]:
    """Return where each value is written, by key, as `meta.role` for those that add up."""
    found = {}
    for layer in instance.layers:
        for key, value in layer.values.items():
            if key in _FIELDS and key != "public_keys":
                for name in [f"meta.{each}" for each in value] if key == "meta" else [key]:
                    found[name] = f"{layer.source}:{layer.lines[key]}"
    listed = [(each, at) for at in instance.layers for each in at.values.get("public_keys", ())]
    for name, _, index in ssh_keys.named([each for each, _ in listed]):
        found[f"public_keys.{name}"] = f"{listed[index][1].source}:{listed[index][0].line}"
    for key in ["id", "domain", "name", "hostname"] if instance.domain_id else []:
        found.setdefault(key, "libvirt")
    for key in ["nics", "disks"] if instance.domain_id else []:
        found[key] = f"libvirt and {found[key]}" if key in found else "libvirt"
    return found
