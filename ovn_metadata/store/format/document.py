"""YAML or JSON text as a tree in which each value knows its place, and is still the text typed.

The tree is built from the parser's events, so the limits apply before anything is expanded and
YAML never gets to take `1:0:2:0` for a number or `no` for a boolean.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_VALUES = 100_000  # this and the next count an alias as all that it stands for
MAX_CHARACTERS = 8 * 2**20

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_LARGE = f"over the limit of {MAX_VALUES} values or {MAX_CHARACTERS} characters, aliases too"
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_JSON_TOKEN = re.compile(
    r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"?|'[^'\n]*'|//.*|#.*|/\*[\s\S]*?(?:\*/|\Z)"""
)
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")
_LEADING_COLON = re.compile(r"(?<=[\s\[,]):(?=:[0-9A-Fa-f/])")
_HIDDEN_COLON = "\ufdd0"  # Unicode reserves it for a program's own use


class Fault(Exception):
    """Something is wrong on a line. The message never quotes what could be a secret."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(slots=True, eq=False)
class Node:
    """A value, and where it stands in the text."""

    value: str | list[Node] | dict[str, Node]
    line: int
    start: int  # offsets into the text; of an alias, those of the alias itself
    end: int
    # A scalar is plain, json (unquoted, in a JSON file), quoted, block or binary.
    # A collection is flow or block.
    style: str
    key: Node | None = None  # in a mapping; None if the entry came from a merge
    alias: bool = False

    @property
    def key_line(self) -> int:
        return (self.key or self).line

    @property
    def is_null(self) -> bool:
        return self.style in ("plain", "json") and self.value in ("", "~", "null", "Null", "NULL")


def quote(text: str) -> str:
    """Return the start of `text`, quoted for one line of a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def parse(text: str, *, is_json: bool = False) -> Node:
    """Return the tree of the one document in `text`; if there is none, a null."""
    if is_json:
        masked = _JSON_TOKEN.sub(_mask_json, text, count=2 * MAX_VALUES)  # more is refused anyway
        masked = masked.replace("\t", " ")
        if masked.lstrip().startswith(("{", "[")):
            return _Builder(text, masked, is_json=True).build()
    # libyaml takes the start of `::/0` for punctuation when it stands within brackets.
    masked = text if _HIDDEN_COLON in text else _LEADING_COLON.sub(_HIDDEN_COLON, text)
    return _Builder(text, masked).build()


def _mask_json(token: re.Match[str]) -> str:
    """Hide what YAML reads otherwise than JSON does, leaving every offset and line as it was."""
    text = token[0]
    if text[0] == "'":
        return text
    if text[0] == '"':
        if len(text) < 2 or text[-1] != '"':
            raise Fault(
                token.string.count("\n", 0, token.start()) + 1,
                "a quotation mark is not closed; write a line break in JSON as \\n",
            )
        return '"' + "x" * (len(text) - 2) + '"'
    return "\n".join(" " * len(line) for line in text.split("\n"))


