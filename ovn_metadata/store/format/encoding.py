"""Reads an operator's file as text, and remembers how to write it back the same way."""

from __future__ import annotations

import codecs
import os
import pwd
import stat
from typing import NamedTuple

from ovn_metadata.errors import InputError

# Looked up now, because the proxy may be unable to import a codec once it has given up root.
# UTF-32 goes first: its little-endian mark starts like that of UTF-16.
_CODECS = [
    codecs.lookup(name) for name in ["utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"]
]
_BOM = "\ufeff"
_BOMS = [(codec.encode(_BOM)[0], codec) for codec in _CODECS]
_CODEC_BY_ZEROS: dict[tuple[int, ...], codecs.CodecInfo] = dict(
    zip([(0, 1, 1, 1), (1, 1, 1, 0), (0, 1, 0, 1), (1, 0, 1, 0)], _CODECS, strict=False)
)


class Encoding(NamedTuple):
    codec: str = "utf-8"
    bom: str = ""
    newline: str = "\n"

    def encode(self, text: str) -> bytes:
        return (self.bom + text.replace("\n", self.newline)).encode(self.codec)


def read_bytes(path: str, max_bytes: int) -> bytes:
    """Return a regular file's content. A pipe or a device is refused, not waited for."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{path}: not a regular file")
            with open(descriptor, "rb", closefd=False) as file:
                content = file.read(min(status.st_size, max_bytes) + 1)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InputError(unreadable(path, error)) from None
    if len(content) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
    return content


def unreadable(path: str, error: OSError) -> str:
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


def decode(content: bytes, path: str) -> tuple[str, Encoding]:
    """Return the text, with no byte-order mark and with line feeds, and how it was stored."""
    codec = next(
        (codec for bom, codec in _BOMS if content.startswith(bom)), None
    ) or _CODEC_BY_ZEROS.get(tuple(int(not byte) for byte in content[:4]), _CODECS[-1])
    try:
        text = codec.decode(content)[0]
    except UnicodeDecodeError as error:
        line = codec.decode(content[: error.start], "replace")[0].count("\n") + 1
        raise InputError(
            f"{path}:{line}: not {codec.name.upper()} text; save the file as UTF-8"
        ) from None
    newline = max(["\n", "\r\n", "\r"], key=lambda ending: _count(text, ending))
    stored = Encoding(codec.name, _BOM if text.startswith(_BOM) else "", newline)
    return text.lstrip(_BOM).replace("\r\n", "\n").replace("\r", "\n"), stored


def _count(text: str, ending: str) -> int:
    return text.count(ending) - (0 if ending == "\r\n" else text.count("\r\n"))
