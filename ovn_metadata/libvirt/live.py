"""What the store and the datapaths need of a domain that libvirt describes now."""

from __future__ import annotations

import json
import textwrap
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from ovn_metadata.errors import InputError
from ovn_metadata.libvirt import domain as domain_xml
from ovn_metadata.model import parse_mac
from ovn_metadata.store.format import document, instance_file
from ovn_metadata.store.format.kinds import Kind
from ovn_metadata.store.instance import Domain

NAMESPACE = "urn:ovn-metadata:instance:1"


class Interface(NamedTuple):
    """The host's side of a domain's NIC."""

    mac: str
    link: str  # its name on the host, while the domain runs
    type: str  # such as network, bridge, direct or user; or the type of its <virtualport>
    source: str  # the bridge or the lower link
    network: str  # libvirt's, if it is on one


def interfaces(root: Element) -> list[Interface]:
    def get(element: Element, path: str, attribute: str) -> str:
        return next((each.get(attribute, "") for each in element.iterfind(path)), "")

    return [
        Interface(
            parse_mac(get(each, "mac", "address")),
            get(each, "target", "dev") if root.get("id") else "",
            get(each, "virtualport[@type='openvswitch']", "type") or each.get("type", ""),
            get(each, "source", "bridge") or get(each, "source", "dev"),
            get(each, "source", "network"),
        )
        for each in root.findall("devices/interface")
    ]


def read(uuid: str, content: bytes) -> tuple[Domain, list[Interface]]:
    """Parse a domain's XML. A fault becomes its `problem`, and its links are still returned."""
    name, is_running, found = uuid, False, []
    try:
        root = domain_xml.root_of(content, f"domain {uuid}")
        name, is_running, found = root.findtext("name", ""), bool(root.get("id")), interfaces(root)
        source = f"domain {name!r}"
        parsed = domain_xml.from_root(root, source)
        nics = tuple(_device(instance_file.NIC, each, source) for each in parsed.nics)
        disks = tuple(_device(instance_file.DISK, each, source) for each in parsed.disks)
        keys = _keys(root, source)
        return Domain(uuid, name, is_running, nics, disks, keys, client=parsed.client), found
    except InputError as error:
        return Domain(uuid, name, is_running, problem=str(error)), found
    except Exception as error:  # one domain must never stop the others from being served
        problem = f"domain {name!r}: its XML cannot be read ({type(error).__name__})"
        return Domain(uuid, name, is_running, problem=problem), found


def _device(kind: Kind, fields: dict[str, Any], source: str) -> Any:
    try:
        node = document.parse(json.dumps(domain_xml.without_empty_values(fields)), is_json=True)
        return kind.read(node, "a device")
    except document.Fault as fault:
        raise InputError(f"{source}: {fault}") from None


def _keys(root: Element, source: str) -> str:
    prefix = "{" + NAMESPACE.removesuffix("1")
    for element in (each for each in root.iterfind("metadata/*") if each.tag.startswith(prefix)):
        if element.tag != f"{{{NAMESPACE}}}instance" or len(element):
            raise InputError(
                f"<metadata> of {source}: expected <instance xmlns='{NAMESPACE}'>, with nothing "
                "but YAML in it; write '<' as '&lt;'"
            )
        return textwrap.dedent(element.text or "").lstrip("\n")
    return ""
