"""Changes values in the text of a document, and leaves every other character where it is.

This editor is our own because YAML libraries load and dump: even a round-trip one such as
ruamel.yaml re-indents the operator's lines, drops the comment above an item when it removes the
item before, and takes no JSON with comments. Each change here is a splice, after which the text
is parsed again and must say exactly what was meant.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

from ovn_metadata.errors import InputError
from ovn_metadata.store.editing import rendering
from ovn_metadata.store.format import document, instance_file
from ovn_metadata.store.format.document import Fault, Node

Place = tuple[str | int, ...]  # keys and indexes, from the root

_COMMENT = re.compile(r"#.*|//.*|/\*[\s\S]*?\*/")
_GAP = re.compile(rf"(?:\s|{_COMMENT.pattern})*")


def node_of(value: Any) -> Node:
    """Return `value` as if it had been read from a file."""
    return _items(document.parse(json.dumps([value]), is_json=True))[0]


def data_of(node: Node) -> Any:
    """Return a node's data, in which every scalar is text or None."""
    if isinstance(node.value, dict):
        return {key: data_of(each) for key, each in node.value.items()}
    if isinstance(node.value, list):
        return [data_of(each) for each in node.value]
    return None if node.is_null else node.value


def _items(node: Node) -> list[Node]:
    """Return a list's items, or a mapping's values."""
    found = node.value.values() if isinstance(node.value, dict) else node.value
    return [each for each in found if isinstance(each, Node)]


def _children(node: Node) -> list[tuple[int, int]]:
    """Return where each item, or each key with its value, starts and ends in the text."""
    return sorted({((each.key or each).start, each.end) for each in _items(node)})


def _scalars(node: Node) -> Iterator[Node]:
    yield from filter(None, [node.key])
    if node.alias or isinstance(node.value, str):
        yield node
    else:
        yield from (each for item in _items(node) for each in _scalars(item))


