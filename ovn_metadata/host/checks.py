"""What an entry point accepts. Each function returns its argument, or raises HostError."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable

from ovn_metadata import model
from ovn_metadata.errors import HostError
from ovn_metadata.host.kernel import netns


def _check(what: str, is_valid: Callable[[str], object]) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            if isinstance(text, str) and is_valid(text):
                return text
        except ValueError:
            pass
        raise HostError(f"{text!r} is not {what}")

    return check


def number(value: int, lowest: int, highest: int) -> int:
    if type(value) is not int or not lowest <= value <= highest:
        raise HostError(f"{value!r} is not a number from {lowest} to {highest}")
    return value


uuid = _check("a UUID", model.is_uuid)
mac = _check("a MAC address", model.is_mac)
ip = _check("an IP address", lambda text: "%" not in text and ipaddress.ip_address(text))
ipv4 = _check("an IPv4 address", ipaddress.IPv4Address)
cidr = _check(
    "an address with a prefix length",
    lambda text: "/" in text and "%" not in text and ipaddress.ip_interface(text),
)
namespace = _check("one of our namespaces", netns.is_ours)
bridge = _check("a bridge's name", re.compile(r"\w[\w.+-]{0,63}", re.ASCII).fullmatch)
digest = _check("a digest", re.compile(r"[0-9a-f]{16}").fullmatch)
