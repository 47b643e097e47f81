"""The actions of `instance` that show what guests have posted: boot reports and passwords."""

from __future__ import annotations

import argparse
import base64
import dataclasses
import getpass
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ovn_metadata.cmd import arguments, instance_editing, instance_lookup, output
from ovn_metadata.config import Config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.addresses import Addresses
from ovn_metadata.store.format import clients, encoding, review, ssh_keys
from ovn_metadata.store.instance import Instance
from ovn_metadata.store.records import Records

POLL_S = 0.2
RELOAD_S = 2  # the instance's domain may come, or be made anew


def add_actions(action: Callable[..., arguments.Add]) -> None:
    summary = "block until an instance has reported its first boot, and print its address"
    add = action("wait", _wait, summary, of_one=True)
    what = "exit 1 after this many seconds (default: 600)"
    add("--timeout S", what, type=arguments.seconds, default=600)
    summary = "print the SSH host keys that instances have reported, as lines of known_hosts"
    add = action("known-hosts", _known_hosts, summary)
    add("instances INSTANCE", "default: all that have reported", nargs="*")
    summary = "print the password that a guest posted; exit 1 if there is none"
    add = action("password", _password, summary, of_one=True)
    add("--key FILE", "the RSA private key that decrypts it", required=True)


def _why_no_report(config: Config, instance: Instance) -> str:
    """Return why it is in vain to wait for this instance's report, or ""."""
    if instance.refusal:
        awaits_domain = config.libvirt_uri and instance.domain and not instance.domain_id
        return "" if awaits_domain else instance.refusal
    if not instance.report_boot:
        return "it is not asked to; give it or a profile 'report_boot: true' before its first boot"
    return clients.why_no_report(instance, Records(config.state.shared).client(instance))


def _no_report(config: Config, instance: Instance) -> str:
    advice = f"see its console, and 'ovn-metadata explain {instance.name}'"
    if instance.domain_id and not instance.is_running:
        advice = "its domain is not running"
    cause = _why_no_report(config, instance) or instance.refusal or advice
    return f"{instance.name} has not reported its first boot: {cause}"


def _find(config: Config, id_or_name: str) -> Instance:
    """Return an instance with any refusal, also one that is due to another file."""
    try:
        return instance_lookup.find(config, id_or_name)
    except InputError as error:
        found = instance_lookup.find(config, id_or_name, even_refused=True)
        return dataclasses.replace(found, refusal=str(error))


def _wait(args: argparse.Namespace, config: Config) -> None:
    records = Records(config.state.shared)
    deadline, reload_at = time.monotonic() + args.timeout, 0.0
    while True:
        if (now := time.monotonic()) >= reload_at:
            instance, reload_at = _find(config, args.instance), now + RELOAD_S
        if not instance.refusal and (boot := records.boot(instance)):
            break
        if now >= deadline or _why_no_report(config, instance):
            raise Error(_no_report(config, instance))
        time.sleep(POLL_S)
    if not (found := Addresses(records, instance_lookup.instances(config)).of(instance)[:1]):
        advice = "give it one under 'addresses' in its file"
        output.warn(f"{instance.name} has booted, but at no address that is its alone; {advice}")
    data = {"id": instance.id, "name": instance.name, "time": boot.time}
    output.report(args, {**data, "address": "".join(found), "host_keys": boot.host_keys}, found)


def _known_hosts(args: argparse.Namespace, config: Config) -> int:
    directory = instance_lookup.load(config)
    addresses = Addresses(Records(config.state.shared), directory.instances(even_refused=True))
    served = directory.instances()
    holders = Counter(name for each in served for name in _host_names(each))
    wanted = {each.id: each for each in map(directory.find, args.instances)}
    rows: list[dict[str, Any]] = []
    status = 0
    for each in wanted.values() or served:
        if boot := addresses.boots.get(each.id):
            # Under a name that two have, either could pose as the other.
            hosts = [name for name in _host_names(each) if holders[name] == 1]
            hosts += addresses.confirmed(each)
            keys = list(filter(None, map(ssh_keys.checked, boot.host_keys)))
            rows.append({"id": each.id, "name": each.name, "hosts": hosts, "host_keys": keys})
        elif wanted or each.id in addresses.problems:
            output.warn(addresses.problems.get(each.id) or _no_report(config, each))
            status = 1
    usable = (row for row in rows if row["hosts"])
    lines = [f"{','.join(row['hosts'])} {key}" for row in usable for key in row["host_keys"]]
    output.report(args, rows, lines)
    return status


def _host_names(instance: Instance) -> list[str]:
    """Return its names that are host names. Other characters, such as '*', are patterns to ssh."""
    names = dict.fromkeys([instance.name.lower(), instance.hostname.lower()])
    return list(filter(review.is_hostname, names))


def _password(args: argparse.Namespace, config: Config) -> None:
    instance = instance_lookup.find(config, args.instance, even_refused=True)
    key = _private_key(args.key)
    if not (posted := Records(config.state.shared).password(instance)):
        raise Error(
            f"{instance.name} has posted no password; cloudbase-init posts one at the "
            "first boot, if the instance has an RSA key"
        )
    try:
        # PKCS #1 v1.5, by hand: to a wrong key, OpenSSL 3.2 and later answer with random bytes.
        padded = pow(int.from_bytes(base64.b64decode(posted), "big"), key.d, key.public_numbers.n)
        block = padded.to_bytes((key.public_numbers.n.bit_length() + 7) // 8, "big")
        password = re.findall(rb"(?s)^\x00\x02[^\x00]{8,}\x00(.+)", block)[0].decode()
    except (ValueError, IndexError):
        raise InputError(f"{args.key}: not the key to which the password was encrypted") from None
    data = {"id": instance.id, "name": instance.name, "password": password}
    output.report(args, data, [password])


def _private_key(path: str) -> Any:
    """Return an RSA key's numbers, and ask for its passphrase if it has one."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization as keys
    from cryptography.hazmat.primitives.asymmetric import rsa

    content = encoding.text_of(instance_editing.read(path, 2**20), path).encode()
    load: Any = keys.load_ssh_private_key if b"OPENSSH " in content else keys.load_pem_private_key
    try:
        try:
            key = load(content, None)
        except (TypeError, ValueError) as error:
            if "password" not in str(error).lower() or not sys.stdin.isatty():
                raise
            key = load(content, getpass.getpass(f"Passphrase of {path}: ").encode())
    except UnsupportedAlgorithm as error:  # such as "Need bcrypt module"
        raise InputError(f"{path}: cannot be opened: {error}") from None
    except (TypeError, ValueError):
        cause = "not a private key in OpenSSH's format or PEM, or its passphrase was not given"
        raise InputError(f"{path}: {cause} at a terminal") from None
    if not isinstance(key, rsa.RSAPrivateKey):
        raise InputError(f"{path}: not an RSA key, and a guest encrypts to no other kind")
    return key.private_numbers()
