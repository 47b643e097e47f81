"""Assembles the classic BPF programs that tell metadata frames from all others.

Classic BPF is the one tc classifier that can step over VLAN tags and drop a frame with no further
kernel module, and it needs no compiler.
"""

from __future__ import annotations

import ipaddress
import struct
from typing import NamedTuple

from ovn_metadata.dhcp.server import CLIENT_PORT, SERVER_PORT
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6

# Linux strips any number of priority tags, so a frame with more than we look behind is dropped.
MAX_TAGS = 8

_LOAD_WORD, _LOAD_HALF, _LOAD_BYTE = 0x40, 0x48, 0x50  # at X + k
_LOAD_ABSOLUTE, _SET_X, _ADD, _A_TO_X, _X_TO_A = 0x20, 0x01, 0x04, 0x07, 0x87
_IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _GO, _RETURN = 0x15, 0x25, 0x45, 0x05, 0x06
_HEADER_LENGTH_TO_X, _HAS_TAG = 0xB1, 0xFFFFF030  # of IPv4; SKF_AD_VLAN_TAG_PRESENT
_PACKET_TYPE, _OTHER_HOST = 0xFFFFF004, 3  # SKF_AD_OFF + SKF_AD_PKTTYPE, PACKET_OTHERHOST
_MATCH = _CONTINUE = 0xFFFFFFFF
_NO_MATCH, _DROP = 0, 2

_IPV4, _ARP, _IPV6, _MAX_LENGTH_FIELD = 0x0800, 0x0806, 0x86DD, 1500
_UDP, _ICMPV6, _SOLICITATION, _ADVERTISEMENT = 17, 58, 135, 136
_METADATA_IPV4 = ipaddress.ip_address(METADATA_IPV4).packed
_METADATA_IPV6 = ipaddress.ip_address(METADATA_IPV6).packed

# Offsets in an untagged frame. X holds the length of the tags.
_TYPE, _SNAP, _IPV4_HEADER, _IPV4_FRAGMENT, _IPV4_PROTOCOL = 12, 14, 14, 20, 23
_IPV4_SOURCE, _IPV4_DESTINATION, _ARP_SENDER, _ARP_TARGET = 26, 30, 28, 38
_IPV6_NEXT, _IPV6_SOURCE, _IPV6_DESTINATION, _ICMPV6_TYPE, _ND_TARGET = 20, 22, 38, 54, 62


class _Step(NamedTuple):
    code: int
    operand: int = 0
    then: str = ""  # labels; none means the next step
    otherwise: str = ""


_Listing = list[_Step | str]


def _assemble(*listing: _Step | str) -> bytes:
    """Resolve each jump to the nearest label of that name below it."""
    labels: dict[str, int] = {}
    backwards: list[tuple[int, int, int, int]] = []
    for step in reversed(listing):
        if isinstance(step, str):
            labels[step] = len(backwards)
            continue
        then, otherwise = (
            len(backwards) - labels[label] if label else 0 for label in (step.then, step.otherwise)
        )
        backwards.append(
            (_GO, 0, 0, then) if step.code == _GO else (step.code, then, otherwise, step.operand)
        )
    return b"".join(struct.pack("=HBBI", *step) for step in reversed(backwards))


def _unless(load: int, offset: int, value: int, label: str) -> _Listing:
    """Go to `label` unless the frame has this value."""
    return [_Step(load, offset), _Step(_IF_EQUAL, value, otherwise=label)]


def _if_address(offset: int, address: bytes, then: str) -> _Listing:
    listing: _Listing = []
    for number, (word,) in enumerate(struct.iter_unpack("!I", address)):
        listing += _unless(_LOAD_WORD, offset + 4 * number, word, "differs")
    return [*listing, _Step(_GO, then=then), "differs"]


