#!/usr/bin/env python3
"""Give this guest's NICs and disks their role tags in udev.

Reads `devices` from the instance's metadata, finds each device in sysfs, and writes udev rules
that set a tag, OVN_METADATA_TAG* properties and, for a disk, a link in /dev/disk/by-tag/.
Each run replaces the last. With no source named, it asks the metadata service, and falls back
on a config drive.
"""

# This file is copied into guests alone, so it keeps to the standard library of Python 3.6.
# ruff: noqa: UP006, UP035, UP045

import argparse
import base64
import contextlib
import fcntl
import glob
import hashlib
import http.client
import json
import os
import re
import stat
import struct
import subprocess
import sys
import textwrap
import time
import urllib.request
import zlib
from typing import Any, BinaryIO, Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

PROGRAM = "ovn-metadata-tag-devices"
LIST_PROPERTY = "OVN_METADATA_TAGS"
TAG_PROPERTY_PREFIX = "OVN_METADATA_TAG_"
RULES_DIR = "/run/udev/rules.d"
RULES_NAME = "70-ovn-metadata-tags.rules"
DOCUMENT = "openstack/latest/meta_data.json"
DRIVE_LINKS = ("/dev/disk/by-label/config-2", "/dev/disk/by-label/CONFIG-2")

MAX_DOCUMENT_BYTES = 16 << 20
MAX_DEVICES = 4096
MAX_NAME_LENGTH = 128  # a name becomes part of a file name
MAX_PROPERTY_LENGTH = 500  # udev refuses 512 bytes
REQUEST_TIMEOUT_S = 10.0
FOLLOW_INTERVAL_S = 3.0
# virtio-blk, IDE and NVMe keep 20 characters of a serial; QEMU's SCSI disks keep 36.
SERIAL_CUTS = (20, 36)
# Other software acts on these udev tags: `uaccess` hands a disk to whoever is logged in.
RESERVED_TAG = re.compile(
    r"(systemd|uaccess|udev-acl|seat|master-of-seat|shared|power-switch|security-device)$"
    r"|seat[0-9-]|snap_|xaccess-"
)


class Failure(Exception):
    """The job could not be done: exit status 1."""


class BadInput(Failure):
    """An argument or the metadata is wrong: exit status 2."""


class Entry(NamedTuple):
    """A NIC or disk as the metadata describes it. What is not given is empty."""

    type: str
    bus: str
    address: str
    identity: str  # a NIC's MAC, a disk's serial
    name: str  # a NIC's devname, a disk's path
    tags: Tuple[str, ...]


class Device(NamedTuple):
    """A NIC or disk as sysfs shows it."""

    type: str
    devpath: str
    bus: str
    addresses: Tuple[str, ...]  # in the form that `comparable_address` gives
    identities: Tuple[str, ...]
    identity_is_fixed: bool  # if so, an entry with another identity is another device
    guard: Tuple[str, str]  # an attribute and value that no successor has; "" for its inode
    number: str = ""  # a disk's major:minor

    @property
    def name(self) -> str:
        return os.path.basename(self.devpath)


class Match(NamedTuple):
    entry: Entry
    device: Optional[Device]
    how: str  # what found the device; without one, "missing" or "ambiguous"


def warn(message: str) -> None:
    print(f"{PROGRAM}: {message}", file=sys.stderr)


# Reading the metadata.


def parse_entries(document: bytes, source: str) -> List[Entry]:
    if len(document) > MAX_DOCUMENT_BYTES:
        raise BadInput(f"{source} is larger than {MAX_DOCUMENT_BYTES} bytes")
    try:
        content = json.loads(document)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not JSON: {error}") from None
    if isinstance(content, dict):
        # Versions before 2016-06-30 have no `devices`. Some other file must not drop all tags.
        content = content.get("devices", [] if "uuid" in content else None)
    if not isinstance(content, list):
        raise BadInput(f"{source} has no list of devices; expected a meta_data.json")
    if len(content) > MAX_DEVICES:
        raise BadInput(f"{source} lists more than {MAX_DEVICES} devices")
    entries = []
    for index, item in enumerate(content):
        if not isinstance(item, dict):
            raise BadInput(f"{source}: devices[{index}] is not an object")
        if item.get("type") in ("nic", "disk"):  # the format may gain other types
            entries.append(parse_entry(item, f"{source}: devices[{index}]"))
    return entries


