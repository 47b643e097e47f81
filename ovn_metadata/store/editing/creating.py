"""Makes new instance files, each bound to the guest that it is for."""

from __future__ import annotations

import os
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from ovn_metadata.config import Config
from ovn_metadata.errors import InputError
from ovn_metadata.model import is_uuid, parse_mac
from ovn_metadata.store.editing import rendering
from ovn_metadata.store.editing.edit import Edit
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Instance


class Guest(NamedTuple):
    """What the operator says of the guest that a file is for. All but the name may be empty."""

    name: str
    id: str
    domain: str
    mac: str


def create(directory: Path, name: str, id: str, keys: dict[str, Any]) -> Edit:
    """Return a new file with these keys, not yet saved. It is named after `name`, or also `id`."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", name)[:100].strip(".-") or id
    path = directory / f"{stem}.yaml"
    if os.path.lexists(path):
        path = directory / f"{stem}-{id}.yaml"
    if os.path.lexists(path):
        raise InputError(f"{path}: exists, but is not the file of {id}; rename it")
    return Edit(str(path), new_text(keys))


def new_text(keys: dict[str, Any]) -> str:
    given = {key: value for key, value in keys.items() if value}
    lines = rendering.entries({"format": instance_file.FORMAT, **given})
    return "".join(f"{line}\n" for line in lines)


def for_guest(
    config: Config,
    instances: list[Instance],
    guest: Guest,
    values: dict[str, Any],
    *,
    is_seed: bool = False,
) -> Edit:
    """Return a file that is bound to its guest: by --domain, by its domain's UUID, or by a MAC."""
    name, id, nics = guest.name.strip(), guest.id, values.get("nics", [])
    if not name:
        raise InputError("the name is empty")
    if guest.mac:
        mac = parse_mac(guest.mac) or guest.mac
        if len(nics) > 1 or (nics and nics[0].get("mac", mac) != mac):
            raise InputError("--mac is for a seed with one NIC that has no MAC address")
        nics = [{"mac": mac, **(nics[0] if nics else {})}]
    macs = {nic["mac"] for nic in nics if "mac" in nic}
    domain = _domain_for(instances, guest.domain, name, id, macs)
    for other in (each for each in instances if each.file):
        for what, ours, theirs in [
            ("name", name, other.name),
            ("id", id, other.id),
            ("domain", domain.domain if domain else guest.domain, other.domain),
        ]:
            if ours and ours == theirs:
                raise InputError(f"the {what} {ours!r} is taken by {other.file}")
    if domain:
        _check_nics(domain, nics)
        if is_seed and macs:  # a seed leaves alone the NICs that it does not name
            nics += [{"mac": nic.mac, "dhcp": False} for nic in domain.nics if nic.mac not in macs]
    elif not guest.domain:
        if config.libvirt_uri and not macs and (is_seed or not id):
            raise InputError(
                f"libvirt has no domain {name!r}; define it first, or give '--domain {name}' "
                "for whichever domain has that name from now on"
            )
        if len(macs) < len(nics) and not (config.libvirt_uri and is_uuid(id)):
            raise InputError("there is no domain to say which NIC is meant; give --mac")
        # Where libvirt is followed, a UUID would be taken for a deleted domain's.
        id = id or (f"i-{os.urandom(8).hex()}" if config.libvirt_uri else str(uuid.uuid4()))
    bound = domain.domain_id if domain and not guest.domain else ""
    keys = {
        "id": "" if id == bound else id,
        "domain": guest.domain,
        "domain_uuid": bound,
        "name": "" if domain and bound and name == domain.domain else name,  # it follows a rename
    }
    suffix = id or bound or os.urandom(4).hex()
    return create(config.instance_dir, name, suffix, {**keys, **values, "nics": nics})


def _domain_for(
    instances: list[Instance], given: str | None, name: str, id: str, macs: set[str]
) -> Instance | None:
    """Return the domain that has the name, or else the UUID or one of the MACs."""
    domains = [each for each in instances if each.domain_id]
    found = [each for each in domains if each.domain == (given or name)]
    if not (found or given):
        found = [each for each in domains if each.domain_id == id] or [
            each for each in domains if any(nic.mac in macs for nic in each.nics)
        ]
    if len({each.domain_id for each in found}) > 1:
        raise InputError(
            f"domains {found[0].domain!r} and {found[1].domain!r} both have that MAC address; "
            "give the name of one as NAME"
        )
    return next(iter(found), None)


def _check_nics(domain: Instance, nics: list[dict[str, Any]]) -> None:
    """Raise InputError unless each of `nics` means one NIC of the domain."""
    present = [nic.mac for nic in domain.nics]
    has = f"domain {domain.domain!r} has {', '.join(present) or 'no NIC'}"
    for nic in nics:
        if "mac" not in nic and len(present) != 1:
            raise InputError(f"{has}; say which NIC is meant with --mac")
        if "mac" in nic and nic["mac"] not in present:
            raise InputError(f"no NIC has the MAC address {nic['mac']}: {has}")