def _step_over_tag() -> _Listing:
    """Add the length of one VLAN tag or SNAP header to X, or go to `untagged`."""
    add_four = [_Step(_X_TO_A), _Step(_ADD, 4), _Step(_A_TO_X)]
    return [
        _Step(_LOAD_HALF, _TYPE),
        *(_Step(_IF_EQUAL, tag, then="vlan") for tag in (0x8100, 0x88A8, 0x9100)),
        _Step(_IF_GREATER, _MAX_LENGTH_FIELD, then="untagged"),
        *_unless(_LOAD_HALF, _SNAP, 0xAAAA, "untagged"),
        *add_four,
        "vlan",
        *add_four,
    ]


def _search(*, from_metadata_too: bool) -> _Listing:
    """Go to `metadata` if the frame is for a metadata address, and else to `other`."""

    def either(destination: int, source: int, address: bytes) -> _Listing:
        return [
            *_if_address(destination, address, "metadata"),
            *(_if_address(source, address, "metadata") if from_metadata_too else []),
        ]

    return [
        _Step(_LOAD_HALF, _TYPE),
        _Step(_IF_EQUAL, _IPV6, then="ipv6"),
        _Step(_IF_EQUAL, _ARP, then="arp"),
        _Step(_IF_EQUAL, _IPV4, otherwise="other"),
        *either(_IPV4_DESTINATION, _IPV4_SOURCE, _METADATA_IPV4),
        _Step(_GO, then="other"),
        "arp",
        *either(_ARP_TARGET, _ARP_SENDER, _METADATA_IPV4),
        _Step(_GO, then="other"),
        "ipv6",
        *either(_IPV6_DESTINATION, _IPV6_SOURCE, _METADATA_IPV6),
        *_unless(_LOAD_BYTE, _IPV6_NEXT, _ICMPV6, "other"),
        _Step(_LOAD_BYTE, _ICMPV6_TYPE),
        _Step(_IF_EQUAL, _SOLICITATION, then="discovery"),
        _Step(_IF_EQUAL, _ADVERTISEMENT, otherwise="other"),
        "discovery",
        *_if_address(_ND_TARGET, _METADATA_IPV6, "metadata"),
    ]


def _guard(*exception: _Step) -> bytes:
    return _assemble(
        *exception,
        _Step(_SET_X, 0),
        *(step for _ in range(MAX_TAGS + 1) for step in _step_over_tag()),
        _Step(_RETURN, _DROP),
        "untagged",
        *_search(from_metadata_too=True),
        "other",
        _Step(_RETURN, _CONTINUE),
        "metadata",
        _Step(_RETURN, _DROP),
    )


def _select(*more: _Step | str) -> bytes:
    return _assemble(
        _Step(_SET_X, 0),
        *_search(from_metadata_too=False),
        "other",
        *more,
        _Step(_RETURN, _NO_MATCH),
        "metadata",
        _Step(_RETURN, _MATCH),
    )


# These select frames for an action. A guest's VLANs, and a DHCP server in it, are not touched.
EVERYTHING = _assemble(_Step(_RETURN, _MATCH))
REQUESTS = _select()
REQUESTS_AND_DHCP = _select(
    *_unless(_LOAD_ABSOLUTE, _HAS_TAG, 0, "no"),
    *_unless(_LOAD_HALF, _TYPE, _IPV4, "no"),
    *_unless(_LOAD_BYTE, _IPV4_PROTOCOL, _UDP, "no"),
    _Step(_LOAD_HALF, _IPV4_FRAGMENT),
    _Step(_IF_ANY_BIT, 0x1FFF, then="no"),  # only the first fragment has the ports
    _Step(_HEADER_LENGTH_TO_X, _IPV4_HEADER),
    _Step(_LOAD_WORD, _IPV4_HEADER),
    _Step(_IF_EQUAL, CLIENT_PORT << 16 | SERVER_PORT, then="metadata"),
    "no",
)

# These two give a verdict: they drop what is to, from or about a metadata address.
DROP_METADATA = _guard()
# The macvlan driver marks all that it delivers as for this host, broadcast or multicast. Only a
# frame that tc redirected to the link is still "for another host", and no sender can choose that.
DROP_METADATA_UNLESS_REDIRECTED = _guard(
    _Step(_LOAD_ABSOLUTE, _PACKET_TYPE), _Step(_IF_EQUAL, _OTHER_HOST, then="other")
)
