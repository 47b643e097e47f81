"""Each guest's last good answers, which stand in for a backend that fails."""

from __future__ import annotations

import base64
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import webob

from ovn_metadata.guest_table import Guest
from ovn_metadata.http import wire
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.memory import MIB
from ovn_metadata.proxy.scheduler import Call
from ovn_metadata.proxy.stage import Context, Exchange

BYTES_PER_INSTANCE = MIB
BYTES_IN_ALL = 32 * MIB
LARGEST_ANSWER_BYTES = MIB // 4  # Nova's user data has at most 64 KiB
OVERHEAD_BYTES = 1024  # of each answer

# Nova decodes and normalises a path, so the word counts wherever it stands.
_PASSWORD, _DYNAMIC = "password", "vendor_data2"
_KEPT_HEADERS = ("content-type", "content-encoding")

_Question = tuple[Guest, str, str]  # with the address, which an answer may repeat, and the target


class _Answer(NamedTuple):
    at: float  # when the backend was asked
    status: int
    headers: list[tuple[str, str]]
    body: bytes
    size: int


class LastGood:
    """Kept in memory alone, within limits of age and size. Safe in any thread."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._answers: dict[str, dict[_Question, _Answer]] = {}  # by instance; the oldest first
        self._sizes: Counter[str] = Counter()
        self._size = self._served = 0

    def prune(self, present: Container[Guest]) -> None:
        oldest = time.monotonic() - self._context.settings.outages.stale_for_s
        for instance in list(self._answers):
            self._drop(instance, lambda each, answer: each[0] not in present or answer.at < oldest)

    def status(self) -> dict[str, Any]:
        count = sum(map(len, self._answers.copy().values()))
        return {"served": self._served, "answers": count, "bytes": self._size}

    def learn(self, exchange: Exchange, call: Call, status: int) -> None:
        """Keep the call's response, or drop what it has made untrue."""
        environ, response = call.request.environ, call.response
        if not response or not self._context.settings.outages.stale_for_s:
            return
        instance = exchange.guest.instance
        question = exchange.guest, exchange.caller.address, call.target
        if status == 200:
            path = environ["PATH_INFO"].lower()
            is_secret = _PASSWORD in path or _DYNAMIC in path
            if environ["REQUEST_METHOD"] == "GET" and not is_secret:
                self._keep(question, status, response, call.started_at)
        elif status == 404:  # for what an instance had, or must have, it may mean that it is gone
            had = self._answers.get(instance, {}).get(question)
            if (had and had.status == 200) or call.target.endswith(documents.META_DATA):
                self._drop(instance, lambda each, answer: True)
            elif call.target.endswith(documents.USER_DATA):  # a boot cannot do without an answer
                self._keep(question, status, response, call.started_at)
        elif wire.WITHDRAWN in response.headers:
            self._drop(instance, lambda each, answer: True)

    def status_for(self, exchange: Exchange, call: Call) -> int:
        """Return the status of the answer that could stand in for the call's; 0 if none could."""
        return answer.status if (answer := self._find(exchange, call)) else 0

    def response_for(self, exchange: Exchange, call: Call) -> webob.Response | None:
        if not (answer := self._find(exchange, call)):
            return None
        body = answer.body
        if "meta_data" in call.request.environ["PATH_INFO"] and not (body := _reseeded(body)):
            return None
        with self._lock:
            self._served += 1
        age = str(int(time.monotonic() - answer.at))
        headers = [*answer.headers, ("Content-Length", str(len(body))), ("Age", age)]
        return webob.Response(status=answer.status, headerlist=headers, app_iter=[body])

    def _find(self, exchange: Exchange, call: Call) -> _Answer | None:
        guest, environ = exchange.guest, exchange.request.environ
        question = guest, exchange.caller.address, call.target
        answer = self._answers.get(guest.instance, {}).get(question)
        if (
            answer
            and time.monotonic() < answer.at + self._context.settings.outages.stale_for_s
            and (answer.status == 200 or call.boot_began)
            and environ["REQUEST_METHOD"] in ("GET", "HEAD")
            and environ.get("HTTP_CACHE_CONTROL") != "no-cache"
            and not documents.retries_without_end(environ)
        ):
            return answer
        return None

    def _keep(self, question: _Question, status: int, response: webob.Response, at: float) -> None:
        instance, parts = question[0].instance, response.app_iter
        size = OVERHEAD_BYTES + len(question[2]) + sum(map(len, parts))
        if size > LARGEST_ANSWER_BYTES:
            self._drop(instance, lambda each, answer: each == question)
            return
        headers = [each for each in response.headerlist if each[0].lower() in _KEPT_HEADERS]
        answer = _Answer(at, status, headers, b"".join(parts), size)
        with self._lock:
            answers = self._answers.setdefault(instance, {})
            if earlier := answers.get(question):
                if earlier.at > at:  # it has overtaken this one
                    return
                size -= answers.pop(question).size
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
