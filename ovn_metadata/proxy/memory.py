"""Bounds the bytes of large replies, which we hold until a guest has read them.

A body counts for as long as it exists, so no path has to remember to give its share back.
"""

from __future__ import annotations

import threading
import weakref

import webob

from ovn_metadata.proxy.backend import Declined
from ovn_metadata.system import conditions

MIB = 1024 * 1024
SMALL_BYTES = 64 * 1024  # a reply up to this size fits in a socket's buffer, and is not counted
SMALL_DOCUMENT_BYTES = 2048  # the same for a boot's, which lies here until it is asked for
BYTES_PER_INSTANCE = 48 * MIB
BYTES_IN_ALL = 256 * MIB
KEPT_FOR_THE_MODEST = 64 * MIB  # of those, for instances that hold 1 MiB or less

_lock = threading.Lock()
_bodies: weakref.WeakValueDictionary[int, Body] = weakref.WeakValueDictionary()
_at_limit: set[str] = set()  # instances; the empty name stands for all


class Body(list[bytes]):
    """The parts of a reply, as WSGI takes them."""

    instance, reserved = "", 0

    def reserve(self, instance: str, size: int) -> None:
        """Let this body grow to `size`, or raise Declined."""
        if size <= self.reserved:
            return
        with _lock:
            others = [body for body in _bodies.values() if body is not self]
            own = size + sum(body.reserved for body in others if body.instance == instance)
            total = size + sum(body.reserved for body in others)
            if own <= BYTES_PER_INSTANCE and total <= BYTES_IN_ALL - KEPT_FOR_THE_MODEST * (
                own > MIB
            ):
                self.instance, self.reserved = instance, size
                _bodies[id(self)] = self
                return
            del others  # or the traceback would keep them
            subject = instance if own > BYTES_PER_INSTANCE else ""
            who = f"instance {instance} has" if subject else "guests have"
            cause = f"{who} too many bytes of replies still to read"
            _at_limit.add(subject)
            conditions.set("reply_memory", cause, subject)
        raise Declined(429 if subject else 503, cause)


def count(response: webob.Response, instance: str, free_bytes: int) -> None:
    """Count its body if it is larger than that, unless it was counted as it came."""
    if (size := sum(map(len, body := response.app_iter))) > free_bytes:
        if not isinstance(body, Body):
            response.app_iter = body = Body(body)
            response.content_length = size
        body.reserve(instance, size)


def clear_conditions() -> None:
    """Clear an instance's condition once it holds nothing, and that of all once they hold half."""
    with _lock:
        held = [(body.instance, body.reserved) for body in _bodies.values()]
        still = {instance for instance, _ in held}
        if sum(size for _, size in held) > BYTES_IN_ALL / 2:
            still.add("")
        for subject in _at_limit - still:
            _at_limit.remove(subject)
            conditions.clear("reply_memory", subject)
