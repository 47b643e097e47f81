"""What a stage is given, and what it may do. `stages/` lists them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import webob

from ovn_metadata import guest_table
from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.model import Caller
from ovn_metadata.proxy.activity import Activity
from ovn_metadata.proxy.backend import Backend
from ovn_metadata.proxy.settings import Settings

NOBODY = Guest("", "", "", "", "")


@dataclass
class Exchange:
    """One request. The `identify` stage fills in `guest` and `caller`."""

    request: webob.Request
    key: Key
    began: float  # by `time.monotonic`
    guest: Guest = NOBODY
    caller: Caller = field(default=Caller("", "", ""))
    remark: str = ""  # what the operator is to be warned of, though the guest is answered
    wait_timeout_s: float = 0  # if not 0, all the silence that is borne from the backend
    is_for_boot: bool = False  # the request is our own, made for a booting guest


class Refusal(Exception):
    """The guest gets only `status`. `cause` is for the operator, whose log is limited by `kind`."""

    retry_after_s = 1

    def __init__(self, status: int, kind: str, cause: str, *, unidentified: bool = False) -> None:
        super().__init__(cause)
        self.status, self.kind, self.unidentified = status, kind, unidentified


@dataclass
class Context:
    """What the stages share."""

    table: guest_table.Reader
    backend: Backend  # a reload may replace it
    activity: Activity
    has_agent: bool = True  # false once the agent has stopped, or has dismissed this proxy


NextStage = Callable[[Exchange], webob.Response]


class Stage:
    def __init__(self, context: Context, next_stage: NextStage) -> None:
        """`next_stage` gets the answer of the stages that follow."""
        self.context, self.next_stage = context, next_stage

    def answer(self, exchange: Exchange) -> webob.Response:
        """Return the guest's answer, or raise Refusal. Called from many threads."""
        raise NotImplementedError

    def configure(self, settings: Settings) -> None:
        """Called before the first request, and at every reload."""

    def prune(self, guests: Mapping[Key, Guest]) -> None:
        """Forget whoever is not among `guests`. Called soon after they change, and on a timer."""

    def status(self) -> dict[str, Any]:
        """Return keys for the proxy's status, as JSON."""
        return {}


def last_value(request: webob.Request, header: str) -> str:
    """The last value is haproxy's. An IPv6 listener may spell an IPv4 address its own way."""
    value: str = request.environ.get("HTTP_" + header.upper().replace("-", "_"), "")
    value = value.rpartition(",")[2].strip()
    return value.removeprefix("::ffff:") if "." in value else value
