"""Values as YAML text that any reader takes for what they are."""

from __future__ import annotations

import json
import re
from typing import Any

import yaml

from ovn_metadata.model import is_uuid

_PLAIN = re.compile(r"[A-Za-z/]([\w./:@+-]*\w)?", re.ASCII)
_RESERVED = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


def flow(value: Any) -> str:
    """Return `value` on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if is_uuid(value) or (_PLAIN.fullmatch(value) and value.lower() not in _RESERVED):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**30).rstrip("\n")


def is_table(value: Any) -> bool:
    """Return whether `value` is a list of mappings, which reads best with lines of its own."""
    return isinstance(value, list) and any(isinstance(each, dict) and each for each in value)


def entries(mapping: dict[str, Any]) -> list[str]:
    """Return the lines of a block mapping."""
    lines = []
    for key, value in mapping.items():
        if is_table(value) or (isinstance(value, list) and len(flow(value)) > 80):
            lines += [f"{flow(key)}:", *(f"  {line}" for each in value for line in item(each))]
        elif isinstance(value, bytes):
            lines += _block(key, value)
        else:
            lines.append(f"{flow(key)}: {flow(value)}")
    return lines


def _block(key: str, content: bytes) -> list[str]:
    """Return bytes as lines of text if YAML can hold them so, and else as escapes or base64."""
    try:
        value: str | bytes = content.decode()
    except UnicodeDecodeError:
        value = content
    dumped = yaml.safe_dump(value, default_style="|", allow_unicode=b"\xc2\x85" not in content)
    return f"{key}: {dumped}".removesuffix("\n").removesuffix("\n...").split("\n")


def item(value: Any, *, one_line: bool = False) -> list[str]:
    """Return the lines of one item of a block list."""
    first, *rest = entries(value) if is_table([value]) and not one_line else [flow(value)]
    return [f"- {first}", *(f"  {line}" for line in rest)]
