"""Makes new instance files, each bound to the guest that it is for."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from pathlib import Path

from ovn_metadata.config import Config
from ovn_metadata.errors import InputError
from ovn_metadata.model import is_uuid, parse_mac
from ovn_metadata.store.editing.edit import Edit, Keys, read_as
from ovn_metadata.store.format import kinds
from ovn_metadata.store.instance import Instance


def create(directory: Path, name: str, id: str, keys: Keys) -> Edit:
    """Return a new file with these keys, not yet saved. It is named after `name`, or also `id`."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", name)[:100].strip(".-") or id
    for path in [directory / f"{stem}.yaml", directory / f"{stem}-{id}.yaml"]:
        if not os.path.lexists(path):
            return Edit(str(path), keys)
    raise InputError(f"{path}: exists, but is not the file of {id}; rename it")


def for_guest(
    config: Config, instances: list[Instance], keys: Keys, mac: str, is_seed: bool
) -> Edit:
    """Return a file that is bound to its guest: by `domain`, by its domain's UUID, or by a MAC."""
    name, id, by_name, nics = keys["name"].strip(), keys["id"], keys["domain"], keys["nics"]
    if not name:
        raise InputError("the name is empty")
    if is_seed and not _can_keep(config, instances, id, name):
        id, keys = "", {"domain": by_name, "name": name, "guest_instance_id": id, **keys}
    if mac := mac and (parse_mac(mac) or mac):
        if len(nics) > 1 or (nics and nics[0].get("mac", mac) != mac):
            raise InputError("--mac is for a seed with one NIC that has no MAC address")
        nics = [{"mac": mac, **(nics[0] if nics else {})}]
    macs = {nic["mac"] for nic in nics if "mac" in nic}
    domain = _domain_for(instances, by_name, name, id, macs)
    ours = {"name": name, "id": id, "domain": domain.domain if domain else by_name}
    for other in (each for each in instances if each.file):
        for key in (key for key in ours if ours[key] and ours[key] == getattr(other, key)):
            raise InputError(f"the {key} {ours[key]!r} is taken by {other.file}")
    if domain:
        present = [nic.mac for nic in domain.nics]
        has = f"domain {domain.domain!r} has {', '.join(present) or 'no NIC'}"
        if len(macs) < len(nics) and len(present) != 1:
            raise InputError(f"{has}; say which NIC is meant with --mac")
        for absent in sorted(macs.difference(present)):
            raise InputError(f"no NIC has the MAC address {absent}: {has}")
        if is_seed and macs:  # a seed leaves alone the NICs that it does not name
            nics += [{"mac": each, "dhcp": False} for each in present if each not in macs]
    elif not by_name:
        if config.libvirt_uri and not macs and (is_seed or not id):
            raise InputError(
                f"libvirt has no domain {name!r}; define it first, or give '--domain {name}' "
                "for whichever domain has that name from now on; for any other guest, give "
                + ("--mac" if is_seed else "--mac or --id")
            )
        if len(macs) < len(nics) and not (config.libvirt_uri and is_uuid(id)):
            raise InputError("there is no domain to say which NIC is meant; give --mac")
        # Where libvirt is followed, a UUID would be taken for a deleted domain's.
        id = id or (f"i-{os.urandom(8).hex()}" if config.libvirt_uri else str(uuid.uuid4()))
    bound = domain.domain_id if domain and not by_name else ""
    keys = {"id": "", "domain": "", "domain_uuid": bound, **keys, "nics": nics}
    keys["id"] = "" if id == bound else id
    keys["name"] = "" if bound and name == ours["domain"] else name  # so that it follows a rename
    return create(config.instance_dir, name, id or bound or os.urandom(4).hex(), keys)


def _can_keep(config: Config, instances: list[Instance], id: str, name: str) -> bool:
    """Return whether a seed's id can be the file's. Many seeds share one, such as iid-local01."""
    is_taken = any(each.id == id and (each.file or each.name != name) for each in instances)
    is_unbound = config.libvirt_uri and all(each.domain != name for each in instances)
    with contextlib.suppress(InputError):  # one that is spelt anew would be another to the guest
        return read_as(kinds.ID, id, "id") == id and not (is_taken or (is_uuid(id) and is_unbound))
    return False


def _domain_for(
    instances: list[Instance], given: str | None, name: str, id: str, macs: set[str]
) -> Instance | None:
    """Return the domain that has the name, or else the UUID or one of the MACs."""
    domains = [each for each in instances if each.domain_id]
    found = [each for each in domains if each.domain == (given or name)]
    if not given:
        found = found or [each for each in domains if each.domain_id == id]
        found = found or [each for each in domains if any(nic.mac in macs for nic in each.nics)]
    if len({each.domain_id for each in found}) > 1:
        raise InputError(
            f"domains {found[0].domain!r} and {found[1].domain!r} both have that MAC address; "
            "give the name of one as NAME"
        )
    return next(iter(found), None)
