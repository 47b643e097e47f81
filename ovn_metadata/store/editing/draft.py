"""Changes values in the text of a document, and leaves every other character where it is.

This editor is our own because YAML libraries load and dump: even a round-trip one such as
ruamel.yaml re-indents the operator's lines, drops the comment above an item when it removes the
item before, and takes no JSON with comments. Each change here is a splice, after which the text
is parsed again and must say exactly what was meant.
"""

from __future__ import annotations

import contextlib
import copy
import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from ovn_metadata.store.editing import rendering
from ovn_metadata.store.format import document
from ovn_metadata.store.format.document import Fault, Node

Path = tuple[str | int, ...]  # keys and indexes, from the root

_COMMENT = re.compile(r"#.*|//.*|/\*[\s\S]*?\*/")
_GAP = re.compile(rf"(?:\s|{_COMMENT.pattern})*")


class _Span(NamedTuple):
    start: int
    end: int


def data_of(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: data_of(each) for key, each in node.value.items()}
    if isinstance(node.value, list):
        return [data_of(each) for each in node.value]
    return None if node.is_null else node.value


def _as_read(value: Any) -> Any:
    """Return `value` as `data_of` will find it, with every scalar as text."""
    if isinstance(value, dict):
        return {key: _as_read(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_read(each) for each in value]
    return value if value is None or isinstance(value, str) else rendering.flow(value)


def _children(node: Node) -> list[_Span]:
    """Return where each item, or each key with its value, stands in the text."""
    if isinstance(node.value, dict):
        return sorted({_Span((each.key or each).start, each.end) for each in node.value.values()})
    return [_Span(each.start, each.end) for each in node.value if isinstance(each, Node)]


def _scalars(node: Node) -> Iterator[Node]:
    if node.key:
        yield node.key
    if node.alias or isinstance(node.value, str):
        yield node
    else:
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from _scalars(child)


class Draft:
    """The text of a document that is being changed.

    A method raises Fault if its change cannot be made alone; the draft is then of no use.
    """

    def __init__(self, text: str, *, is_json: bool) -> None:
        self.text, self._is_json = text, is_json
        self._root = document.parse(text, is_json=is_json)
        self.data = data_of(self._root)
        self._as_json = self._root.style == "flow" and any(
            text[child.start] == '"' for child in _children(self._root)
        )

    def at(self, path: Path) -> Any:
        """Return the data at `path`, in which every scalar is text or None."""
        data = self.data
        for step in path:
            data = data[step]
        return data

    def set(self, path: Path, key: str, value: Any) -> None:
        """Give `key` a value in the mapping at `path`."""
        mapping, typed = self._own(path), self.at(path).get(key)
        if isinstance(typed, list) and isinstance(value, list) and not rendering.is_table(value):
            kept = [item for item in typed if item in value]
            if kept and kept == value[: len(kept)] and not self._node((*path, key)).alias:
                # Item by item, so that the list keeps its layout, and each item its comment.
                for index in reversed([at for at, item in enumerate(typed) if item not in value]):
                    self.remove((*path, key, index))
                for item in value[len(kept) :]:
                    self.append(path, key, item)
                return
        self.at(path)[key] = _as_read(value)
        assert isinstance(mapping.value, dict)
        old = mapping.value.get(key)
        if not old or not old.key:
            self._add_entry(mapping, key, value)
        elif mapping.style == "block" and rendering.is_table(value):
            indent = " " * (self._column(old.key.start) + 2)
            self._add_lines(
                old.end, indent, [line for each in value for line in rendering.item(each)]
            )
            self._splice(len(self.text[: old.start].rstrip(" ")), old.end, "")
        else:
            self._replace(old, self._flow(value, old.key.start if self._is_tall(mapping) else None))
        self._check(mapping)

    def append(self, path: Path, key: str, value: Any) -> None:
        """Add an item to the list that `key` has, or will have, in the mapping at `path`."""
        if not self.at(path).get(key):
            self.set(path, key, [value])
            return
        items = self._listed(path, key)
        self.at(path)[key].append(_as_read(value))
        assert isinstance(items.value, list)
        last = items.value[-1]
        if items.style == "flow":
            self._add_to_flow(items, self._flow(value))
        else:
            self._add_lines(
                last.end,
                " " * self._column(self._dash(last.start)),
                rendering.item(value, one_line=last.style == "flow"),
            )
        self._check(items)

    def remove(self, path: Path) -> None:
        """Remove the item or key at `path`, with the comments on its own lines."""
        parent, step = self._own(path[:-1]), path[-1]
        node = self._node(path)
        if isinstance(step, str) and not node.key:  # merged in: all that can be done is to hide it
            self.set(path[:-1], step, None)
            return
        del self.at(path[:-1])[step]
        span = _Span((node.key or node).start, node.end)
        if parent.style == "flow":
            self._remove_from_flow(parent, span)
        else:
            self._remove_from_block(parent, span)
        self._check(parent)

    @contextlib.contextmanager
    def keeping_comments(self, note: str = "") -> Iterator[None]:
        """Put the comments that a change takes away, and `note`, on the lines above the change."""
        old, comments = self.text, self._comments()
        yield
        lost = list((comments - self._comments()).elements())
        lost += [f"{'//' if self._is_json else '#'} {note}"] if note else []
        if lost:
            lines = zip(old.split("\n")[:-1], self.text.split("\n")[:-1], strict=False)
            start = sum(len(line) + 1 for line, _ in takewhile(lambda two: eq(*two), lines))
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

    def _listed(self, path: Path, key: str) -> Node:
        """Return the list that `key` has, first making a list of a single value."""
        node = self._own((*path, key))
        if isinstance(node.value, list):
            return node
        mapping = self.at(path)
        mapping[key] = [mapping[key]]
        typed = self.text[node.start : node.end]
        if isinstance(node.value, str):
            self._replace(node, self._flow(mapping[key]))
        elif node.style == "flow":
            self._replace(node, f"[{typed}]")
        else:
            self._splice(node.start, node.end, "- " + re.sub(r"\n(?=.)", "\n  ", typed))
        self._check(node)
        return self._node((*path, key))

    def _node(self, path: Path) -> Node:
        node: Any = self._root
        for step in path:
            node = node.value[step]
        assert isinstance(node, Node)
        return node

    def _own(self, path: Path) -> Node:
        """Return the node at `path`, first writing out any alias on the way to it."""
        for length in range(1, len(path) + 1):
            node, step = self._node(path[:length]), path[length - 1]
            if node.alias and isinstance(step, str):
                self.set(path[: length - 1], step, copy.deepcopy(self.at(path[:length])))
            elif node.alias:
                self._replace(node, self._flow(data_of(node)))
                self._check(node)
        return self._node(path)

    def _check(self, near: Node) -> None:
        """Parse the changed text, and raise Fault unless it says exactly what was meant."""
        try:
            self._root = document.parse(self.text, is_json=self._is_json)
            if data_of(self._root) == self.data:
                return
        except Fault as fault:
            if "limit" in str(fault):
                raise
        raise Fault(
            near.line,
            "cannot be changed without changing something else, such as an "
            "alias of it; make this change in an editor",
        )

    def _splice(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]

    def _column(self, offset: int) -> int:
        return offset - self.text.rfind("\n", 0, offset) - 1

    def _before(self, offset: int) -> str:
        return self.text[offset - self._column(offset) : offset]

    def _line_end(self, offset: int) -> int:
        """Return where the next line starts. A block of text already ends there."""
        if self.text[offset - 1] == "\n":
            return offset
        return self.text.find("\n", offset) + 1 or len(self.text)

    def _dash(self, item_start: int) -> int:
        """Return the offset of the dash that starts an item of a block list."""
        *_, last = re.finditer(r"^ *(-)(?=\s|$)", self.text[:item_start], re.MULTILINE)
        return last.start(1)

    def _is_tall(self, node: Node) -> bool:
        """Return whether a collection in brackets gives its last child a line of its own."""
        children = _children(node)
        return (
            node.style == "flow" and bool(children) and not self._before(children[-1].start).strip()
        )

    def _flow(self, value: Any, key_start: int | None = None) -> str:
        """Return a value in brackets; with `key_start`, a list of devices has a line for each."""
        if key_start is None or not rendering.is_table(value):
            return rendering.flow(value, as_json=self._as_json)
        indent = self._before(key_start)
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
        self._splice(
            end,
            end,
            "\n" * (self.text[end - 1] != "\n") + "".join(f"{indent}{line}\n" for line in lines),
        )

    def _add_entry(self, mapping: Node, key: str, value: Any) -> None:
        children = _children(mapping)
        if mapping.style == "flow":
            anchor = children[-1].start if self._is_tall(mapping) else None
            self._add_to_flow(mapping, f"{self._flow(key)}: {self._flow(value, anchor)}")
            return
        assert isinstance(mapping.value, dict)
        last = children[-1].start if children else mapping.start
        indent, lines = " " * self._column(last), rendering.entries({key: value})
        if (
            mapping.end == len(self.text)
            and self.text[-1] != "\n"
            and re.search(r"[|>][-+0-9]* *(#.*)?\n", self.text[last:])
        ):
            # To end the file's last line would add a line break to the text that stands on it.
            self._splice(last, last, "".join(f"{line}\n{indent}" for line in lines))
        else:
            self._add_lines(mapping.end, indent, lines)

    def _comma_after(self, offset: int) -> int | None:
        gap = _GAP.match(self.text, offset)
        return gap.end() if gap and self.text[gap.end()] == "," else None

    def _add_to_flow(self, node: Node, text: str) -> None:
        children = _children(node)
        if not children:
            self._splice(node.end - 1, node.end - 1, text)
            return
        last = children[-1]
        comma, line_end = self._comma_after(last.end), self._line_end(last.end)
        if not self._is_tall(node):
            self._splice(last.end, last.end, f", {text}")
        elif line_end >= node.end or (comma or 0) >= line_end:
            self._splice(last.end, last.end, f",\n{self._before(last.start)}{text}")
        else:  # below the last child's line, so that a comment there stays with that child
            self._add_lines(last.end, self._before(last.start), [text + ("," if comma else "")])
            self._splice(last.end, last.end, "" if comma else ",")

    def _remove_from_flow(self, parent: Node, span: _Span) -> None:
        children = _children(parent)
        index = children.index(span)
        start, end = span
        comma = self._comma_after(end)
        earlier = self._comma_after(children[index - 1].end) if index and not comma else None
        if comma:
            end = comma + 1 + self.text.startswith(" ", comma + 1)
        line_end = self._line_end(end)
        if not self._before(start).strip() and _GAP.fullmatch(self.text, end, line_end):
            start, end = start - self._column(start), line_end
        if earlier and not self.text[earlier + 1 : start].strip(" "):
            start, earlier = earlier, None
        self._splice(start, end, "")
        if earlier:
            self._splice(earlier, earlier + 1, "")

    def _remove_from_block(self, parent: Node, span: _Span) -> None:
        children = _children(parent)
        start = self._dash(span.start) if isinstance(parent.value, list) else span.start
        end = self._line_end(span.end)
        if not self._before(start).strip():
            self._splice(start - self._column(start), end, "")
            if len(children) == 1 and parent.key:
                colon = self.text.index(":", parent.key.end) + 1
                anchor = re.compile(r"( +[&!]\S+)*").match(self.text, colon)
                colon = anchor.end() if anchor else colon
                self._splice(colon, colon, " []" if isinstance(parent.value, list) else " {}")
        elif len(children) == 1:
            self._splice(*span, "{}")
        else:  # the first key of an item: the next line moves up behind the dash
            self._splice(start, len(self.text) - len(self.text[end:].lstrip(" ")), "")
