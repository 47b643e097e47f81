"""While the backend fails, a guest gets its own last good answer."""

from __future__ import annotations

import base64
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import webob

from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.memory import MIB
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Context, Exchange, NextStage, Refusal, Stage

BYTES_PER_INSTANCE = MIB
BYTES_IN_ALL = 32 * MIB
LARGEST_ANSWER_BYTES = MIB // 4  # Nova's user data has at most 64 KiB
OVERHEAD_BYTES = 1024  # of each answer
SILENCE_S = 4.0  # after which a last good answer beats waiting

# Nova decodes and normalises a path, so the word counts wherever it stands.
_PASSWORD, _DYNAMIC = "password", "vendor_data2"
_KEPT_HEADERS = ("content-type", "content-encoding")

_Question = tuple[Guest, str, str]  # with the address, which an answer may repeat, and the target


class _Answer(NamedTuple):
    at: float
    status: int
    headers: list[tuple[str, str]]
    body: bytes
    size: int


class Stale(Stage):
    def __init__(self, context: Context, next_stage: NextStage) -> None:
        super().__init__(context, next_stage)
        self._for_s = 0.0
        self._lock = threading.Lock()
        self._answers: dict[str, dict[_Question, _Answer]] = {}  # by instance; the oldest first
        self._sizes: Counter[str] = Counter()
        self._size = self._served = 0

    def configure(self, settings: Settings) -> None:
        self._for_s = settings.outages.stale_for_s

    def prune(self, guests: Mapping[Key, Guest]) -> None:
        present, oldest = set(guests.values()), time.monotonic() - self._for_s
        for instance in list(self._answers):
            self._drop(instance, lambda each, answer: each[0] not in present or answer.at < oldest)

    def status(self) -> dict[str, Any]:
        with self._lock:
            count = sum(map(len, self._answers.values()))
        return {"stale": {"served": self._served, "answers": count, "bytes": self._size}}

    def answer(self, exchange: Exchange) -> webob.Response:
        environ, guest = exchange.request.environ, exchange.guest
        if not self._for_s or environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return self.next_stage(exchange)
        question = guest, exchange.caller.address, environ["REQUEST_URI"]
        if self._usable(exchange, question):
            exchange.wait_timeout_s = SILENCE_S
        try:
            response = self.next_stage(exchange)
        except Refusal as refusal:
            if refusal.status >= 500 and (last := self._last_good(exchange, question, refusal)):
                return last
            raise
        if (status := response.status_code) >= 500:
            return self._last_good(exchange, question, f"the backend answers {status}") or response
        if status in (403, 404):
            self._denied(question, response)
        elif status == 200 and environ["REQUEST_METHOD"] == "GET":
            path = environ["PATH_INFO"].lower()
            if _PASSWORD not in path and _DYNAMIC not in path:
                self._keep(question, status, response)
        return response

    def _usable(self, exchange: Exchange, question: _Question) -> _Answer | None:
        answer = self._answers.get(exchange.guest.instance, {}).get(question)
        environ = exchange.request.environ
        if (
            answer
            and time.monotonic() < answer.at + self._for_s
            and (answer.status == 200 or exchange.is_for_boot)
            and environ.get("HTTP_CACHE_CONTROL") != "no-cache"
            and not documents.waits_on_503(environ)
        ):
            return answer
        return None

    def _last_good(
        self, exchange: Exchange, question: _Question, cause: object
    ) -> webob.Response | None:
        if not (answer := self._usable(exchange, question)):
            return None
        body = answer.body
        if "meta_data" in exchange.request.environ["PATH_INFO"] and not (body := _reseeded(body)):
            return None
        with self._lock:
            self._served += 1
        exchange.remark = f"serving last good answers: {cause}"
        age = str(int(time.monotonic() - answer.at))
        headers = [*answer.headers, ("Content-Length", str(len(body))), ("Age", age)]
        return webob.Response(status=answer.status, headerlist=headers, app_iter=[body])

    def _denied(self, question: _Question, response: webob.Response) -> None:
        """A 404 for what an instance had, or must have, may mean that it is gone."""
        instance, target = question[0].instance, question[2]
        had = self._answers.get(instance, {}).get(question)
        is_refused = response.status_code == 403
        if is_refused or (had and had.status == 200) or target.endswith(documents.META_DATA):
            self._drop(instance, lambda each, answer: True)
        elif target.endswith(documents.USER_DATA):  # or its next boot would wait for that
            self._keep(question, 404, response)

    def _keep(self, question: _Question, status: int, response: webob.Response) -> None:
        instance, parts = question[0].instance, response.app_iter
        size = OVERHEAD_BYTES + len(question[2]) + sum(map(len, parts))
        if size > LARGEST_ANSWER_BYTES:
            self._drop(instance, lambda each, answer: each == question)
            return
        headers = [each for each in response.headerlist if each[0].lower() in _KEPT_HEADERS]
        answer = _Answer(time.monotonic(), status, headers, b"".join(parts), size)
        with self._lock:
            answers = self._answers.setdefault(instance, {})
            if earlier := answers.pop(question, None):
                size -= earlier.size
            answers[question] = answer
            self._sizes[instance] += size
            self._size += size
            while self._sizes[instance] > BYTES_PER_INSTANCE:
                self._remove(instance, next(iter(answers)))
            while self._size > BYTES_IN_ALL:
                ((largest, _),) = self._sizes.most_common(1)
                self._remove(largest, next(iter(self._answers[largest])))

    def _drop(self, instance: str, is_dropped: Callable[[_Question, _Answer], bool]) -> None:
        with self._lock:
            for question, answer in list(self._answers.get(instance, {}).items()):
                if is_dropped(question, answer):
                    self._remove(instance, question)

    def _remove(self, instance: str, question: _Question) -> None:
        size = self._answers[instance].pop(question).size
        self._sizes[instance] -= size
        self._size -= size
        if not self._answers[instance]:
            del self._answers[instance], self._sizes[instance]


def _reseeded(body: bytes) -> bytes:
    """Return meta_data.json with a new `random_seed`; nothing, if it cannot be read."""
    try:
        document = json.loads(body)
    except ValueError:
        return b""
    if not isinstance(document, dict) or "random_seed" not in document:
        return body
    document["random_seed"] = base64.b64encode(os.urandom(512)).decode()  # as many as Nova's
    return json.dumps(document).encode()