def parse_entry(item: Dict[str, Any], where: str) -> Entry:
    def text(key: str) -> str:
        value = item.get(key)
        if value is not None and not isinstance(value, (str, int)):
            raise BadInput(f"{where}.{key} is not text")
        return "" if value is None else str(value).strip()

    tags = item.get("tags") or []
    tags = [tags] if isinstance(tags, str) else tags
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        raise BadInput(f"{where}.tags is not a list of text")
    if item["type"] == "nic":
        identity, name = text("mac").lower().replace("-", ":"), text("devname")
    else:
        identity, name = text("serial"), text("path")
    bus, address = text("bus").lower() or "none", re.sub("^none$", "", text("address").lower())
    distinct = tuple(dict.fromkeys(filter(None, tags)))
    return Entry(item["type"], bus, address, identity, name, distinct)


def read_file(path: str) -> bytes:
    if path == "-":
        return sys.stdin.buffer.read(MAX_DOCUMENT_BYTES + 1)
    try:
        with open(path, "rb") as file:
            return file.read(MAX_DOCUMENT_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def service_urls(sysfs: str) -> List[str]:
    """Return the service's IPv4 address, then its link-local IPv6 one on each NIC that is up."""
    up = [nic for nic in find_nics(sysfs) if attribute(sysfs + nic.devpath, "operstate") != "down"]
    return ["http://169.254.169.254"] + [f"http://[fe80::a9fe:a9fe%25{nic.name}]" for nic in up]


def request(url: str, timeout_s: float) -> Tuple[int, bytes]:
    """Send one GET, obeying no proxy variable and following no redirect."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    if not re.match(r"https?://([\w.-]+|\[[^]/]+\])(:\d+)?(/\S*)?$", url):
        raise ValueError("expected http://HOST[:PORT]")
    url = url if url.endswith(".json") else f"{url.rstrip('/')}/{DOCUMENT}"
    with opener.open(url, timeout=timeout_s) as reply:
        body = reply.read(MAX_DOCUMENT_BYTES + 1)
        if reply.length and len(body) <= MAX_DOCUMENT_BYTES:
            raise http.client.IncompleteRead(body, reply.length)
        return reply.status, body


def read_service(urls: List[str], within_s: float) -> Tuple[str, bytes]:
    """Return the first URL that answers and its document, trying again for `within_s`."""
    deadline = time.monotonic() + within_s
    while True:
        causes, refused = [], False
        for url in urls:
            timeout_s = min(REQUEST_TIMEOUT_S, max(deadline - time.monotonic(), 2.0))
            try:
                status, body = request(url, timeout_s)
            except (OSError, http.client.HTTPException) as error:
                causes.append(f"{url}: {getattr(error, 'reason', error)}")
                continue
            except ValueError as error:
                raise BadInput(f"cannot use the URL {url}: {error}") from None
            if status == 200:
                return url, body
            causes.append(f"{url}: HTTP status {status}")
            refused = refused or (status < 500 and status not in (408, 429))
        if refused or time.monotonic() + 1 > deadline:
            raise Failure("cannot read the metadata service: " + "; ".join(causes))
        time.sleep(1)


# A config drive is read in place, so that nothing is mounted, or needs root.


def read_at(image: BinaryIO, offset: int, size: int) -> bytes:
    image.seek(offset)
    return image.read(min(size, MAX_DOCUMENT_BYTES + 1))


def read_iso9660(image: BinaryIO, path: str) -> bytes:
    """Return a file by its Joliet name, which every config drive has."""
    descriptors = (read_at(image, sector * 2048, 2048) for sector in range(16, 32))
    roots = [block[156:190] for block in descriptors if block[:6] == b"\x02CD001"]
    if not roots:
        raise ValueError("it has no Joliet names")

    def content(record: bytes) -> bytes:
        sector, size = struct.unpack_from("<I4xI", record, 2)
        return read_at(image, sector * 2048, size)

    data = content(roots[0])
    for part in path.split("/"):
        records, offset = {}, 0
        while offset < len(data):
            record = data[offset : offset + data[offset]]
            if record:
                name = record[33 : 33 + record[32]].decode("utf-16-be", "replace")
                records[name.split(";")[0]] = record
            offset += len(record) or 2048 - offset % 2048  # no record crosses a sector
        data = content(records[part])
    return data


def fat_directory(data: bytes) -> Dict[str, Tuple[int, int]]:
    """Return each name's first cluster and size. A directory has no size of its own."""
    found, long_name = {}, b""
    for offset in range(0, len(data), 32):
        slot = data[offset : offset + 32]
        if slot[0] == 0:
            break
        if slot[0] == 0xE5:  # deleted
            long_name = b""
        elif slot[11] == 0x0F:  # a piece of a long name; the last comes first
            long_name = slot[1:11] + slot[14:26] + slot[28:32] + long_name
        else:
            name = long_name.decode("utf-16-le", "replace").split("\0")[0]
            high, low, size = struct.unpack_from("<H4xHI", slot, 20)
            name = (name or slot[:11].decode("latin-1").strip()).lower()
            found[name] = high << 16 | low, MAX_DOCUMENT_BYTES if slot[11] & 0x10 else size
            long_name = b""
    return found


def read_vfat(image: BinaryIO, path: str) -> bytes:
    boot = read_at(image, 0, 512)
    if boot[510:] != b"\x55\xaa":
        raise ValueError("it is neither ISO 9660 nor vfat")
    sector, per_cluster, reserved, tables, root_slots, total16, table16, total32, table32, root = (
        struct.unpack_from("<HBHBHHxH8xII4xI", boot, 11)
    )
    table_bytes, cluster_bytes = (table16 or table32) * sector, per_cluster * sector
    table = read_at(image, reserved * sector, table_bytes)
    root_at = reserved * sector + tables * table_bytes
    data_at = root_at + root_slots * 32
    clusters = ((total16 or total32) * sector - data_at) // cluster_bytes
    bits = 32 if not table16 else 12 if clusters < 4085 else 16

    def content(cluster: int, size: int) -> bytes:
        data = bytearray()
        while 2 <= cluster < clusters + 2 and len(data) < min(size, MAX_DOCUMENT_BYTES + 1):
            chunk = read_at(image, data_at + (cluster - 2) * cluster_bytes, cluster_bytes)
            if not chunk:
                raise ValueError("it is cut short")
            data += chunk
            byte, shift = divmod(cluster * bits, 8)
            cluster = int.from_bytes(table[byte : byte + 4], "little") >> shift
            cluster &= (1 << min(bits, 28)) - 1
        return bytes(data[:size])

    data = read_at(image, root_at, root_slots * 32) or content(root, MAX_DOCUMENT_BYTES)  # FAT32
    for part in path.split("/"):
        data = content(*fat_directory(data)[part])
    return data


def read_drive(path: str) -> bytes:
    """Read a mounted drive, or else the device or image itself, which needs no mount."""
    if os.path.isdir(path):
        return read_file(os.path.join(path, DOCUMENT))
    try:
        with open(path, "rb") as image:
            is_iso = read_at(image, 16 * 2048 + 1, 5) == b"CD001"
            return (read_iso9660 if is_iso else read_vfat)(image, DOCUMENT)
    except OSError as error:
        cause = error.strerror
    except KeyError:
        cause = f"it has no {DOCUMENT}"
    except ValueError as error:
        cause = str(error)
    except (IndexError, ZeroDivisionError, struct.error):
        cause = "its file system is damaged"
    raise BadInput(f"cannot read the config drive {path}: {cause}")


def read_source(args: argparse.Namespace, was_live: bool) -> Tuple[str, bytes, bool]:
    """Return the source's name, its document, and whether it is the metadata service."""
    drive = args.config_drive or next(filter(os.path.exists, DRIVE_LINKS), "")
    if args.file is not None:
        return args.file, read_file(args.file), False
    if args.config_drive is not None and not drive:
        raise Failure("no drive has the label config-2")
    if args.config_drive is not None:
        return drive, read_drive(drive), False
    # A drive shows the devices of the first boot: it must not undo what the service has said.
    can_fall_back = bool(drive) and args.url is None and not was_live
    urls = service_urls(args.sysfs) if args.url is None else [args.url]
    try:
        url, document = read_service(urls, min(args.timeout, 3) if can_fall_back else args.timeout)
    except Failure:
        if not can_fall_back:
            raise
        return drive, read_drive(drive), False
    return url, document, True


# Reading sysfs.


def attribute(directory: str, name: str, skip: int = 0) -> str:
    try:
        with open(os.path.join(directory, name), "rb") as file:
            return file.read(4096)[skip:].decode("utf-8", "replace").strip("\0 \t\n")
    except OSError:
        return ""


def members(sysfs: str, kind: str) -> List[str]:
    """Return the real directories of the devices of a class."""
    return sorted(map(os.path.realpath, glob.glob(f"{glob.escape(sysfs)}/class/{kind}/*/")))


def locate(sysfs: str, devpath: str) -> Tuple[str, Tuple[str, ...]]:
    """Return a device's bus, and the addresses that mean it, from its place in the tree."""
    xen = re.search(r"/(?:vif|vbd)-(\d+)/", devpath)
    if xen:
        # A disk is known by its XenBus number (51712) or by its position (0 for xvda).
        letter = re.search(r"/xvd([a-z])$", devpath)
        position = [str(ord(letter.group(1)) - ord("a"))] if letter else []
        return "xen", (xen.group(1), *position)
    usb = re.findall(r"/\d+-([\d.]+)(?=/)", devpath) if re.search(r"/usb\d+/", devpath) else []
    if usb:
        return "usb", (usb[-1],)
    scsi = re.search(r"/\d+:(\d+):(\d+):(\d+)/block/", devpath)
    ata = re.search(r".*/ata(\d+)(?=/)", devpath)
    if scsi and ata:
        # ataN counts through all controllers; port_no counts within one.
        port = attribute(sysfs + ata.group(0), f"ata_port/ata{ata.group(1)}/port_no")
        return "ide", (f"{int(port or ata.group(1)) - 1}:{scsi.group(2)}",)
    if scsi:
        # virtio-scsi shows a unit above 255 with the flat addressing bit set.
        return "scsi", (f"{scsi.group(1)}:{scsi.group(2)}:{int(scsi.group(3)) & 0x3FFF}",)
    pci = re.findall(r"/([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])(?=/)", devpath)
    return ("pci", (pci[-1],)) if pci else ("none", ())


def find_nics(sysfs: str) -> Iterator[Device]:
    for path in members(sysfs, "net"):
        devpath = path[len(sysfs) :]
        # A bond, bridge or VLAN borrows the MAC of the NIC beneath it.
        is_stacked = devpath.startswith("/devices/virtual/") and any(
            glob.glob(f"{glob.escape(path)}/{mark}") for mark in ("lower_*", "bridge", "bonding")
        )
        if not (devpath.endswith("/lo") or is_stacked):
            mac = attribute(path, "bonding_slave/perm_hwaddr") or attribute(path, "address")
            is_fixed = attribute(path, "addr_assign_type") == "0"
            guard = "ifindex", attribute(path, "ifindex")
            yield Device("nic", devpath, *locate(sysfs, devpath), (mac.lower(),), is_fixed, guard)


def find_disks(sysfs: str) -> Iterator[Device]:
    for path in members(sysfs, "block"):
        if attribute(path, "partition") or attribute(path, "hidden") == "1":
            continue
        devpath, number = path[len(sysfs) :], attribute(path, "dev")
        bus, addresses = locate(sysfs, devpath)
        usb = re.findall(r"^.*/\d+-[\d.]+(?=/)", path) if bus == "usb" else []
        shown = [attribute(each, "serial") for each in [path, f"{path}/device", *usb]]
        serials = tuple(filter(None, [*shown, attribute(path, "device/vpd_pg80", skip=4)]))
        guards = [(name, attribute(path, name)) for name in ("diskseq", "serial", "device/wwid")]
        with contextlib.suppress(FileNotFoundError):  # it has just been unplugged
            guard = next((each for each in guards if each[1]), ("", str(os.stat(path).st_ino)))
            yield Device("disk", devpath, bus, addresses, serials, bool(serials), guard, number)


# Matching the two. A tag on the wrong disk gets that disk formatted, so a tie finds nothing.


def comparable_address(entry: Entry) -> str:
    """Return the address without a SCSI or USB controller's number, which Linux chooses anew."""
    fields = entry.address.split(":")
    if entry.bus == "pci":
        return "0000:" + entry.address if len(fields) == 2 else entry.address
    if entry.bus == "xen" and re.fullmatch(r"00[0-9]{2}00", entry.address):
        fields = [entry.address[2:4]]  # how Nova wrote a disk's position
    if entry.bus in ("scsi", "usb"):
        fields = fields[1:]
    with contextlib.suppress(ValueError):
        fields = [str(int(field, 10 if field.isdigit() else 16)) for field in fields]
    return ":".join(fields)


def has_name(entry: Entry, device: Device) -> bool:
    # Only Xen and containers fix a name; on other buses it is the hypervisor's guess.
    if not entry.name or (entry.bus not in ("xen", "none") and (entry.identity or entry.address)):
        return False
    if entry.type == "disk" and entry.bus == "none":
        with contextlib.suppress(OSError, ValueError):
            node = os.stat(entry.name)  # a container's node may be named unlike its disk
            if stat.S_ISBLK(node.st_mode):
                return device.number == f"{os.major(node.st_rdev)}:{os.minor(node.st_rdev)}"
    return os.path.basename(entry.name) == device.name


def evidence(entry: Entry, device: Device) -> Tuple[bool, ...]:
    """Return the evidence for `device` being `entry`, strongest first; nothing if it is not."""
    if entry.type != device.type:
        return ()
    cuts = SERIAL_CUTS if entry.type == "disk" else ()
    forms = {entry.identity, *(entry.identity[:cut].strip() for cut in cuts)}
    identity = bool(entry.identity) and not forms.isdisjoint(device.identities)
    address = entry.bus == device.bus and comparable_address(entry) in device.addresses
    name = has_name(entry, device)
    is_another = bool(entry.identity) and device.identity_is_fixed
    if not identity and (is_another or not (address or name)):
        return ()
    return identity, address, name, entry.bus == device.bus


def match(entries: List[Entry], devices: List[Device]) -> List[Match]:
    """Pair entries with devices, best evidence first. A tie on either side pairs nothing."""
    pairs: Dict[Tuple[bool, ...], List[Tuple[int, Device]]] = {}
    for index, entry in enumerate(entries):
        for device in devices:
            pairs.setdefault(evidence(entry, device), []).append((index, device))
    pairs.pop((), None)
    matches = [Match(entry, None, "missing") for entry in entries]
    taken: Set[Device] = set()
    for proof in sorted(pairs, reverse=True):
        untaken = [(index, device) for index, device in pairs[proof] if device not in taken]
        rivals = [(index, device) for index, device in untaken if matches[index].how == "missing"]
        for index, device in rivals:
            entry = entries[index]
            if sum(index == other or device == its for other, its in rivals) > 1:
                matches[index] = Match(entry, None, "ambiguous")
            else:
                kinds = ("mac" if entry.type == "nic" else "serial", "address", "name")
                matches[index] = Match(entry, device, kinds[proof.index(True)])
        taken.update(device for _, device in rivals)
    return matches


def unmet(matches: List[Match]) -> List[Match]:
    """Return the entries with a tag that no device got. Xen lists one disk on two buses."""
    given = {(each.entry.type, tag) for each in matches if each.device for tag in each.entry.tags}
    return [each for each in matches if {(each.entry.type, tag) for tag in each.entry.tags} - given]


# Telling udev.


def udev_name(tag: str) -> str:
    """Return `tag` in the letters that udev allows. No two tags get one name."""

    def escape(text: str) -> str:
        return "".join(f"_x{byte:02x}" for byte in text.encode("utf-8", "surrogatepass"))

    # Besides other letters: what would read as an escape, a digest or a partition's link.
    special = r"[^A-Za-z0-9_-]|_(?=x[0-9a-f]{2}|h[0-9a-f]{32})|-(?=part[0-9]+\Z)"
    name = re.sub(special, lambda found: escape(found.group(0)), tag)
    if RESERVED_TAG.match(name):
        name = escape(name[0]) + name[1:]
    if len(name) > MAX_NAME_LENGTH:
        name = f"{name[: MAX_NAME_LENGTH - 34]}_h{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return name


def pattern(text: str) -> str:
    """Return a udev pattern for `text`, with a wildcard for each byte that has a meaning."""
    return re.sub(rb"[^A-Za-z0-9 _.:/+@-]", b"?", os.fsencode(text)).decode()


def selector(device: Device, partitions: bool = False) -> str:
    """Return the keys that match this device and not one that later takes its place."""
    name, value = device.guard
    guard = f'ATTR{"S" * partitions}{{{name}}}=="{pattern(value)}"'
    if not name:  # a disk with no serial, before Linux 5.15 gave each a number of its own
        program = "/usr/bin/env stat -c %%i $sys$devpath" + "/.." * partitions
        guard = f'PROGRAM=="{program}", RESULT=="{value}"'
    if device.type == "nic":
        return f'SUBSYSTEM=="net", {guard}'  # its devpath changes when it is renamed
    below = '/*", ENV{DEVTYPE}=="partition' if partitions else ""
    return f'DEVPATH=="{pattern(device.devpath)}{below}", {guard}'


def tag_rules(device: Device, names: List[str]) -> Iterator[str]:
    if names:
        listed = (" ".join(names) + " ")[: MAX_PROPERTY_LENGTH + 1].rpartition(" ")[0]
        yield f'{selector(device)}, ENV{{{LIST_PROPERTY}}}="{listed}"'
    for name in names:
        yield f'{selector(device)}, TAG+="{name}", ENV{{{TAG_PROPERTY_PREFIX}{name}}}="1"'
        if device.type == "disk":
            yield f'{selector(device)}, SYMLINK+="disk/by-tag/{name}"'
            yield f'{selector(device, partitions=True)}, SYMLINK+="disk/by-tag/{name}-part%n"'
    if names and (device.type, device.bus) == ("disk", "xen"):
        # Of a disk's two faces, the paravirtual one gets the links.
        for partitions in (False, True):
            yield f'{selector(device, partitions)}, OPTIONS+="link_priority=10"'


def applied_names(known: Dict[str, str]) -> Set[str]:
    return {key[len(TAG_PROPERTY_PREFIX) :] for key in known if key.startswith(TAG_PROPERTY_PREFIX)}


def untag_rules(device: Device, names: List[str], known: Dict[str, str]) -> Iterator[str]:
    """Since systemd 247 a tag sticks until all are cleared, so clear them and restore the rest."""
    ours = applied_names(known)
    if ours - set(names):
        others = [tag for tag in known.get("TAGS", "").split(":") if tag and tag not in ours]
        first, *rest = [pattern(tag) for tag in others] or ["ovn-metadata"]
        yield ", ".join([selector(device), f'TAG="{first}"', *(f'TAG+="{tag}"' for tag in rest)])


def header(is_live: bool) -> str:
    origin = "the metadata service" if is_live else "a file or config drive"
    return f"# Written by {PROGRAM} (format 1) from {origin}."


def udevadm(*arguments: str) -> str:
    try:
        return os.fsdecode(subprocess.check_output(["udevadm", *arguments], stderr=subprocess.PIPE))
    except FileNotFoundError:
        raise Failure("udevadm is not on PATH; install udev") from None
    except subprocess.CalledProcessError as error:
        raise Failure(f"udevadm {arguments[0]}: {os.fsdecode(error.stderr).strip()}") from None


def udev_database() -> Dict[str, Dict[str, str]]:
    """Return the properties that udev holds, by devpath."""
    records = [
        dict(re.findall(r"^E: ([^=\n]+)=(.*)$", record, re.MULTILINE))
        for record in udevadm("info", "--export-db").split("\n\n")
    ]
    return {record["DEVPATH"]: record for record in records if "DEVPATH" in record}


def announce(devices: List[Device]) -> None:
    """Have udev run its rules again for `devices` and their partitions, and wait for it."""
    udevadm("control", "--reload")
    for device in devices:
        path = "/sys" + device.devpath
        parts = map(os.path.dirname, glob.glob(f"{glob.escape(path)}/*/partition"))
        for directory in [path, *parts]:
            # A device may have been unplugged since it was found.
            with contextlib.suppress(FileNotFoundError), open(f"{directory}/uevent", "w") as file:
                file.write("change")
    udevadm("settle", "--timeout=30")


def apply(directory: str, devices: List[Device], matches: List[Match], is_live: bool) -> None:
    """Write the rules, and if they are this machine's, have udev apply those that changed."""
    tags = {each.device: each.entry.tags for each in matches}
    database = udev_database() if directory == RULES_DIR else {}
    lines, changed = [header(is_live), 'ACTION=="remove", GOTO="ovn_metadata_end"'], []
    for device in devices:
        names, known = list(map(udev_name, tags.get(device, ()))), database.get(device.devpath, {})
        lines += [*untag_rules(device, names, known), *tag_rules(device, names)]
        if applied_names(known) != set(names):
            changed.append(device)
    path = os.path.join(directory, RULES_NAME)
    with open(path + ".new", "w") as file:
        file.write("\n".join([*lines, 'LABEL="ovn_metadata_end"', ""]))
    os.chmod(path + ".new", 0o644)
    os.replace(path + ".new", path)
    if directory == RULES_DIR and changed:
        if os.path.exists("/run/udev/control"):
            announce(changed)
        else:
            warn(f"udev is not running; it will apply {path} when it starts")


# Running at boot and on hotplug. etc/guest/ holds copies, for images that are built with them.

INSTALLED_AT = f"/usr/local/bin/{PROGRAM}"

HOTPLUG_RULE = f"""\
# Read the role tags again when a NIC or disk comes or goes. A rule may not use the network
# or take long, so a service does the work.
ACTION=="add|remove", SUBSYSTEM=="net|block", DEVPATH!="/devices/virtual/*", \\
  ENV{{DEVTYPE}}!="partition", RUN+="/bin/systemctl --no-block restart {PROGRAM}.service"
"""

UNIT = f"""\
[Unit]
Description=Role tags for NICs and disks
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
# The metadata may lag behind a hotplug: Nova caches it for 15 seconds.
ExecStart={INSTALLED_AT} --follow 60
"""


def cloud_config(program: Optional[bytes]) -> str:
    """Return user data that runs the tool at each boot, first installing `program` if given."""

    def block(text: str, depth: int) -> str:
        return "|\n" + textwrap.indent(text, " " * depth)

    text = "#cloud-config\n# bootcmd runs at every boot, before disks are formatted and mounted.\n"
    text += "bootcmd:\n"
    if program:
        gzip = zlib.compressobj(9, wbits=31)
        text += "  - " + block(
            f"base64 -d <<'END' | gunzip > {INSTALLED_AT}.new\n"
            f"{base64.encodebytes(gzip.compress(program) + gzip.flush()).decode()}END\n"
            f"chmod 755 {INSTALLED_AT}.new && mv {INSTALLED_AT}.new {INSTALLED_AT}\n",
            4,
        )
    text += f"  - {INSTALLED_AT} || true\nwrite_files:\n"
    for path, content in [
        ("/etc/udev/rules.d/90-ovn-metadata-hotplug.rules", HOTPLUG_RULE),
        (f"/etc/systemd/system/{PROGRAM}.service", UNIT),
    ]:
        text += f"  - path: {path}\n    content: {block(content, 6)}"
    return text


# The command.


def describe(found: Match) -> Dict[str, Any]:
    entry, device = found.entry, found.device
    names = [udev_name(tag) for tag in entry.tags]
    has_links = device is not None and entry.type == "disk"
    return {
        "type": entry.type,
        "bus": entry.bus,
        "address": entry.address or None,
        "mac" if entry.type == "nic" else "serial": entry.identity or None,
        "tags": list(entry.tags),
        "udev_tags": names,
        "status": "found" if device else found.how,
        "matched_by": found.how if device else None,
        "name": device.name if device else None,
        "devpath": device.devpath if device else None,
        "links": [f"/dev/disk/by-tag/{name}" for name in names if has_links],
    }


def report(output_format: str, source: str, matches: List[Match]) -> None:
    rows = [describe(each) for each in matches if each.entry.tags]
    if output_format == "json":
        print(json.dumps({"format": 1, "source": source, "devices": rows}, indent=2))
    elif not rows:
        print("no device has a tag")
    else:
        for row in (each for each in rows if each["name"]):
            print("{type} {name}: {0} (by {matched_by})".format(" ".join(row["udev_tags"]), **row))
    sys.stdout.flush()
    for entry, _, how in unmet(matches):
        clues = " ".join(filter(None, [entry.identity, entry.bus, entry.address, entry.name]))
        cause = "is not in this guest" if how == "missing" else "cannot be told from another"
        warn(f"the {entry.type} tagged {' '.join(map(udev_name, entry.tags))} {cause}: {clues!a}")


def run_once(args: argparse.Namespace) -> Tuple[str, List[Match]]:
    with contextlib.ExitStack() as stack:
        if not args.dry_run:  # a run with older metadata must not write after one with newer
            os.makedirs(args.rules_dir, exist_ok=True)
            lock = os.open(args.rules_dir, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        was_live = attribute(args.rules_dir, RULES_NAME).startswith(header(True))
        source, document, is_live = read_source(args, was_live)
        entries = parse_entries(document, source)
        devices = [*find_nics(args.sysfs), *find_disks(args.sysfs)]
        matches = match(entries, devices)
        if not args.dry_run:
            apply(args.rules_dir, devices, matches, is_live)
    return source, matches


def run(args: argparse.Namespace) -> int:
    if not os.path.isdir(os.path.join(args.sysfs, "devices")):
        raise BadInput(f"{args.sysfs} is not a sysfs tree: it has no directory named devices")
    deadline = time.monotonic() + args.follow
    while time.monotonic() < deadline:
        with contextlib.suppress(Failure):  # the last pass reports what is still wrong
            run_once(args)
        time.sleep(max(0.0, min(FOLLOW_INTERVAL_S, deadline - time.monotonic())))
    source, matches = run_once(args)
    report(args.format, source, matches)
    return 1 if unmet(matches) else 0


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 86400")
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Exit status: 0 every tag is on a device, 1 one is not or no source answered,\n"
        "2 wrong usage or input.",
    )
    add: Callable[..., object] = parser.add_mutually_exclusive_group().add_argument
    add("--url", help="read only the metadata service, at this URL")
    text = "read only a config drive: a device, image or directory (default: label config-2)"
    add("--config-drive", nargs="?", const="", metavar="PATH", help=text)
    add("--file", help="read this meta_data.json; - is standard input")
    text = "print user data that installs this tool and runs it at boot and on hotplug"
    add("--print-cloud-config", action="store_true", help=text)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="report what is found, and change nothing")
    add("--format", choices=["text", "json"], default="text", help="of the result (default: text)")
    text = "how long to keep trying the metadata service (default: 30)"
    add("--timeout", type=seconds, default=30.0, metavar="S", help=text)
    text = "keep up with the metadata for this long, and report at the end"
    add("--follow", type=seconds, default=0.0, metavar="S", help=text)
    text = "look for devices in this tree; needs --dry-run or --rules-dir (default: /sys)"
    add("--sysfs", type=os.path.realpath, default="/sys", metavar="DIR", help=text)
    text = f"write {RULES_NAME} here and not in {RULES_DIR}, and leave udev alone"
    add("--rules-dir", type=os.path.abspath, default=RULES_DIR, metavar="DIR", help=text)
    return parser


def main(argv: Optional[List[str]] = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.follow and args.file == "-":
        parser.error("--follow cannot read standard input twice")
    if args.sysfs != "/sys" and args.rules_dir == RULES_DIR and not args.dry_run:
        parser.error("--sysfs needs --dry-run or --rules-dir: its rules are not for this machine")
    try:
        if args.print_cloud_config:
            sys.stdout.write(cloud_config(read_file(__file__)))
            return 0
        return run(args)
    except PermissionError as error:
        warn(f"cannot write {error.filename}: {error.strerror}; run as root, or with --dry-run")
        return 1
    except (Failure, OSError) as error:
        warn(str(error))
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
