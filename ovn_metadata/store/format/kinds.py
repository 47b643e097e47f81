"""The kinds of value in an instance file: how each is read, and its JSON Schema."""

from __future__ import annotations

import base64
import contextlib
import difflib
import ipaddress
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from configparser import ConfigParser
from typing import Any, NamedTuple

from ovn_metadata.model import is_uuid, parse_mac
from ovn_metadata.store.format import ssh_keys
from ovn_metadata.store.format.document import Fault, Node, quote
from ovn_metadata.store.instance import canonical_id, fold_uuid

MAX_NAME_CHARACTERS = 255
MAX_ITEMS = 1024  # in one list

_SCALAR = ["string", "number", "boolean"]  # to an editor, unquoted text can look like any of these
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_CONTROL = r"\x00-\x1f\x7f-\x9f"
_LINK = rf"[^\s/:{_CONTROL}]{{0,127}}"
_NAME = f"[^{_CONTROL}]{{0,{MAX_NAME_CHARACTERS}}}"
_ONE_LINE = f"one line of at most {MAX_NAME_CHARACTERS} characters, with no control character"


class Kind(NamedTuple):
    """A kind of value: its reader and its JSON Schema."""

    read: Callable[[Node, str], Any]  # takes the value and its key; raises Fault
    schema: dict[str, Any]


def text_of(node: Node, key: str) -> str:
    if not isinstance(node.value, str) or node.style == "binary":
        found = {list: "a list", dict: "a mapping", str: "binary data"}[type(node.value)]
        raise Fault(node.line, f"{key}: expected one piece of text, found {found}")
    return node.value


def scalar(convert: Callable[[str], Any], **schema: Any) -> Kind:
    """Return the kind of what `convert` accepts. Its ValueError completes "TEXT ..."."""

    def read(node: Node, key: str) -> Any:
        text = text_of(node, key).strip()
        try:
            return convert(text)
        except ValueError as error:
            raise Fault(node.line, f"{key}: {quote(text)} {error}") from None

    return Kind(read, {"type": _SCALAR, **schema})


def suggestion(typed: str, valid: Sequence[str]) -> str:
    """Return the nearest of `valid`, or all of them if none is near, as part of a message."""
    word = re.sub(r"[-\s]", "_", typed[:60].strip().lower()).removeprefix("instance_")
    near = (
        difflib.get_close_matches(word, valid, 1, 0.6)
        or [each for each in valid if each in word.split("_")]
        or difflib.get_close_matches(word, valid, 1, 0.5)
    )
    return f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(valid)}"


def matching(regex: str, what: str, fold: Callable[[str], str] = str, **schema: Any) -> Kind:
    """Return the kind of text that matches `regex` after `fold`. Other text "is not `what`"."""

    def convert(text: str) -> str:
        if not re.fullmatch(regex, fold(text)):
            raise ValueError(f"is not {what}")
        return fold(text)

    return scalar(convert, **schema)


def choice(*valid: str) -> Kind:
    words = "|".join(valid)
    any_case = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", words)
    schema = {"examples": list(valid), "pattern": f"^({any_case})$"}
    return matching(words, f"one of {', '.join(valid)}", str.lower, **schema)


def integer(lowest: int, highest: int) -> Kind:
    def convert(text: str) -> int:
        found = re.fullmatch(r"\+?([0-9]{1,10})(\.0+)?", text)
        if not found or not lowest <= int(found[1]) <= highest:
            raise ValueError(f"is not a whole number from {lowest} to {highest}")
        return int(found[1])

    return scalar(
        convert, type=["integer", "string"], minimum=lowest, maximum=highest, pattern="^[0-9]+$"
    )


def items_of(node: Node) -> list[Node]:
    """Return a list's items, but for empty ones. One value stands for a list of one."""
    items = node.value if isinstance(node.value, list) else [node]
    return [item for item in items if item.value != "" or not item.is_null]


