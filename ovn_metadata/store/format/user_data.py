"""Whether cloud-init, Ignition or cloudbase-init will make sense of some user data."""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

import yaml

from ovn_metadata.store.format import document

MAX_CHECKED_BYTES = 2**20  # of more, only the start is looked at

_CLOUD_INIT = re.compile(  # in lower case
    rb"\s*(#(!|include|cloud-config|cloud-boothook|part-handler)|## *template: *jinja"
    rb"|content-type: *multipart)|(?s:.*)mime-version:"
)
_CLOUDBASE_INIT = re.compile(  # as typed
    rb"#ps1(_sysnative|_x86)?\s|rem\s+cmd\s|\s*-----BEGIN CERTIFICATE|(?s:.*)<(script|powershell)>"
)
_MISTAKES = [  # by how it starts, in lower case
    (rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff", "starts with a byte-order mark; save it as plain UTF-8"),
    (rb"#!.*\r\n", "is a script with CRLF line endings, which Linux cannot start; save it with LF"),
    (rb"\s+#!", "is a script that does not start with '#!'; remove the space before that"),
    (rb"\s*#cloud-config +[\w-]+:", "is all one comment; write '|' above it, not '>'"),
    (rb"\s*#\s+cloud.config\s|\s*#cloud_config", "its first line must be '#cloud-config' exactly"),
    (rb"(#.*\n|\s)*variant: *(fcos|flatcar|openshift)", "is Butane; give what 'butane' prints"),
    (rb"(i2nsb3vklw|iyev|h4si)[a-z0-9+/=\s]*\Z", "is base64; decode it, or write !!binary"),
]


@functools.lru_cache(maxsize=16)  # thousands of instances may have the same
def warnings(content: bytes, *, is_vendors: bool = False) -> tuple[str, ...]:
    """Of the three, cloud-init alone reads vendor data."""
    if is_packed := content.startswith(b"\x1f\x8b"):
        try:
            content = zlib.decompressobj(31).decompress(content, MAX_CHECKED_BYTES + 1)
        except zlib.error:
            return ("is a damaged gzip file; compress it again",)
    start, is_small = content[:4096].lower(), len(content) <= MAX_CHECKED_BYTES
    for pattern, what in _MISTAKES:
        if re.match(pattern, start):
            return (what,)
    if re.match(rb"\s*#cloud-config\s", start):
        return tuple(_cloud_config(content)) if is_small else ()
    if start.lstrip().startswith(b"{") and not is_vendors:
        if is_packed:
            return ("is gzipped JSON, which Ignition may not unpack; give it as it is",)
        return tuple(_ignition(content)) if is_small else ()
    if not content or _CLOUD_INIT.match(start):
        return ()
    if not is_vendors and _CLOUDBASE_INIT.match(content[:4096]):
        return ()
    return ("no client will recognise it; start it with '#cloud-config', or with '#!' if a script",)


def _cloud_config(content: bytes) -> Iterator[str]:
    """Look at the parser's events, so that nothing is expanded or built."""
    depth = children = 0
    anchors = set()
    events: Iterator[Any] = yaml.parse(content, document.LOADER)
    try:
        for event in events:
            where = f"line {event.start_mark.line + 1} of its cloud-config"
            if isinstance(event, yaml.DocumentStartEvent) and children:
                yield f"{where} starts a second YAML document, so all is ignored; remove '---'"
            if isinstance(event, yaml.AliasEvent) and event.anchor not in anchors:
                yield f"{where} is not valid YAML; put quotes around text that starts with '*'"
            if isinstance(event, yaml.NodeEvent):
                anchors.add(event.anchor)
                value = getattr(event, "value", None)
                if not depth and not isinstance(event, yaml.MappingStartEvent) and value != "":
                    yield "its cloud-config is not a mapping; write lines of 'key: value'"
                    return
                if depth == 1 and not children % 2 and value == "network":
                    yield f"{where} has 'network', which cloud-init ignores there; use 'nics'"
                children += depth == 1
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > document.MAX_DEPTH:
                return
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        yield f"line {line} of its cloud-config is not valid YAML: {error.problem}"
    except yaml.YAMLError:
        yield "its cloud-config is not UTF-8 text, or holds a control character; save it as UTF-8"


def _ignition(content: bytes) -> Iterator[str]:
    try:
        version = json.loads(content)["ignition"]["version"]
        if not (isinstance(version, str) and re.match(r"\d+\.\d+\.\d+", version)):
            yield 'Ignition wants its version as text in three parts, such as "3.4.0"'
    except json.JSONDecodeError as error:
        yield f"line {error.lineno} of it is not valid JSON, which Ignition needs: {error.msg}"
    except (ValueError, LookupError, TypeError, RecursionError):
        yield 'no client will recognise it; Ignition needs {"ignition": {"version": ...}}'
