"""Bounds the bytes of large replies, which we hold until a guest has read them.

A body counts for as long as it exists, so no path has to remember to give its share back.
"""

from __future__ import annotations

import threading
import weakref

from ovn_metadata.proxy.backend import Declined

MIB = 1024 * 1024
SMALL_BYTES = 64 * 1024  # a reply up to this size fits in a socket's buffer, and is not counted
BYTES_PER_INSTANCE = 48 * MIB
BYTES_IN_ALL = 256 * MIB
KEPT_FOR_THE_MODEST = 64 * MIB  # of those, for instances that hold 1 MiB or less

_lock = threading.Lock()
_bodies: weakref.WeakValueDictionary[int, Body] = weakref.WeakValueDictionary()


class Body(list[bytes]):
    """The parts of a reply, as WSGI takes them."""

    instance, reserved = "", 0

    def reserve(self, instance: str, size: int) -> None:
        """Let this body grow to `size`, or raise Declined."""
        if size <= SMALL_BYTES or size <= self.reserved:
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
        if own > BYTES_PER_INSTANCE:
            raise Declined(429, f"instance {instance} has too many bytes of replies still to read")
        raise Declined(503, "guests have too many bytes of replies still to read")
