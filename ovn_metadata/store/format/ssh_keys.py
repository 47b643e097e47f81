"""SSH public keys in the form of authorized_keys: options, type, base64 and a comment."""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.store.format import encoding

_TYPE = r"(?:ssh|ecdsa|sk)-[\w@.-]{1,60}"
KEY = re.compile(rf"(?<!\S)({_TYPE})[ \t]+(AAAA[A-Za-z0-9+/]*=*)(?!\S)", re.ASCII)
PRIVATE = re.compile("PRIVATE KEY ?----|^PuTTY-User-Key-File", re.M)
# YAML's folding puts keys on one line. Only user@host is sure to be the comment of the one before:
# another word may be an option that restricts the next, or a '#' that disables it.
_FOLD = re.compile(rf"(?<!\S)(AAAA\S+(?: [\w.+-]+@[\w.-]+)?) +(?={_TYPE} AAAA)")
_BLOCK_OR_LINE = re.compile(r"^----[- ]BEGIN (?s:.*?)(?:^----[- ]END .*|\Z)|^[^#\n].*", re.M)


class Listed(NamedTuple):
    """The keys of one text in a file."""

    name: str  # may be empty
    keys: tuple[str, ...]
    line: int


def in_file(content: bytes, path: str) -> tuple[str, ...]:
    """Return the keys of an authorized_keys file, or raise InputError."""
    text = encoding.text_of(content, path, "replace")  # a comment may be in any code page
    if PRIVATE.search(text):
        raise InputError(f"{path}: holds a private key; name the public one, which ends in .pub")
    return _split(text)


def in_yaml(text: str) -> tuple[str, ...]:
    """Return the keys of a value, even those that YAML has folded into one line."""
    lines = (
        line if "#" in line or '"' in line else _FOLD.sub("\\1\n", line)
        for line in re.split("[\r\n]", text)
    )
    return _split("\n".join(lines))


def _split(text: str) -> tuple[str, ...]:
    """Return each key, without comments and empty lines. A certificate in PEM is one key.

    An SSH certificate is left out: sshd ignores it here, and Afterburn would install no key.
    """
    lines = "\n".join(filter(None, map(str.strip, text.split("\n"))))
    return tuple(
        _from_rfc4716(key) if key.startswith("---- BEGIN SSH2") else key
        for key in _BLOCK_OR_LINE.findall(lines)
        if not re.search(r"(?<!\S)\S{1,60}-cert-v01@openssh\.com\s+AAAA", key)
    )


def _from_rfc4716(block: str) -> str:
    """Return a key that PuTTY saved in OpenSSH's form, or as it is if it is damaged."""
    body = "".join(re.findall(r"(?m)^[A-Za-z0-9+/=]+$", block.replace("\\\n", "")))
    with contextlib.suppress(ValueError):
        blob = base64.b64decode(body)
        return checked(f"{blob[4 : 4 + int.from_bytes(blob[:4], 'big')].decode()} {body}") or block
    return block


class PublicKeys(Mapping[str, str]):
    """An instance's keys by name, worked out on use: thousands of instances may share a file."""

    def __init__(self, listed: Iterable[Listed]) -> None:
        self._listed = tuple(listed)

    def __getitem__(self, name: str) -> str:
        return _by_name(self._listed)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_by_name(self._listed))

    def __len__(self) -> int:
        return len(_by_name(self._listed))

    def __bool__(self) -> bool:
        return any(each.keys for each in self._listed)

    def __eq__(self, other: object) -> bool:
        return getattr(other, "_listed", None) == self._listed or super().__eq__(other)

    def items(self) -> ItemsView[str, str]:
        return _by_name(self._listed).items()


@functools.lru_cache(maxsize=4)
def _by_name(listed: tuple[Listed, ...]) -> dict[str, str]:
    return {name: key for name, key, _ in named(listed)}


def named(listed: Sequence[Listed]) -> Iterator[tuple[str, str, int]]:
    """Yield each key's name, its text and its index in `listed`. Of one name, the last wins."""
    last = {each.name or index: index for index, each in enumerate(listed)}
    taken, unnamed, count = set(last), set[str](), 0
    for index in last.values():
        name, keys, _ = listed[index]
        if not name:
            keys = tuple(key for key in dict.fromkeys(keys) if key not in unnamed)
            unnamed.update(keys)
        prefix, first = (f"{name}-", 2) if name else ("key", count)
        free = (each for n in itertools.count(first) if (each := f"{prefix}{n}") not in taken)
        count += len(keys)
        for key, chosen in zip(keys, itertools.chain(filter(None, [name]), free), strict=False):
            taken.add(chosen)
            yield chosen, key, index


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
    is_whole = offset == len(blob) and fields >= (2 if found[1] == "ssh-ed25519" else 3)
    is_typed = blob.startswith(len(found[1]).to_bytes(4, "big") + found[1].encode())
    return f"{found[1]} {found[2]}" if is_whole and is_typed else ""