def list_of(item: Kind, *, split: bool = False) -> Kind:
    """Return the kind of a list. If `split`, commas and spaces within text separate items too."""

    def read(node: Node, key: str) -> tuple[Any, ...]:
        items = items_of(node)
        if split:
            items = [
                Node(word, each.line, each.start, each.end, "quoted")
                for each in items
                for word in text_of(each, key).replace(",", " ").split(None, MAX_ITEMS)
            ]
        if len(items) > MAX_ITEMS:
            raise Fault(node.line, f"{key}: more than the limit of {MAX_ITEMS} items")
        return tuple(item.read(each, key) for each in items)

    return Kind(read, {"anyOf": [{"type": "array", "items": item.schema}, item.schema]})


def record(
    build: Callable[..., Any],
    keys: Mapping[str, tuple[Kind, str]],
    required: Sequence[str] = (),
) -> Kind:
    """Return the kind of a mapping with fixed keys, each with its kind and its description.

    A key with no value counts as left out. `build` takes the others, and may raise ValueError.
    """

    def read(node: Node, key: str) -> Any:
        if not isinstance(node.value, dict):
            some = ", ".join(list(keys)[:3])
            raise Fault(
                node.line, f"{key}: expected lines of 'key: value', with keys such as {some}"
            )
        values = {}
        for name, value in node.value.items():
            if name not in keys:
                fix = suggestion(name, list(keys))
                raise Fault(value.key_line, f"unknown key {quote(name)} in {key}; {fix}")
            if not value.is_null:
                values[name] = keys[name][0].read(value, name)
        for name in required:
            if name not in values:
                raise Fault(node.line, f"{key}: {name!r} is missing")
        try:
            return build(**values)
        except ValueError as error:
            at_fault = node.value.get(str(error).partition(":")[0], node)
            raise Fault(at_fault.line, str(error)) from None

    properties = {
        name: {
            "description": description,
            **(kind.schema if name in required else {"anyOf": [kind.schema, {"type": "null"}]}),
        }
        for name, (kind, description) in keys.items()
    }
    closed = {"required": list(required), "additionalProperties": False}
    return Kind(read, {"type": "object", "properties": properties, **closed})


def _id(text: str) -> str:
    canonical = canonical_id(text)
    looks_like_uuid = re.match(
        r"[0-9a-fA-F]{8}-[0-9a-fA-F-]*$|\w{7,9}(-\w{3,5}){3}-\w+$", canonical
    )
    if looks_like_uuid and not is_uuid(canonical):
        raise ValueError("is nearly a UUID, which has groups of 8, 4, 4, 4 and 12 hex digits")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", canonical):
        raise ValueError("is neither a UUID nor up to 128 letters, digits, '.', '_' and '-'")
    return canonical


def mac(text: str) -> str:
    if not (parsed := parse_mac(text)):
        raise ValueError("is not a MAC address, such as fa:16:3e:00:00:01")
    return parsed


def _boolean(text: str) -> bool:
    if text.lower() not in ConfigParser.BOOLEAN_STATES:
        raise ValueError("is neither true nor false")
    return ConfigParser.BOOLEAN_STATES[text.lower()]


def _ip(parse: Callable[[str], object], what: str) -> Kind:
    """Return the kind of what a function of `ipaddress` accepts, less a zone such as %eth0."""

    def convert(text: str) -> str:
        if "%" not in text and len(text) < 100:
            with contextlib.suppress(ValueError):
                return str(parse(text))
        raise ValueError(f"is not {what}")

    return scalar(convert)


def _tag(node: Node, key: str) -> str:
    tag = text_of(node, key)
    if not 0 < len(tag) <= MAX_NAME_CHARACTERS:
        raise Fault(node.line, f"{key}: a tag has 1 to {MAX_NAME_CHARACTERS} characters")
    return tag


def _meta(node: Node, key: str) -> dict[str, str]:
    if not isinstance(node.value, dict):
        raise Fault(node.line, f"{key}: expected a mapping, such as {{role: db}}")
    return {name: text_of(value, f"{key} {quote(name)}") for name, value in node.value.items()}


