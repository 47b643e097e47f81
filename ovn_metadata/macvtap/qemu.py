"""The arguments that give QEMU its macvtap NICs."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovn_metadata.model import is_uuid
from ovn_metadata.store.instance import Nic

# cloud-init asks for OpenStack's metadata only on a machine with this product name.
SMBIOS = "type=1,product=OpenStack Nova"

_WITHOUT_SMBIOS = re.compile(r"qemu-system-(?!x86_64|i386|aarch64|arm|riscv64|loongarch64)")
_ON_ROOT_BUS = re.compile(r"0000:00:([0-9a-f]{2})\.0")


class Handover(NamedTuple):
    nic: Nic
    queues: Sequence[int]  # descriptors
    vhosts: Sequence[int]  # one for each queue, or none


def command(given: Sequence[str], nics: Sequence[Handover], instance_id: str) -> list[str]:
    """Return `given` with the NICs added, and the UUID and the product name unless it sets them."""
    words, text = list(given), " ".join(given)
    # QEMU may come after a wrapper, such as numactl.
    programs = [os.path.basename(word) for word in given]
    ids = (name for n in itertools.count() if (name := f"macvtap{n}") not in text)
    model = _model(given, programs)
    # QEMU fills slots in order: a NIC with a fixed one goes before those that take any.
    backends = [(handover, next(ids)) for handover in nics]
    for handover, name in sorted(backends, key=lambda pair: not _slot(pair[0].nic)):
        words += ["-netdev", _netdev(handover, name), "-device", _device(handover, name, model)]
    if is_uuid(instance_id) and not (any(_values(given, "uuid")) or _sets(given, "uuid")):
        words += ["-uuid", instance_id]
    if not any(map(_WITHOUT_SMBIOS.match, programs)) and not _sets(given, "product"):
        words += ["-smbios", SMBIOS]
    return words


def _netdev(handover: Handover, name: str) -> str:
    plural = "s" if len(handover.queues) > 1 else ""
    options = ["tap", f"id={name}", f"fd{plural}={':'.join(map(str, handover.queues))}"]
    if handover.vhosts:
        options += ["vhost=on", f"vhostfd{plural}={':'.join(map(str, handover.vhosts))}"]
    return ",".join(options)


def _device(handover: Handover, name: str, model: str) -> str:
    nic, queues, is_pci = handover.nic, len(handover.queues), model.endswith("pci")
    options = [model, f"netdev={name}", f"mac={nic.mac}"]
    if queues > 1:
        # An interrupt for each direction of each queue, one for the config and one for control.
        options += ["mq=on", *([f"vectors={2 * queues + 2}"] if is_pci else [])]
    if nic.mtu:
        options.append(f"host_mtu={nic.mtu}")
    if is_pci and (slot := _slot(nic)):
        options.append(f"addr={slot:#x}")
    return ",".join(options)


def _slot(nic: Nic) -> int:
    """Return the slot that the instance file promises the guest, if it is on the root bus."""
    found = _ON_ROOT_BUS.fullmatch(nic.address) if nic.bus == "pci" else None
    return int(found[1], 16) if found else 0


def _model(given: Sequence[str], programs: Sequence[str]) -> str:
    if "qemu-system-s390x" in programs:
        return "virtio-net-ccw"
    machines = [*_values(given, "machine"), *_values(given, "M")]
    if any({"microvm", "type=microvm"} & set(machine.split(",")) for machine in machines):
        return "virtio-net-device"
    return "virtio-net-pci"


def _sets(given: Sequence[str], key: str) -> bool:
    """Whether the command sets this field of the system information in SMBIOS."""
    for value in _values(given, "smbios"):
        fields = dict(field.partition("=")[::2] for field in value.replace(",,", "").split(","))
        if "file" in fields or (fields.get("type") == "1" and key in fields):
            return True
    return False


def _values(given: Sequence[str], option: str) -> Iterator[str]:
    return (
        value for flag, value in itertools.pairwise(given) if flag in (f"-{option}", f"--{option}")
    )
