"""Reads JSON-RPC messages with the standard library's parser."""

from __future__ import annotations

import json
import re
from typing import Any

# Up to the next brace that is outside a string, or to the start of a string that has not ended.
_BETWEEN_BRACES = re.compile(r'[^"{}]*(?:"[^"\\]*(?:\\.[^"\\]*)*"[^"{}]*)*', re.DOTALL)


class Parser:
    """Finds the end of one JSON object in a stream. The methods are those of ovs.json.Parser."""

    def __init__(self) -> None:
        self._scanned: list[str] = []
        self._open_string = ""
        self._depth = 0
        self._done = False

    def feed(self, part: str) -> int:
        """Return how many characters of `part` belong to the object."""
        text, position = self._open_string + part, 0
        while not self._done:
            between = _BETWEEN_BRACES.match(text, position)
            position = between.end() if between else position
            if text[position : position + 1] not in ("{", "}"):
                break
            self._depth += 1 if text[position] == "{" else -1
            self._done, position = self._depth <= 0, position + 1
        self._scanned.append(text[:position])
        self._open_string = "" if self._done else text[position:]
        return len(part) - (len(text) - position if self._done else 0)

    def is_done(self) -> bool:
        return self._done

    def finish(self) -> Any:
        """Return the object, or a text that says what is wrong."""
        try:
            return json.loads("".join(self._scanned))
        except (ValueError, RecursionError) as error:
            return str(error)
