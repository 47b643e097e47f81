"""The OpenStack and EC2 trees of an instance, laid out as Nova lays them out.

Versions are dates, so they compare as text, and "latest" sorts after them all.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
from typing import Any, NamedTuple

from ovn_metadata.store.format import devices
from ovn_metadata.store.instance import Instance, is_ipv6
from ovn_metadata.store.views import network_data, vendor_data

OPENSTACK_VERSIONS = (
    "2012-08-10",
    "2013-04-04",
    "2013-10-17",
    "2015-10-15",
    "2016-06-30",
    "2016-10-06",
    "2017-02-22",
    "2018-08-27",
    "2020-10-14",
    "2025-04-04",
    "latest",
)
EC2_VERSIONS = (
    "1.0",
    "2007-01-19",
    "2007-03-01",
    "2007-08-29",
    "2007-10-10",
    "2007-12-15",
    "2008-02-01",
    "2008-09-01",
    "2009-04-04",
    "latest",
)

TEXT = "text/plain; charset=UTF-8"
JSON = "application/json"

_FIRST_VERSION_BY_FILE = {  # in the order of Nova's listing
    "meta_data.json": "2012-08-10",
    "user_data": "2012-08-10",
    "password": "2013-04-04",
    "vendor_data.json": "2013-10-17",
    "network_data.json": "2015-10-15",
    "vendor_data2.json": "2016-10-06",
}
_FIRST_VERSION_BY_KEY = {  # of meta_data.json, and then of EC2's meta-data
    "random_seed": "2013-04-04",
    "project_id": "2015-10-15",
    "devices": "2016-06-30",
    "dedicated_cpus": "2020-10-14",
    **dict.fromkeys(["local-hostname", "public-hostname", "public-ipv4"], "2007-01-19"),
    "instance-type": "2007-08-29",
    "block-device-mapping": "2007-12-15",
    "placement": "2008-02-01",
    "instance-action": "2008-09-01",
}
_RANDOM_SEED_BYTES = 512
_CLOUDBASE_INITS = ["openstack", "latest", "meta_data.json"]  # it does not name itself


class Page(NamedTuple):
    body: bytes
    content_type: str = TEXT


def openstack_names(instance: Instance, version: str) -> list[str]:
    return [
        name
        for name, first in _FIRST_VERSION_BY_FILE.items()
        if version >= first
        and (name != "user_data" or instance.user_data is not None)
        and (name != "network_data.json" or instance.nics)
    ]


def openstack_files(instance: Instance, version: str) -> dict[str, bytes]:
    """Return the files of one version by name, but for the password, which is not stored here."""
    pages = {
        name: _openstack_file(instance, version, name)
        for name in openstack_names(instance, version)
    }
    return {name: page.body for name, page in pages.items() if page}


def _openstack_file(instance: Instance, version: str, name: str) -> Page | None:
    # Nova serves it as text, and even where it does not list it. With no NICs it must be absent:
    # cloud-init takes empty lists for "configure no network".
    if name == "network_data.json" and instance.nics:
        return Page(json.dumps(network_data.describe(instance)).encode())
    if name == "password" or name not in openstack_names(instance, version):
        return None
    if name == "user_data":
        return Page(instance.user_data or b"")
    data: Any = {"static": instance.vendor_data}
    if name == "meta_data.json":
        data = meta_data(instance, version)
    elif name == "vendor_data.json":
        data = instance.vendor_data
    elif instance.report_boot:  # here, which leaves vendor_data.json to the operator
        data["cloud-init"] = vendor_data.REPORT_BOOT
    return Page(json.dumps(data).encode(), JSON)


def meta_data(instance: Instance, version: str = "latest") -> dict[str, Any]:
    data: dict[str, Any] = {"uuid": instance.guest_instance_id or instance.id}
    if instance.meta:
        data["meta"] = dict(instance.meta)
    if instance.public_keys:
        data["public_keys"] = dict(instance.public_keys.items())
        data["keys"] = [
            {"name": name, "type": "x509" if "BEGIN CERTIFICATE" in key else "ssh", "data": key}
            for name, key in instance.public_keys.items()
        ]
    data.update(
        hostname=instance.hostname,
        name=instance.name,
        launch_index=0,
        availability_zone=instance.availability_zone,
        random_seed=base64.b64encode(os.urandom(_RANDOM_SEED_BYTES)).decode(),
        project_id=instance.project,
        devices=[devices.entry(each, version) for each in instance.devices],
        dedicated_cpus=[],
    )
    return _in_version(data, version)


def _in_version(data: dict[str, Any], version: str) -> dict[str, Any]:
    return {key: data[key] for key in data if version >= _FIRST_VERSION_BY_KEY.get(key, "")}


def ec2_tree(instance: Instance, version: str, address: str = "") -> dict[str, Any]:
    """Return one version as nested dicts. As in Nova, `_name` holds the name of a public key.

    `address` is where the request came from; it stands in if the file gives no IPv4 address.
    """
    # Nova numbers its instances. A digest is as stable, and needs no counter shared among hosts.
    number = hashlib.sha256(instance.id.encode()).hexdigest()[:8]
    addresses = [*(each for nic in instance.nics for each in nic.addresses), address]
    data: dict[str, Any] = {
        "ami-id": "ami-00000001",
        "ami-launch-index": 0,
        "ami-manifest-path": "FIXME",
        "instance-id": instance.guest_instance_id or f"i-{number}",
        "reservation-id": f"r-{number}",
        "hostname": instance.hostname,
        "security-groups": ["default"],
        "local-ipv4": next((each.partition("/")[0] for each in addresses if not is_ipv6(each)), ""),
        "local-hostname": instance.hostname,
        "public-hostname": instance.hostname,
        "public-ipv4": "",
        "instance-type": "default",
        "block-device-mapping": {"ami": "vda", "root": "/dev/vda"},
        "placement": {"availability-zone": instance.availability_zone},
        "instance-action": "none",
    }
    # Afterburn reads these, and installs none if one is a certificate.
    if keys := [each for each in instance.public_keys.items() if not each[1].startswith("----")]:
        data["public-keys"] = {
            str(index): {"_name": f"{index}={name}", "openssh-key": key}
            for index, (name, key) in enumerate(keys)
        }
    user_data = {} if instance.user_data is None else {"user-data": instance.user_data}
    return {"meta-data": _in_version(data, version), **user_data}


def split(path: str) -> list[str]:
    """Return the parts of a request's path, the first of which is "openstack" or "ec2"."""
    parts = [part for part in os.path.normpath(f"/{path}").split("/") if part]
    return parts if parts[:1] in (["openstack"], ["ec2"]) else ["ec2", *parts]


