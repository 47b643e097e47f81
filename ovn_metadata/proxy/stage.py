"""The types that the stages share."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import webob

from ovn_metadata import guest_table
from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.model import Caller
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.activity import Activity
from ovn_metadata.proxy.backend import Backend
from ovn_metadata.proxy.settings import Settings

NOBODY = Guest("", "", "", "", "")
CONTINUE_EVERY_S = 4.0  # cloud-init gives up after 10 s of silence


@dataclass
class Exchange:
    """One request, and what the stages have learnt of it. Times are by `time.monotonic`."""

    request: webob.Request
    key: Key
    began: float
    guest: Guest = NOBODY
    caller: Caller = field(default=Caller("", "", ""))
    prepay: Callable[[str], bool] = lambda _: True  # counts a target towards the rate limit
    remark: str = ""  # what the operator is to be warned of, though the guest is answered
    continued_at: float = 0  # when the client last got an interim reply

    @property
    def target(self) -> str:
        return str(self.request.environ["REQUEST_URI"])


class Refusal(Exception):
    """The guest gets only `status`. `cause` is for the operator, whose log is limited by `kind`."""

    def __init__(self, status: int, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.status, self.kind = status, kind


@dataclass
class Context:
    """The state of the proxy that every stage may use. A reload replaces backend and settings."""

    table: guest_table.Reader
    backend: Backend
    activity: Activity
    settings: Settings = field(default_factory=Settings)
    has_agent: bool = True  # false once the agent has stopped, or has dismissed this proxy

    def can_hold(self, exchange: Exchange) -> bool:
        """Return whether interim replies can make the client wait for as long as we like."""
        is_on = bool(self.settings.outages.wait_timeout_s)
        return is_on and documents.takes_interim_replies(exchange.request.environ)

    def keep_waiting(self, exchange: Exchange) -> None:
        """Reset the timers of haproxy and the client, if that is due and possible.

        Call it often while a request waits. It raises ConnectionAbortedError if the client has
        left, or is to ask the next proxy.
        """
        if not self.has_agent:
            raise ConnectionAbortedError
        now, every_s = time.monotonic(), min(CONTINUE_EVERY_S, self.settings.timeout_s / 2)
        if now > (exchange.continued_at or exchange.began) + every_s and self.can_hold(exchange):
            exchange.continued_at = now
            try:
                exchange.request.environ["server.send_continue"]()
            except OSError:
                raise ConnectionAbortedError from None


def last_value(request: webob.Request, header: str) -> str:
    """Return the value that haproxy appended to a header, with an IPv4 address in plain form."""
    value: str = request.environ.get("HTTP_" + header.upper().replace("-", "_"), "")
    value = value.rpartition(",")[2].strip()
    return value.removeprefix("::ffff:") if "." in value else value