class _Builder:
    """Builds the tree from `masked`, which is `text` with what would mislead YAML hidden."""

    def __init__(self, text: str, masked: str, *, is_json: bool = False) -> None:
        self._text, self._masked, self._is_json = text, masked, is_json
        self._has_hidden_colons = not is_json and masked != text
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def build(self) -> Node:
        try:
            self._events = yaml.parse(self._masked, _LOADER)
            roots = (
                self._node(next(self._events), 0)
                for event in self._events
                if isinstance(event, yaml.DocumentStartEvent)
            )
            filled = (root for root in roots if not root.is_null)
            first, second = next(filled, None), next(filled, None)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_fault(error) from None
        except yaml.reader.ReaderError as error:
            line = self._text.count("\n", 0, self._text.find(character := chr(error.character)))
            raise Fault(line + 1, f"holds the control character {character!r}") from None
        if second is not None:
            raise Fault(second.line, "starts a second document, and a file holds one")
        return first or Node("", 1, 0, 0, "plain")

    def _syntax_fault(self, error: Any) -> Fault:
        lines = self._text.rstrip("\n").split("\n")
        line = min(error.problem_mark.line + 1, len(lines))
        if "nesting depth" in error.problem:  # the parser looks ahead, and may get there first
            return Fault(line, _TOO_DEEP)
        message = f"not valid {'JSON' if self._is_json else 'YAML'}: {error.problem}"
        if error.context and error.context_mark and error.context_mark.line + 1 < line:
            message += f" {error.context} that starts on line {error.context_mark.line + 1}"
        if not self._is_json and lines[line - 1].lstrip(" ").startswith("\t"):
            message += "; indent with spaces, not tabs"
        elif odd := [n for n in (line, line - 1) if n and _ODD_SPACE.search(lines[n - 1])]:
            message += f"; line {odd[0]} has a no-break or other special space, so type it again"
        elif "cannot start any token" in error.problem:
            character = self._text[error.problem_mark.index]
            message += f", {character!r}; remove it, or put quotes around the value"
        elif "mapping values" in error.problem:
            message += "; check the indentation, and put quotes around text that holds ': '"
        return Fault(line, message)

    def _node(self, event: Any, depth: int) -> Node:
        mark = event.start_mark
        node = Node("", mark.line + 1, mark.index, event.end_mark.index, "plain")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), node, depth)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:") and event.tag != "!":
            raise Fault(node.line, "a value starts with '!', which is a YAML tag; quote it")
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = depth
        if isinstance(event, yaml.ScalarEvent):
            self._scalar(event, node)
            self._count(node, 1, len(node.value), depth)
        else:
            self._count(node, 1, 0, depth + 1)
            self._collection(event, node, depth + 1)
        if event.anchor:
            size = self._values - values, self._characters - characters, self._deepest - depth
            self._anchors[event.anchor] = node, *size
        self._deepest = max(deepest, self._deepest)
        return node

    def _count(self, node: Node, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise Fault(node.line, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise Fault(node.line, _TOO_LARGE)

    def _alias(self, name: str, place: Node, depth: int) -> Node:
        if name not in self._anchors:
            raise Fault(place.line, "an alias names no anchor; quote text that starts with '*'")
        target, values, characters, height = self._anchors[name]
        self._count(place, values, characters, depth + height)
        place.value, place.style, place.alias = target.value, target.style, True
        return place

    def _scalar(self, event: Any, node: Node) -> None:
        node.value = event.value
        if event.tag and event.tag.endswith(":binary"):
            node.style = "binary"
        elif event.style in ("|", ">"):
            node.style = "block"
        elif event.style or (event.tag and event.tag.endswith(":str")):
            node.style = "quoted"
        elif self._is_json:
            node.style = "json"
        if self._is_json and event.style == '"':
            node.value = self._json_string(node)
        elif self._has_hidden_colons:
            node.value = event.value.replace(_HIDDEN_COLON, ":")

    def _json_string(self, node: Node) -> str:
        try:
            value: str = json.loads(self._text[node.start : node.end], strict=False)
            value.encode()  # half a surrogate pair
        except ValueError:
            raise Fault(node.line, "not valid JSON: a string holds a wrong \\ escape") from None
        return value

    def _collection(self, event: Any, node: Node, depth: int) -> None:
        children = []
        while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(inner, depth))
        node.style = "flow" if event.flow_style else "block"
        # A block's end event lies after the comments that follow it, which are not part of it.
        last: Any = inner
        node.end = last.end_mark.index if event.flow_style else children[-1].end
        node.value = children if isinstance(event, yaml.SequenceStartEvent) else _mapping(children)


def _mapping(children: list[Node]) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise Fault(key.line, "a key must be text; quote a value that starts with '{' or '['")
        if first := entries.get(key.value):
            what = f"key {quote(key.value)} is repeated (first on line {first.key_line})"
            raise Fault(key.line, f"{what}; keep one")
        value.key = key
        entries[key.value] = value
    merge = entries.get("<<")
    if merge and merge.key and merge.key.style == "plain":
        del entries["<<"]
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise Fault(merge.line, "'<<' merges mappings only")
            for name, value in source.value.items():
                copy = replace(value, start=merge.key.start, end=merge.end, key=None, alias=True)
                entries.setdefault(name, copy)
    return entries
