"""instance wait and known-hosts: what guests have reported of their first boot."""

from __future__ import annotations

import argparse
import ipaddress
import time
from collections import Counter
from collections.abc import Callable

from ovn_metadata.cmd import arguments, instance_lookup, output
from ovn_metadata.config import Config
from ovn_metadata.errors import Error
from ovn_metadata.store.format import encoding, review, ssh_keys
from ovn_metadata.store.instance import Instance
from ovn_metadata.store.records import Boot, Boots

POLL_S = 0.2
POLL_TIMEOUT_S = 2  # at the instance: its domain may come, or be made anew


def add_actions(action: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "block until an instance has reported its first boot, and print its address"
    action("wait", _wait, summary, of_one=True).add_argument(
        "--timeout",
        type=arguments.seconds,
        default=600,
        metavar="S",
        help="exit 1 after this many seconds (default: 600)",
    )
    summary = "print the SSH host keys that instances have reported, as lines of known_hosts"
    action("known-hosts", _known_hosts, summary).add_argument(
        "instances",
        nargs="*",
        metavar="INSTANCE",
        type=instance_lookup.typed,
        help="default: all that have reported",
    )


def _boot(config: Config, instance: Instance) -> Boot | None:
    try:
        return Boots(config.state.boots).get(instance.id) if instance.id else None
    except OSError as error:
        raise Error(encoding.unreadable(str(config.state.boots), error)) from None


def _why_not(instance: Instance) -> str:
    if instance.refusal:
        return instance.refusal
    if not instance.report_boot:
        return "it is not asked to; give it or a profile 'report_boot: true' before its first boot"
    if instance.domain_id and not instance.is_running:
        return "its domain is not running"
    return f"see its console, and 'ovn-metadata explain {instance.name}'"


def _filed_addresses(instance: Instance) -> list[str]:
    addresses = [each for nic in instance.nics for each in nic.addresses]
    addresses += [each for nic in instance.nics for vlan in nic.vlans for each in vlan.addresses]
    return [address.partition("/")[0] for address in addresses]


def _addresses(instance: Instance, boot: Boot) -> list[str]:
    """Return where the report came from, unless that is link-local, and what the file says."""
    is_usable = boot.address and not ipaddress.ip_address(boot.address).is_link_local
    return list(
        dict.fromkeys([*([boot.address] if is_usable else []), *_filed_addresses(instance)])
    )


def _wait(args: argparse.Namespace, config: Config) -> int:
    deadline, look_at = time.monotonic() + args.timeout, 0.0
    while True:
        if (now := time.monotonic()) >= look_at:
            instance = instance_lookup.find(config, args.instance, even_refused=True)
            look_at = now + POLL_TIMEOUT_S
        if boot := _boot(config, instance):
            break
        if now >= deadline or not (instance.report_boot or instance.refusal):
            raise Error(f"{instance.name} has not reported its first boot: {_why_not(instance)}")
        time.sleep(POLL_S)
    address = next(iter(_addresses(instance, boot)), boot.address)
    data = {"id": instance.id, "name": instance.name, **boot._asdict(), "address": address}
    output.report(args, data, [address])
    return 0


def _known_hosts(args: argparse.Namespace, config: Config) -> int:
    directory = instance_lookup.load(config)
    wanted = {each.id: each for each in map(directory.find, args.instances)}
    boots, holders = {}, Counter[str]()
    for instance in directory.instances():
        if boot := _boot(config, instance):
            boots[instance.id] = instance, boot
        if instance.is_running or not instance.domain_id:
            holders.update(set(_addresses(instance, boot) if boot else _filed_addresses(instance)))
    rows, status = [], 0
    for instance in wanted.values():
        if instance.id not in boots:
            output.warn(f"{instance.name} has not reported its first boot: {_why_not(instance)}")
            status = 1
    for instance, boot in (boots[id] for id in wanted or boots if id in boots):
        addresses = _addresses(instance, boot)
        # On a tap, the device proves who sent the report, but the guest chose its address.
        others = holders[boot.address] - (instance.is_running or not instance.domain_id)
        if others > 0 and boot.address not in _filed_addresses(instance):
            output.warn(f"{instance.name}: leaving out {boot.address}, which another instance has")
            addresses = [each for each in addresses if each != boot.address]
        # Other characters, such as '*', have a meaning to ssh.
        names = filter(review.is_hostname, [instance.name.lower(), instance.hostname.lower()])
        rows.append(
            {
                "id": instance.id,
                "name": instance.name,
                "hosts": list(dict.fromkeys([*names, *addresses])),
                "host_keys": list(filter(None, map(ssh_keys.checked, boot.host_keys))),
            }
        )
    lines = [
        f"{','.join(row['hosts'])} {key}"
        for row in rows
        if row["hosts"]
        for key in row["host_keys"]
    ]
    output.report(args, rows, lines)
    return status