class Draft:
    """The text of a document that is being changed.

    A method raises InputError if its change cannot be made alone; the draft is then of no use.
    """

    def __init__(self, text: str, path: str) -> None:
        self.text, self.path, self._is_json = text, path, instance_file.is_json(path)
        self._root = document.parse(text, is_json=self._is_json)
        self.data = data_of(self._root)
        is_quoted = any(text[start] == '"' for start, _ in _children(self._root))
        self._as_json = self._root.style == "flow" and is_quoted

    def at(self, place: Place) -> Any:
        """Return the data at `place`, as `data_of` gives it."""
        return functools.reduce(lambda data, step: data[step], place, self.data)

    def put(self, place: Place, key: str, value: Any) -> None:
        """Like `set`, but "" removes the key, and a value that it has already changes nothing."""
        if value == "" and key in self.at(place):
            self.remove((*place, key))
        elif value not in ("", self.at(place).get(key)):
            self.set(place, key, value)

    def set(self, place: Place, key: str, value: Any) -> None:
        """Give `key` a value in the mapping at `place`."""
        mapping, typed = self._own(place), self.at(place).get(key)
        old = self._node((*place, key)) if key in self.at(place) else None
        if old and isinstance(typed, list) and isinstance(value, list) and not old.alias:
            kept = [item for item in typed if item in value]
            if kept and kept == value[: len(kept)]:
                # Item by item, so that the list keeps its layout, and each item its comment.
                for index in reversed([at for at, item in enumerate(typed) if item not in value]):
                    self.remove((*place, key, index))
                for item in value[len(kept) :]:
                    self.append(place, key, item)
                return
        self.at(place)[key] = data_of(node_of(value))
        if not old or not old.key:
            self._add_entry(mapping, key, value)
        elif mapping.style == "block" and rendering.is_table(value):
            lines = rendering.entries({key: value})[1:]
            self._add_lines(old.end, " " * len(self._before(old.key.start)), lines)
            self._splice(len(self.text[: old.start].rstrip(" ")), old.end, "")
        else:
            self._replace(old, self._flow(value, self._row_start(mapping)))
        self._check(mapping)

    def append(self, place: Place, key: str, value: Any) -> None:
        """Add an item to the list that `key` has, or will have, in the mapping at `place`."""
        if not self.at(place).get(key):
            self.set(place, key, [value])
            return
        items = self._listed(place, key)
        self.at(place)[key].append(data_of(node_of(value)))
        if items.style == "flow":
            self._add_to_flow(items, self._flow(value))
        else:
            last = _items(items)[-1]
            lines = rendering.item(value, one_line=last.style == "flow")
            self._add_lines(last.end, " " * len(self._before(self._dash(last.start))), lines)
        self._check(items)

    def remove(self, place: Place) -> None:
        """Remove the item or key at `place`, with the comments on its own lines."""
        parent, node, step = self._own(place[:-1]), self._node(place), place[-1]
        if isinstance(step, str) and not node.key:  # merged in: all that can be done is to hide it
            self.set(place[:-1], step, None)
            return
        del self.at(place[:-1])[step]
        cut = self._remove_from_flow if parent.style == "flow" else self._remove_from_block
        cut(parent, (node.key or node).start, node.end)
        self._check(parent)

    @contextlib.contextmanager
    def keeping_comments(self, note: str = "") -> Iterator[None]:
        """Put the comments that a change takes away, and `note`, on the lines above the change."""
        old, comments = self.text, self._comments()
        yield
        lost = list((comments - self._comments()).elements())
        lost += [f"{'//' if self._is_json else '#'} {note}"] if note else []
        start = os.path.commonprefix([old, self.text]).rfind("\n") + 1  # noqa: RUF071
        indent = " " * (len(old[start:]) - len(old[start:].lstrip(" ")))
        self._splice(start, start, "".join(f"{indent}{comment}\n" for comment in lost))
        self._check(self._root)

    def _comments(self) -> Counter[str]:
        found, offset = Counter[str](), 0
        for node in sorted(_scalars(self._root), key=lambda each: each.start):
            is_block = node.style == "block" and not node.alias  # its first line may have one
            start = self._line_end(node.start + 1) if is_block else node.start
            found.update(_COMMENT.findall(self.text, offset, start))
            offset = max(offset, node.end)
        return found + Counter(_COMMENT.findall(self.text, offset))

    def _listed(self, place: Place, key: str) -> Node:
        """Return the list that `key` has, first making a list of a single value."""
        node, mapping = self._own((*place, key)), self.at(place)
        typed = self.text[node.start : node.end]
        if not isinstance(node.value, list):
            mapping[key] = [mapping[key]]
            if isinstance(node.value, dict) and node.style == "block":
                self._splice(node.start, node.end, "- " + re.sub(r"\n(?=.)", "\n  ", typed))
            else:
                self._replace(
                    node, f"[{typed if node.style == 'flow' else self._flow(node.value)}]"
                )
            self._check(node)
        return self._node((*place, key))

    def _node(self, place: Place) -> Node:
        node: Any = self._root
        for step in place:
            node = node.value[step]
        return cast(Node, node)

    def _own(self, place: Place) -> Node:
        """Return the node at `place`, first writing out any alias on the way to it."""
        for length, step in enumerate(place):
            node = self._node(place[: length + 1])
            if node.alias and isinstance(step, str):
                self.set(place[:length], step, data_of(node))
            elif node.alias:
                self._replace(node, self._flow(data_of(node)))
                self._check(node)
        return self._node(place)

    def _check(self, near: Node) -> None:
        """Parse the changed text, and raise InputError unless it says exactly what was meant."""
        try:
            self._root = document.parse(self.text, is_json=self._is_json)
            if data_of(self._root) == self.data:
                return
        except Fault as fault:
            if "limit" in str(fault):
                raise InputError(f"{self.path}:{fault.line}: {fault}") from None
        raise InputError(
            f"{self.path}:{near.line}: cannot be changed without changing something else, "
            "such as an alias of it; make this change in an editor"
        )

    def _splice(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]

    def _before(self, offset: int) -> str:
        """Return what precedes `offset` on its line."""
        return self.text[self.text.rfind("\n", 0, offset) + 1 : offset]

    def _line_end(self, offset: int) -> int:
        """Return where the next line starts. A block of text already ends there."""
        if self.text[offset - 1] == "\n":
            return offset
        return self.text.find("\n", offset) + 1 or len(self.text)

    def _dash(self, item_start: int) -> int:
        """Return the offset of the dash that starts an item of a block list."""
        *_, last = re.finditer(r"^ *(-)(?=\s|$)", self.text[:item_start], re.MULTILINE)
        return last.start(1)

    def _row_start(self, node: Node) -> str | None:
        """Return the indent of the last child within brackets, if that starts a line of its own."""
        children = _children(node) if node.style == "flow" else []
        return at if children and not (at := self._before(children[-1][0])).strip() else None

    def _flow(self, value: Any, indent: str | None = None) -> str:
        """Return a value in brackets; with `indent`, a list of devices has a line for each."""
        if indent is None or not rendering.is_table(value):
            return json.dumps(value, ensure_ascii=False) if self._as_json else rendering.flow(value)
        rows = ",\n".join(f"{indent * 2 or '  '}{self._flow(each)}" for each in value)
        return f"[\n{rows}\n{indent}]"

    def _replace(self, node: Node, text: str) -> None:
        start = node.start
        if node.key and node.style == "block" and not node.alias:
            start = self.text.index(":", node.key.end) + 1
        space = " " if self.text[start - 1] == ":" and not self._as_json else ""
        self._splice(start, node.end, space + text + "\n" * (self.text[node.end - 1] == "\n"))

    def _add_lines(self, after: int, indent: str, lines: list[str]) -> None:
        end = self._line_end(after)
        text = "".join(f"{indent}{line}\n" for line in lines)
        self._splice(end, end, "\n" * (self.text[end - 1] != "\n") + text)

    def _add_entry(self, mapping: Node, key: str, value: Any) -> None:
        if mapping.style == "flow":
            text = self._flow(value, self._row_start(mapping))
            self._add_to_flow(mapping, f"{self._flow(key)}: {text}")
            return
        last = max((start for start, _ in _children(mapping)), default=mapping.start)
        indent, lines = " " * len(self._before(last)), rendering.entries({key: value})
        is_unended = mapping.end == len(self.text) and self.text[-1] != "\n"
        if is_unended and re.search(r"[|>][-+0-9]* *(#.*)?\n", self.text[last:]):
            # To end the file's last line would add a line break to the text that stands on it.
            self._splice(last, last, "".join(f"{line}\n{indent}" for line in lines))
        else:
            self._add_lines(mapping.end, indent, lines)

    def _comma_after(self, offset: int) -> int | None:
        gap = _GAP.match(self.text, offset)
        return gap.end() if gap and self.text[gap.end()] == "," else None

    def _add_to_flow(self, node: Node, text: str) -> None:
        if not node.value:
            self._splice(node.end - 1, node.end - 1, text)
            return
        end, indent = _children(node)[-1][1], self._row_start(node)
        comma, line_end = self._comma_after(end), self._line_end(end)
        if indent is None:
            self._splice(end, end, f", {text}")
        elif line_end >= node.end or (comma or 0) >= line_end:
            self._splice(end, end, f",\n{indent}{text}")
        else:  # below the last child's line, so that a comment there stays with that child
            self._add_lines(end, indent, [text + ("," if comma else "")])
            self._splice(end, end, "" if comma else ",")

    def _remove_from_flow(self, parent: Node, start: int, end: int) -> None:
        comma, ends = self._comma_after(end), [at for _, at in _children(parent) if at < start]
        earlier = self._comma_after(ends[-1]) if ends and not comma else None
        if comma:
            end = comma + 1 + self.text.startswith(" ", comma + 1)
        line_end = self._line_end(end)
        if not self._before(start).strip() and _GAP.fullmatch(self.text, end, line_end):
            start, end = start - len(self._before(start)), line_end
        if earlier and not self.text[earlier + 1 : start].strip(" "):
            start, earlier = earlier, None
        self._splice(start, end, "")
        if earlier:
            self._splice(earlier, earlier + 1, "")

    def _remove_from_block(self, parent: Node, start: int, end: int) -> None:
        is_last, line_end = len(_children(parent)) == 1, self._line_end(end)
        start = self._dash(start) if isinstance(parent.value, list) else start
        if not self._before(start).strip():
            self._splice(start - len(self._before(start)), line_end, "")
            if is_last and parent.key:
                colon = self.text.index(":", parent.key.end) + 1
                anchor = re.compile(r"( +[&!]\S+)*").match(self.text, colon)
                colon = anchor.end() if anchor else colon
                self._splice(colon, colon, " []" if isinstance(parent.value, list) else " {}")
        elif is_last:
            self._splice(start, end, "{}")
        else:  # the first key of an item: the next line moves up behind the dash
            self._splice(start, len(self.text) - len(self.text[line_end:].lstrip(" ")), "")