def is_password(parts: list[str]) -> bool:
    is_one = parts[0] == "openstack" and parts[2:] == ["password"]
    return is_one and parts[1] in OPENSTACK_VERSIONS[1:]  # the first version has none


def listing(names: Any) -> Page:
    return Page("\n".join(names).encode())


def _join_keys(data: dict[str, Any]) -> None:
    """Make the SSH keys of a meta_data.json one text that starts with the last RSA key, if any.

    cloudbase-init encrypts the password to a text that it picks at random, and fails unless that
    starts with an RSA key. It writes each text to authorized_keys whole, so no key is lost.
    """
    ssh = [each for each in data.get("keys", ()) if each["type"] == "ssh"]
    if rsa := [each for each in ssh if each["data"].startswith("ssh-rsa ")]:
        first = rsa[-1]
        first["data"] = "\n".join(dict.fromkeys(each["data"] for each in [first, *ssh]))
        data["public_keys"] = {first["name"]: first["data"]}
        data["keys"] = [first, *(each for each in data["keys"] if each["type"] != "ssh")]


def look_up(
    instance: Instance, parts: list[str], address: str = "", user_agent: str = ""
) -> Page | None:
    """Return what is at a path that `split` took apart."""
    versions = OPENSTACK_VERSIONS if parts[0] == "openstack" else EC2_VERSIONS
    if len(parts) == 1:
        return listing(versions)
    tree, version, *rest = parts
    if version not in versions:
        return None
    if parts == _CLOUDBASE_INITS and user_agent.startswith("python-requests/"):
        _join_keys(data := meta_data(instance))
        return Page(json.dumps(data).encode(), JSON)
    if tree == "openstack" and rest:
        return _openstack_file(instance, version, "/".join(rest))
    if tree == "openstack":
        return listing(openstack_names(instance, version))
    found: Any = ec2_tree(instance, version, address)
    for name in rest:
        if not isinstance(found, dict) or name not in found:
            return None
        found = found[name]
    return _ec2_page(found)


def _ec2_page(value: Any) -> Page:
    if isinstance(value, dict):
        return listing(
            child.get("_name", f"{name}/") if isinstance(child, dict) else name
            for name, child in sorted(value.items())
            if name != "_name"
        )
    if isinstance(value, list):
        return listing(value)
    return Page(value if isinstance(value, bytes) else str(value).encode())
