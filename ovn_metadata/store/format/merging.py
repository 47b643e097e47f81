"""Makes one instance of its profiles, its domain and its file."""

from __future__ import annotations

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from ovn_metadata.store.format import devices
from ovn_metadata.store.instance import Disk, Domain, Instance, Layer, Nic

MAX_HOSTNAME_BYTES = 64  # Linux's HOST_NAME_MAX

_FIELDS = {each.name for each in dataclasses.fields(Instance)}


def merge(
    layers: Sequence[Layer], file: str, domain: Domain | None = None, refusal: str = ""
) -> Instance:
    """`meta` and keys add up. Of any other key, the last layer's value wins."""
    values: dict[str, Any] = {}
    meta: dict[str, str] = {}
    for layer in layers:
        values.update(layer.values)
        meta.update(layer.values.get("meta", ()))
    values.update(meta=meta, public_keys={name: key for name, key, _ in _public_keys(layers)})
    given = {key: each for key, each in values.items() if key in _FIELDS and each not in ("", b"")}
    if domain:
        given.update(
            domain=domain.name,
            domain_id=domain.id,
            is_running=domain.is_running,
            nics=_as_libvirt_has(domain.nics, given.get("nics", ())),
            disks=_as_libvirt_has(domain.disks, given.get("disks", ())),
        )
    macs = {nic.mac for nic in domain.nics} if domain else set()
    if len(macs) != 1 and not all(nic.mac for nic in values.get("nics", ())):
        at = next(each for each in reversed(layers) if "nics" in each.values)
        cause = f"domain {domain.name!r} has {len(macs)} NICs" if domain else "no domain gives it"
        refusal = refusal or f"{at.source}:{at.lines['nics']}: nics: 'mac' is missing, and {cause}"
    given.setdefault("id", domain.id if domain else given.get("domain_uuid", ""))
    given.setdefault(
        "name", given.get("domain") or given.get("hostname", "").partition(".")[0] or given["id"]
    )
    if "hostname" not in given:
        given["hostname"] = _hostname(given["name"]) or _hostname(given["id"])
    return Instance(**given, file=file, refusal=refusal, layers=tuple(layers))


def _hostname(name: str) -> str:
    plain = re.sub(r"[ _]", "-", unicodedata.normalize("NFKD", name).lower())
    cut = (label[:63].strip("-") for label in re.sub(r"[^a-z0-9.-]", "", plain).split("."))
    labels = list(filter(None, cut))
    whole = ".".join(labels)
    return whole if len(whole) <= MAX_HOSTNAME_BYTES else labels[0]


def _public_keys(layers: Sequence[Layer]) -> Iterator[tuple[str, str, str]]:
    """Yield each key's name, its text and where it is written."""
    by_name: dict[str | int, tuple[Sequence[str], str]] = {}
    for layer in layers:
        for name, keys, line in layer.values.get("public_keys", ()):
            by_name[name or len(by_name)] = keys, f"{layer.source}:{line}"
    taken, unnamed, count = set(by_name), set(), 0
    for name, (keys, origin) in by_name.items():
        if isinstance(name, str):
            free = itertools.chain([name], _free(f"{name}-", 2, taken))
        else:
            keys = [key for key in dict.fromkeys(keys) if key not in unnamed]
            unnamed.update(keys)
            free = itertools.chain(_free("key", count, taken))
        count += len(keys)
        for key, chosen in zip(keys, free, strict=False):
            taken.add(chosen)
            yield chosen, key, origin


def _free(prefix: str, first: int, taken: set[str | int]) -> Iterator[str]:
    return (name for number in itertools.count(first) if (name := f"{prefix}{number}") not in taken)


def _match(described: Nic | Disk, present: Sequence[Nic | Disk]) -> int | None:
    """Return which of a domain's devices a file means. In doubt none: a tag must not stray."""

    def sign(device: Nic | Disk) -> object:
        if isinstance(device, Nic):
            return device.mac if getattr(described, "mac", "") else "any"
        return device.serial if getattr(described, "serial", "") else devices.slot(device)

    found = [index for index, each in enumerate(present) if sign(each) == sign(described) != ()]
    return found[0] if len(found) == 1 else None


def _as_libvirt_has(
    present: Sequence[Nic | Disk], described: Sequence[Nic | Disk]
) -> tuple[Nic | Disk, ...]:
    merged = list(present)
    for device in described:
        if (index := _match(device, present)) is not None:
            real = present[index]
            facts = {
                key: getattr(real, key)
                for key in ["mac", "port", "mtu", "devname", "vlan", "serial", "path"]
                if getattr(real, key, None)
            }
            if isinstance(real, Nic):
                facts.update(tap=real.tap, macvtap=real.macvtap)
            merged[index] = dataclasses.replace(device, bus=real.bus, address=real.address, **facts)
    return tuple(merged)


def warnings(instance: Instance) -> Iterator[str]:
    """Yield a line for each device that is described, and that the domain does not have."""
    for key in ["nics", "disks"] if instance.domain_id else []:
        for layer in [each for each in instance.layers if key in each.values][-1:]:
            for device in layer.values[key]:
                if _match(device, getattr(instance, key)) is None:
                    yield (
                        f"{layer.source}:{layer.lines[key]}: {devices.label(device)} is left out, "
                        f"as domain {instance.domain!r} has no such device, or several"
                    )


def origins(instance: Instance) -> dict[str, str]:
    """Return where each value is written, by key, as `meta.role` for those that add up."""
    found = {}
    for layer in instance.layers:
        for key, value in layer.values.items():
            if key in _FIELDS and key != "public_keys":
                for name in [f"meta.{each}" for each in value] if key == "meta" else [key]:
                    found[name] = f"{layer.source}:{layer.lines[key]}"
    found.update((f"public_keys.{name}", at) for name, _, at in _public_keys(instance.layers))
    for key in ["id", "domain", "name", "hostname"] if instance.domain_id else []:
        found.setdefault(key, "libvirt")
    for key in ["nics", "disks"] if instance.domain_id else []:
        found[key] = f"libvirt and {found[key]}" if key in found else "libvirt"
    return found
