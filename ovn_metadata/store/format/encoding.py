"""Reads an operator's file as text, and writes text back as that file was saved."""

from __future__ import annotations

import codecs
import json
import os
import pwd
import re
import stat

from ovn_metadata.errors import InputError

_NO_WAIT = os.O_NONBLOCK | os.O_NOCTTY


def read_bytes(path: str, max_bytes: int) -> bytes:
    """Return a regular file's content. A pipe or a device is refused, not waited for."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _NO_WAIT)) as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                raise InputError(f"{path}: not a regular file")
            content = file.read(min(status.st_size, max_bytes) + 1)
    except OSError as error:
        raise InputError(unreadable(path, error)) from None
    if len(content) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
    return content


def unreadable(path: str, error: OSError) -> str:
    """Return the message for a file that cannot be opened."""
    if not isinstance(error, PermissionError):
        return f"{path}: {error.strerror}"
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        user = str(os.geteuid())
    return (
        f"{path}: permission denied: user {user} cannot read it; give that user access to "
        "it and to the directories above it"
    )


def text_of(content: bytes, path: str, errors: str = "strict") -> str:
    """Return the text, with no byte-order mark and with line feeds."""
    try:
        text = content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: not {error.encoding.upper()} text; save the file as UTF-8"
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def encode_like(original: bytes, text: str) -> bytes:
    """Return `text` with the encoding, byte-order mark and line ending of `original`."""
    codec = json.detect_encoding(original)
    endings = re.findall(r"\r\n?|\n", original.decode(codec))
    text = text.replace("\n", max(["\n", "\r\n", "\r"], key=endings.count))
    if original.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return f"\ufeff{text}".encode(f"{codec}-be")
    return text.encode(codec)
