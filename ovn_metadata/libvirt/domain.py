"""What libvirt's domain XML says of an instance's hardware, in the keys of an instance file."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import defusedxml
from defusedxml import ElementTree

from ovn_metadata.errors import InputError
from ovn_metadata.libvirt import pci
from ovn_metadata.model import is_uuid
from ovn_metadata.store.format import devices, encoding, kinds
from ovn_metadata.store.format.document import quote
from ovn_metadata.store.format.user_data import CLOUDBASE_INIT, IGNITION
from ovn_metadata.store.instance import canonical_id, fold_uuid

MAX_XML_BYTES = 10 * 2**20  # libvirt's own limit is about as large

SMBIOS_ADVICE = """\
its SMBIOS product name is not 'OpenStack Nova', so a stock cloud image will not ask for metadata.
Add this with 'virsh edit', then shut the guest down and start it again:
  <sysinfo type='smbios'>
    <system><entry name='product'>OpenStack Nova</entry></system>
  </sysinfo>
and within <os>:
  <smbios mode='sysinfo'/>"""
NO_SMBIOS_ADVICE = """\
its machine has no SMBIOS by which a cloud image could know to ask for metadata. Put \
'datasource_list: [OpenStack]' in a file in the image's /etc/cloud/cloud.cfg.d/, add \
ci.ds=OpenStack to its kernel's command line, or attach what 'ovn-metadata config-drive' writes"""

_DUMP = "import what 'virsh dumpxml' prints"
_BUS_BY_PREFIX = {"xv": "xen", "hd": "ide", "sd": "scsi"}  # of a disk's target
_CLIENTS = {"/coreos/": IGNITION, "/rhcos/": IGNITION, "microsoft.com/win": CLOUDBASE_INIT}


@dataclass(frozen=True)
class Domain:
    """A domain's XML. A device's key is None if it has no value, and left out if unknown."""

    id: str
    name: str
    is_xen: bool
    nics: list[dict[str, Any]]
    disks: list[dict[str, Any]]
    asks_for_metadata: bool
    warnings: list[str]
    advice: str  # on how to make the guest ask
    renumbered: dict[str, str]  # the guest's PCI address, or "", by the one in the XML
    client: str  # such as Ignition, if it names an operating system without cloud-init


def parse(content: bytes, source: str) -> Domain:
    return from_root(root_of(content, source), source)


def without_empty_values(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a device's keys without those that have no value."""
    return {
        key: without_empty_values(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if value not in (None, "")
    }


def from_root(root: Element, source: str) -> Domain:
    name, id = (root.findtext(tag, "").strip() for tag in ["name", "uuid"])
    if not is_uuid(canonical_id(id)):
        raise InputError(f"{source}: the domain has no valid <uuid>; define it, and {_DUMP}")
    hypervisor, warnings = root.get("type", ""), []
    nics, functions = [], _failover_functions(root)
    try:
        for index, interface in enumerate(root.findall("devices/interface")):
            if not _get(interface, "mac", "address"):
                warnings.append(f"interface {index + 1} has no <mac> yet, and is left out; {_DUMP}")
            elif interface not in functions:
                nics.append(_nic(interface, index if hypervisor == "xen" else None))
        drives = root.findall("devices/disk")
        disks = [_disk(each) for each in drives if each.get("device", "disk") in ("disk", "lun")]
        renumbered = pci.renumber(root, [*nics, *disks])
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    if {"bus": "pci"} in map(without_empty_values, disks):
        warnings.append("a disk has no PCI address that is sure in the guest; give it a <serial>")
    system = _get(root, "metadata/{*}libosinfo/{*}os", "id")  # as virt-install writes it
    has_smbios = _has_smbios(root)
    return Domain(
        canonical_id(id),
        name,
        hypervisor == "xen",
        nics,
        disks,
        hypervisor == "lxc"
        or "ci.ds=OpenStack" in root.findtext("os/cmdline", "").split()
        or (has_smbios and _has_product_name(root)),
        warnings,
        SMBIOS_ADVICE if has_smbios else NO_SMBIOS_ADVICE,
        renumbered,
        next((client for word, client in _CLIENTS.items() if word in system), ""),
    )


def root_of(content: bytes, source: str) -> Element:
    """Return the <domain> element, or raise InputError."""
    if len(content) > MAX_XML_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_XML_BYTES // 2**20} MiB")
    document: str | bytes = content  # if it is not Unicode, its declaration must say what it is
    skipped = 0
    with contextlib.suppress(InputError):  # a shell's redirection may have re-encoded it
        text = encoding.text_of(content, source)
        document = text.lstrip()
        skipped = text.count("\n", 0, len(text) - len(document))
    if not document:
        raise InputError(f"{source}: is empty; expected what 'virsh dumpxml' prints")
    try:
        root: Element = ElementTree.fromstring(document)
    except ParseError as error:
        line, cause = error.position[0] + skipped, str(error).partition(": line")[0]
        raise InputError(f"{source}:{line}: not valid XML: {cause}") from None
    except defusedxml.DefusedXmlException:
        raise InputError(f"{source}: declares XML entities, which libvirt never does") from None
    except (LookupError, ValueError):
        raise InputError(f"{source}: its encoding is not known; save it as UTF-8") from None
    # libvirt wraps a domain in the state of a running guest, and in a snapshot.
    domain = root if root.tag == "domain" else root.find("domain")
    if domain is None:
        raise InputError(f"{source}: holds {quote(root.tag)}, not a libvirt <domain>")
    return domain


def _get(element: Element, path: str, attribute: str) -> str:
    found = element.find(path)
    return "" if found is None else found.get(attribute, "").strip()


def _number(element: Element, path: str, attribute: str) -> int:
    text = _get(element, path, attribute)
    try:
        return pci.number(text, is_octal=_get(element, path, "type") == "pci")
    except ValueError:
        raise ValueError(f"<{path} {attribute}={quote(text)}> is not a number") from None


def _place(device: Element, bus: str) -> dict[str, Any]:
    """Return where the guest sees a device. `bus` is the one that a disk's target names."""
    kind = _get(device, "address", "type")

    def numbers(*attributes: str) -> list[int]:
        return [_number(device, "address", attribute) for attribute in attributes]

    address = ""
    if kind == "pci" and _get(device, "address", "slot"):
        bus = "pci"
        address = "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers("domain", "bus", "slot", "function"))
    elif kind == "drive" and bus == "scsi":
        address = "{}:{}:{}:{}".format(*numbers("controller", "bus", "target", "unit"))
    elif kind == "drive" and bus == "ide":
        address = "{}:{}".format(*numbers("bus", "unit"))
    elif kind == "usb":
        bus, address = "usb", f"{numbers('bus')[0]}:{_get(device, 'address', 'port')}"
    if bus not in devices.BUSES:  # such as SATA, and virtio on s390; the serial must do
        return {"bus": None, "address": None} if kind else {}
    if devices.is_address(bus, address):
        return {"bus": bus, "address": address}
    return {"bus": bus, "address": None} if kind else {"bus": bus}


def _failover_functions(root: Element) -> list[Element]:
    """Return each VF that has a virtio NIC's MAC. The guest makes one link of the two."""
    functions = root.findall("devices/interface[@type='hostdev']")
    functions += root.findall("devices/interface/teaming[@type='transient']/..")
    others = [each for each in root.findall("devices/interface") if each not in functions]
    macs = {_get(each, "mac", "address").lower() for each in others}
    return [each for each in functions if _get(each, "mac", "address").lower() in macs]


def _nic(interface: Element, xen_index: int | None) -> dict[str, Any]:
    typed = _get(interface, "mac", "address")
    try:
        nic: dict[str, Any] = {"mac": kinds.mac(typed)}
    except ValueError as error:
        raise ValueError(f"{quote(typed)} {error}") from None
    # For an interface of type "network", a running guest's state has what that turned out to be.
    actual = next(interface.iterfind("actual"), interface)
    place = "virtualport/parameters", "interfaceid"
    port = _get(actual, *place) or _get(interface, *place)
    if actual.get("type") == "direct":
        mode = _get(actual, "source", "mode") or "vepa"  # libvirt's default, unlike ours
        queues = _number(interface, "driver", "queues")
        lower = {"link": _get(actual, "source", "dev"), "mode": mode.replace("through", "thru")}
        nic.update(port=None, macvtap={**lower, "queues": queues if queues > 1 else None})
    elif port:
        nic.update(port=fold_uuid(port), macvtap=None)
    elif actual.get("type") == "bridge":
        nic["macvtap"] = None
    if mtu := _number(interface, "mtu", "size"):
        nic["mtu"] = mtu
    if actual.get("type") == "hostdev" and (vlan := _number(interface, "vlan/tag", "id")):
        nic["vlan"] = vlan
    if devname := _get(interface, "guest", "dev"):
        nic["devname"] = devname
    on_xen = {} if xen_index is None else {"bus": "xen", "address": str(xen_index)}
    return nic | (_place(interface, "") or on_xen)


def _disk(element: Element) -> dict[str, Any]:
    target = _get(element, "target", "dev")
    bus = _get(element, "target", "bus") or _BUS_BY_PREFIX.get(target[:2], "")
    serial = element.findtext("serial", "").strip()
    disk = ({"serial": serial} if serial else {}) | _place(element, bus)
    if bus == "xen" and (letters := re.fullmatch("xvd([a-z]{1,3})", target)):
        position = 0
        for letter in letters[1]:
            position = position * 26 + ord(letter) - ord("a") + 1
        disk.update(address=str(position - 1), path=f"/dev/{target}")
    return disk


def _has_smbios(root: Element) -> bool:
    arch = _get(root, "os/type", "arch")
    if arch.startswith(("arm", "aarch64", "riscv", "loongarch")):  # there, UEFI hands it over
        return _get(root, "os", "firmware") == "efi" or root.find("os/loader") is not None
    return arch in pci.X86


def _has_product_name(root: Element) -> bool:
    """Return whether <sysinfo> or QEMU's command line gives a name that cloud-init looks for."""
    words = [
        word
        for argument in root.findall("{*}commandline/{*}arg")
        for word in argument.get("value", "").split(",")
    ]
    for block, key in [("system", "product"), ("chassis", "asset")]:
        if _get(root, "os/smbios", "mode") == "sysinfo":
            words.append(f"{key}=" + root.findtext(f"sysinfo/{block}/*[@name='{key}']", "").strip())
    return any(re.fullmatch("(product|asset)=OpenStack (Nova|Compute)", word) for word in words)
