"""SSH public keys in the form of authorized_keys: options, type, base64 and a comment."""

from __future__ import annotations

import base64
import re
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.store.format import encoding

_TYPE = r"(?:ssh|ecdsa|sk)-[\w@.-]{1,60}"
KEY = re.compile(rf"(?<!\S)({_TYPE})[ \t]+(AAAA[A-Za-z0-9+/]*=*)(?!\S)", re.ASCII)
# YAML's folding puts keys on one line. Only user@host is sure to be the comment of the one before:
# another word may be an option that restricts the next, or a '#' that disables it.
_FOLD = re.compile(rf"(?<!\S)(AAAA\S+(?: [\w.+-]+@[\w.-]+)?) +(?={_TYPE} AAAA)")
_BLOCK_OR_LINE = re.compile(r"^----[- ]BEGIN (?s:.*?)(?:^----[- ]END .*|\Z)|^[^#\n].*", re.M)


class Listed(NamedTuple):
    """The keys of one text in a file."""

    name: str  # may be empty
    keys: tuple[str, ...]
    line: int


def split(text: str) -> tuple[str, ...]:
    """Return each key, without comments and empty lines. A certificate in PEM is one key."""
    lines = "\n".join(line.strip() for line in re.split("[\r\n]", text) if line.strip())
    return tuple(
        key
        for found in _BLOCK_OR_LINE.findall(lines)
        for key in (
            [found]
            if found.startswith("----") or "#" in found or '"' in found
            else _FOLD.sub("\\1\n", found).split("\n")
        )
    )


def in_file(content: bytes, path: str) -> list[str]:
    text = encoding.text_of(content, path)
    if re.search("PRIVATE KEY ?----|^PuTTY-User-Key-File", text):
        raise InputError(f"{path}: holds a private key; name the public one, which ends in .pub")
    return list(split(text))


def checked(line: str) -> str:
    """Return the type and base64 of the key on a line, or "" if it holds no whole key."""
    if not (found := KEY.search(line)):
        return ""
    try:
        blob = base64.b64decode(found[2], validate=True)
    except ValueError:
        return ""
    fields, offset = 0, 0
    while offset < len(blob):  # each has its length before it (RFC 4251)
        fields, offset = fields + 1, offset + 4 + int.from_bytes(blob[offset : offset + 4], "big")
    # A certificate has numbers among its fields, which have no length.
    least = 2 if found[1] == "ssh-ed25519" else 3
    is_whole = "-cert-" in found[1] or (offset == len(blob) and fields >= least)
    is_typed = blob.startswith(len(found[1]).to_bytes(4, "big") + found[1].encode())
    return f"{found[1]} {found[2]}" if is_whole and is_typed else ""
