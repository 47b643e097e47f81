"""Config files as text: their encoding, and the line on which each option is set."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from oslo_config import cfg, iniparser, types

from ovn_metadata.config import selection
from ovn_metadata.errors import InputError

MAX_FILE_BYTES = 4 * 1024 * 1024  # neutron.conf with all its comments has about 100 KiB
INDENTED = "the next line is indented, and so became part of this value; remove its indentation"

# These are flags too, and over a bad value of a flag oslo.config exits without naming the file.
_SWITCHES = ("debug", "use_journal", "use_json", "use_syslog", "watch_log_file")
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Assignment(NamedTuple):
    path: str
    line: int
    section: str  # in lower case, except DEFAULT
    name: str
    text: str  # as typed, quotes included

    def __str__(self) -> str:
        """Without the text, which may be a secret."""
        return f"{self.path}:{self.line}: [{self.section}] {self.name}"


class Parser(cfg.ConfigParser):  # type: ignore[misc]
    """oslo.config's own reads in the locale's encoding, and takes a byte-order mark for text."""

    def parse(self) -> None:
        iniparser.BaseParser.parse(self, lines(self.filename))

    def assignment(self, key: str, value: list[str]) -> None:
        if self.section == "DEFAULT" and key in _SWITCHES:
            if value == [""]:
                return
            try:
                types.Boolean()("\n".join(value))
            except ValueError:
                found = [each for each in _assignments_in(self.filename) if each.name == key]
                place = [each for each in found if each.line <= self.lineno][-1]
                raise InputError(f"{place}: {_mistake(value)}") from None
        super().assignment(key, value)


def _mistake(value: list[str]) -> str:
    return INDENTED if len(value) > 1 else f"{value[0]!r} is neither true nor false"


def lines(path: str) -> list[str]:
    """Return a file's lines. It is UTF-8, UTF-16 or UTF-32; a comment may be anything."""
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: over {MAX_FILE_BYTES} bytes, which is no config file")
    codec = json.detect_encoding(content)
    text = content.decode(codec, "surrogateescape" if codec.startswith("utf-8") else "replace")
    # Files that were joined into one have a mark in the middle.
    found = [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text)]
    for number, line in enumerate(found, 1):
        if _UNDECODED.search(line) and not line.startswith(("#", ";")):
            raise InputError(f"{path}:{number}: not UTF-8 text; save the file as UTF-8")
    return found


def paths(conf: Any) -> list[str]:
    """Return the files that the ConfigOpts `conf` has read."""
    return [str(path) for path in selection.files(selection.read_by(conf))]


def assignments(conf: Any) -> list[Assignment]:
    """Return all that the files of the ConfigOpts `conf` set. Of two, the later wins."""
    return [assignment for path in paths(conf) for assignment in _assignments_in(path)]


def _assignments_in(path: str) -> Iterator[Assignment]:
    section = ""
    for number, line in enumerate(lines(path), 1):
        if header := re.fullmatch(r"\[(.*)\]\s*", line):
            section = header[1] if header[1] == "DEFAULT" else header[1].lower()
        elif found := re.fullmatch(r"([^\s#;][^=:]*)[=:](.*)", line):
            yield Assignment(path, number, section, found[1].strip(), found[2].strip())
