"""Finds out which client some user data is for, and what in it that client will not accept."""

from __future__ import annotations

import email
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ovn_metadata.store.format import document, kinds

MAX_CHECKED_BYTES = 2**20  # of more, only the start is looked at
MAX_NESTING = 4  # of gzip, MIME and archives

CLOUD_INIT, CLOUDBASE_INIT, IGNITION, TALOS = "cloud-init", "cloudbase-init", "Ignition", "Talos"

_WINDOWS = rb"#ps1(_sysnative|_x86)?\s|rem\s+cmd\s|(?s:[^#].{0,4096})?<powershell>"
_FOR_CLOUDBASE_INIT = _WINDOWS + rb"|(?s:[^#].{0,4096})?<script>|\s*-----BEGIN CERTIFICATE"
_TALOS = rb"(?ms)(?=.*^(api)?[vV]ersion: *v1alpha1\b).*^(machine|cluster|kind):"
_MISTAKES = [  # by how it starts, in lower case
    (rb"\x1f\x8b", "is a damaged gzip file, or is compressed twice; compress it once"),
    (rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff", "starts with a byte-order mark; save it as plain UTF-8"),
    (rb"#!.*\r\n", "is a script with CRLF, which only cloud-init can start; save it with LF"),
    (rb"\s+#!", "is a script that does not start with '#!'; remove the space before that"),
    (rb"\s*#cloud-config +[\w-]+:", "is all one comment; write '|' above it, not '>'"),
    (rb"\s*#\s+cloud.config\s|\s*#cloud_config", "its first line must be '#cloud-config' exactly"),
    (rb"(#.*\n|\s)*variant: *(fcos|flatcar|openshift)", "is Butane; give what 'butane' prints"),
    (rb"(i2nsb3vklw|iyev|h4si)[a-z0-9+/=\s]*\Z", "is base64; decode it, or write !!binary"),
]
_UNKNOWN = "no client will recognise it; start it with '#cloud-config', or with '#!' if a script"
_READ_WHOLE = ("users", "user", "disable_root", "cloud_final_modules", "enabled")
_SNIFFED = r"text/(plain|x-not-multipart|x-shellscript)|application/.*(gz|gunzip|compress).*|"


class Review(NamedTuple):
    """Which client some data is for, its warnings, and the `_outline` of its cloud-config."""

    client: str = ""  # empty if that cannot be told
    warnings: tuple[str, ...] = ()
    config: Mapping[str, Any] | None = {}  # None if only the guest can tell


def _review_users(packed: bytes) -> Review:
    """Review user data, which may be for any client."""
    content = _unpacked(packed)
    if content.lstrip().startswith(b"{"):
        wrong = ("is gzipped JSON, which Ignition may not unpack; unpack it",)
        client = IGNITION if b'"ignition"' in content else ""  # or a program of the guest's own
        return Review(client, tuple(_ignition(content)) if content is packed else wrong)
    if re.match(_TALOS, packed[:MAX_CHECKED_BYTES]) and not re.match(rb"#!|Content-", content):
        wrong = ("Talos ignores a config that starts with '#cloud-config'; remove that line",)
        return Review(TALOS, wrong if content.startswith(b"#cloud-config") else ())
    found = _for_cloud_init(content, 0)
    if found.warnings == (_UNKNOWN,) and re.match(_FOR_CLOUDBASE_INIT, content):
        return Review(CLOUDBASE_INIT if re.match(_WINDOWS, content) else "")
    return found


def _review_vendors(data: Any) -> Review:
    """Review the content of vendor_data.json, which cloud-init alone reads."""
    if isinstance(data, bool | int | float):
        return Review("", ("cloud-init drops all metadata over a number or a boolean; give text",))
    if isinstance(data := data.get("cloud-init") if isinstance(data, dict) else data, str):
        return _for_cloud_init(data.encode(), 0)
    if isinstance(data, list) and all(isinstance(each, str) for each in data):
        return _parts([("", each.encode()) for each in data], 0)
    wrong = ("cloud-init wants text, alone or under the key 'cloud-init'; write 'cloud-init: |'",)
    return Review("", wrong if data else ())


def _unpacked(content: bytes) -> bytes:
    """Return the start of what gzip packed, or else `content` itself."""
    try:
        return zlib.decompressobj(31).decompress(content, MAX_CHECKED_BYTES + 1) or content
    except zlib.error:
        return content


def _for_cloud_init(content: bytes, depth: int) -> Review:
    if depth > MAX_NESTING:
        return Review(CLOUD_INIT, config=None)
    start = content[:4096].lower()
    for pattern, what in _MISTAKES:
        if re.match(pattern, start):
            return Review("", (what,))
    start = start.lstrip()
    is_mime = start.startswith(b"content-type: multipart") or b"mime-version:" in start
    if not start or start.startswith((b"#!", b"#cloud-boothook")):
        return Review(CLOUD_INIT if start else "")
    if not (is_mime or re.match(rb"#(cloud-config|include|part-handler|# template: jinja)", start)):
        return Review("", (_UNKNOWN,))
    if len(content) > MAX_CHECKED_BYTES or re.match(rb"#(include|part|cloud-config-jsonp)", start):
        return Review(CLOUD_INIT, config=None)
    if start.startswith(b"## template: jinja"):
        return _template(content.lstrip().partition(b"\n")[2], depth)
    if start.startswith(b"#cloud-config"):
        return _yaml(content, start.startswith(b"#cloud-config-archive"), depth)
    return _mime(content, depth)


def _template(body: bytes, depth: int) -> Review:
    """Review a Jinja template with a word in place of each expression."""
    plain = re.sub(rb"(?s)\{%.{0,4096}?%\}\s*|\{#.{0,4096}?#\}\s*", b"", body[:65536])
    if not re.match(rb"(?i)\s*(#(cloud-config|!|cloud-boothook)|\{\{)", plain):
        return Review(CLOUD_INIT, ("a template's second line must be '#cloud-config' or '#!'",))
    if len(body) > len(plain) or re.search(rb"(?m)^ *\{\{", body):  # it may render to any lines
        return Review(CLOUD_INIT, config=None)
    first_line = b"\n" if body.startswith(b"#cloud") else b""  # so that line numbers hold
    return _for_cloud_init(first_line + re.sub(rb"\{\{.{0,999}?\}\}", b"x", body), depth + 1)


def _yaml(content: bytes, is_archive: bool, depth: int) -> Review:
    try:
        data = kinds.json_value(document.parse(content.decode()))
    except UnicodeDecodeError:
        return Review(CLOUD_INIT, ("its cloud-config is not UTF-8 text; save it as UTF-8",))
    except document.Fault as fault:
        return Review(CLOUD_INIT, (f"line {fault.line} of its cloud-config: {fault}",), None)
    if is_archive and isinstance(data, list):
        entries = (each if isinstance(each, dict) else {"content": each} for each in data)
        parts = [(str(e.get("type", "archived")), str(e.get("content")).encode()) for e in entries]
        return _parts(parts, depth)
    if is_archive or not isinstance(data, dict | None):
        shape = "list" if is_archive else "mapping"
        return Review(CLOUD_INIT, (f"its cloud-config is not a {shape}",))
    outline = _outline(data or {})
    wrong = ("its cloud-config has 'network', which cloud-init ignores there; use 'nics'",)
    return Review(CLOUD_INIT, wrong if "network" in outline else (), outline)


def _outline(config: dict[str, Any]) -> dict[str, Any]:
    """Return a cloud-config with little more than a hash of each list's items, to save memory."""
    return {
        key: value if key in _READ_WHOLE else _outline(value) if isinstance(value, dict)
        else [hash(repr(item)) for item in value] if isinstance(value, list) else None
        for key, value in config.items()
    }  # fmt: skip


def _mime(content: bytes, depth: int) -> Review:
    try:
        message = email.message_from_bytes(content)
        leaves = [part for part in message.walk() if part.get_content_maintype() != "multipart"]
    except RecursionError:
        leaves = []
    if not leaves:
        return Review(CLOUD_INIT, ("its MIME has no part; start each with '--' and the boundary",))
    parts: list[Any] = [(part.get_content_type(), part.get_payload(decode=True)) for part in leaves]
    found = _parts(parts, depth, is_merged_its_own_way=b"merge-type:" in content.lower())
    if found.client == CLOUD_INIT and b"mime-version:" not in content[:4096].lower():
        return found._replace(warnings=("cloud-init needs the header 'MIME-Version: 1.0'; add it",))
    return found


def _parts(
    parts: Iterable[tuple[str, bytes | None]], depth: int, is_merged_its_own_way: bool = False
) -> Review:
    """Review the parts of a MIME message or an archive, each with its content type."""
    client, warnings, configs = CLOUD_INIT, [], []
    for number, (type, content) in enumerate(parts, 1):
        content = _unpacked(content or b"")
        if re.match(_FOR_CLOUDBASE_INIT, content):
            client = ""  # one message may serve Linux and Windows
            continue
        if type == "text/cloud-config" or (type == "archived" and content[:1] != b"#"):
            found = _yaml(content, False, depth)
        elif type in ("text/jinja2", "archived") or re.fullmatch(_SNIFFED, type):
            found = _for_cloud_init(content, depth + 1)
        else:
            found = Review(config={} if re.search("shellscript|boothook", type) else None)
        warnings += [f"part {number}: {what}" for what in found.warnings]
        configs.append(found.config)
    merged: dict[str, Any] = {}
    for number, config in enumerate(configs, 1):
        if config is None or is_merged_its_own_way or config.keys() & {"merge_how", "merge_type"}:
            return Review(client, tuple(warnings), None)
        warnings += [
            f"part {number}: its {key!r} replaces an earlier part's; join them, or set merge_how"
            for key in replaced_lists(merged, config)
        ]
        merged.update(config)
    return Review(client, tuple(warnings), merged)


def replaced_lists(loser: Mapping[str, Any], winner: Mapping[str, Any]) -> Iterator[str]:
    """Yield the key of each list that loses items when cloud-init merges two cloud-configs."""
    for key, new in winner.items():
        old = loser.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from (f"{key}.{inner}" for inner in replaced_lists(old, new))
        elif isinstance(old, list) and isinstance(new, list) and new:  # [] clears it on purpose
            yield from [key] if set(map(repr, old)) - set(map(repr, new)) else []


def _ignition(content: bytes) -> Iterator[str]:
    try:
        version = json.loads(content)["ignition"]["version"]
        if not (isinstance(version, str) and re.match(r"\d+\.\d+\.\d+", version)):
            yield 'Ignition wants its version as text in three parts, such as "3.4.0"'
    except json.JSONDecodeError as error:
        yield f"line {error.lineno} of it is not valid JSON, which Ignition needs: {error.msg}"
    except (ValueError, LookupError, TypeError, RecursionError):
        yield 'no client will recognise it; Ignition needs {"ignition": {"version": ...}}'


REVIEWERS = {"user_data": _review_users, "vendor_data": _review_vendors}  # by key