def _public_keys(node: Node, key: str) -> list[ssh_keys.Listed]:
    """Read keys by name, a list of keys, or one text. Any text may hold several keys."""
    keys, names = [], set()
    for item in items_of(node):
        named = item.value.items() if isinstance(item.value, dict) else [(None, item)]
        for name, value in named:
            text = text_of(value, key).strip()
            if value.is_null or not text or ssh_keys.PRIVATE.search(text):
                raise Fault(value.line, f"{key}: {quote(name or 'this')} is not a public key")
            if name is not None and (name in names or not re.fullmatch(f"[^{_CONTROL}]+", name)):
                raise Fault(value.line, f"{key}: each key needs a name of its own, on one line")
            names.add(name)
            keys.append(ssh_keys.Listed(name or "", ssh_keys.in_yaml(text), value.line))
    return keys


def _user_data(node: Node, key: str) -> bytes:
    if not isinstance(node.value, str):
        raise Fault(node.key_line, f"{key}: expected text; write '{key}: |' and indent its lines")
    if node.style != "binary":
        return node.value.encode()
    try:
        return base64.b64decode("".join(node.value.split()), validate=True)
    except ValueError:
        raise Fault(node.line, f"{key}: !!binary must be followed by base64") from None


def json_value(node: Node, key: str = "") -> Any:
    """Read free-form data. Text becomes a number only if that loses nothing that was typed."""
    value = node.value
    if isinstance(value, dict):
        return {name: json_value(each) for name, each in value.items()}
    if isinstance(value, list):
        return [json_value(each) for each in value]
    if node.style not in ("plain", "json"):
        return value
    if node.is_null:
        return None
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _JSON_NUMBER.fullmatch(value):
        number = json.loads(value)
        if math.isfinite(number) and (node.style == "json" or str(number) == value):
            return number
    return value


NAME = matching(_NAME, _ONE_LINE, maxLength=MAX_NAME_CHARACTERS)
ID = scalar(_id, minLength=1, maxLength=128)
PROJECT = matching("[ -~]{0,255}", "one line of ASCII, which its HTTP header needs", fold_uuid)
PORT = matching(_NAME, _ONE_LINE, fold_uuid, maxLength=MAX_NAME_CHARACTERS)
MAC = scalar(mac, pattern="^[0-9A-Fa-f:.-]{11,17}$")
LINK = matching(_LINK, "the name of a network interface")
TAP = matching(
    f"(?!vnet[0-9]+$){_LINK}",
    "an interface's own name: libvirt hands out vnetN again; leave it out",
)
GUEST_LINK = matching(
    r"(?!\.\.?$)[A-Za-z0-9_.-]{0,15}", "an interface's name: up to 15 letters, digits and ._-"
)
SEARCH_DOMAIN = matching(
    r"(?!.{254})[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*",
    "a DNS domain in ASCII, such as example.org",
    lambda text: text.lower().removesuffix("."),
)
UUID = matching(_UUID, "a UUID; give what 'virsh domuuid' prints", canonical_id)
PATH = matching(f"[^{_CONTROL}]*", "one line with no control character")
BOOLEAN = scalar(_boolean)
IP = _ip(ipaddress.ip_address, "an IP address")
ADDRESS = _ip(
    lambda text: ipaddress.ip_interface(text) if "/" in text else ipaddress.ip_address(text),
    "an address such as 10.0.0.11/24",
)
DESTINATION = _ip(
    lambda text: text if text == "default" else ipaddress.ip_network(text),
    "'default' or a network such as 10.1.0.0/16, with no host bits set",
)
TAG = Kind(_tag, {"type": _SCALAR, "minLength": 1, "maxLength": MAX_NAME_CHARACTERS})
META = Kind(_meta, {"type": "object", "additionalProperties": {"type": [*_SCALAR, "null"]}})
PUBLIC_KEYS = Kind(
    _public_keys,
    {"type": ["object", "array", "string"], "additionalProperties": {"type": "string"}},
)
USER_DATA = Kind(_user_data, {"type": _SCALAR})
JSON = Kind(json_value, {})
