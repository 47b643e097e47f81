"""A read-only connection to libvirt, through its C library.

libvirt's own Python binding has no wheels, so a virtual environment would need a compiler for it.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

from ovn_metadata.errors import Error
from ovn_metadata.system import threads

KEEP_ALIVE = (5, 3)  # seconds between messages, and how many may go unanswered

_NO_DOMAIN = 42
# A domain's life, a device's removal and its addition, and a change to <metadata>.
_EVENTS = (0, 15, 19, 23)
# Each kind of event has further arguments of its own, which C lets a callback ignore.
_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
_SILENCE = _Callback(lambda *_: None)
_SIGNATURES = {
    "free": (None, c_void_p),
    "virConnectClose": (c_int, c_void_p),
    "virConnectDomainEventDeregisterAny": (c_int, c_void_p, c_int),
    "virConnectDomainEventRegisterAny": (c_int, c_void_p, c_void_p, c_int, *[c_void_p] * 3),
    "virConnectListAllDomains": (c_int, c_void_p, POINTER(POINTER(c_void_p)), c_uint),
    "virConnectOpenReadOnly": (c_void_p, c_char_p),
    "virConnectRegisterCloseCallback": (c_int, *[c_void_p] * 4),
    "virConnectSetKeepAlive": (c_int, c_void_p, c_int, c_uint),
    "virConnectUnregisterCloseCallback": (c_int, c_void_p, c_void_p),
    "virDomainFree": (c_int, c_void_p),
    "virDomainGetUUIDString": (c_int, c_void_p, c_char_p),
    "virDomainGetXMLDesc": (c_void_p, c_void_p, c_uint),
    "virDomainLookupByUUIDString": (c_void_p, c_void_p, c_char_p),
    "virGetLastErrorMessage": (c_char_p,),
    "virNetworkFree": (c_int, c_void_p),
    "virNetworkGetXMLDesc": (c_void_p, c_void_p, c_uint),
    "virNetworkLookupByName": (c_void_p, c_void_p, c_char_p),
    "virSetErrorFunc": (None, c_void_p, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Load libvirt's C library, and run its event loop in a thread."""
    try:
        loaded = ctypes.CDLL("libvirt.so.0")
    except OSError as error:
        raise Error(f"{error}; install libvirt, or leave [libvirt] uri empty") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    loaded.virSetErrorFunc(None, _SILENCE)  # or it prints each error
    loaded.virEventRegisterDefaultImpl()

    def run() -> None:
        while True:
            loaded.virEventRunDefaultImpl()

    threads.start("libvirt-events", run)
    return loaded


class Connection:
    """One connection, whose methods block and raise Error.

    `on_event` gets the UUID of a domain that may have changed, or None when libvirt hangs up.
    """

    def __init__(self, uri: str, on_event: Callable[[str | None], object]) -> None:
        self._library = library()
        self._handle = self._checked(self._library.virConnectOpenReadOnly(uri.encode()))
        self._on_change = _Callback(lambda _, domain: on_event(self._uuid(domain)))
        self._on_close = _Callback(lambda *_: on_event(None))
        self._registrations: list[int] = []

    def subscribe(self) -> None:
        """Start the calls of `on_event`."""
        library, handle = self._library, self._handle
        library.virConnectRegisterCloseCallback(handle, self._on_close, None, None)
        library.virConnectSetKeepAlive(handle, *KEEP_ALIVE)
        for event in _EVENTS:
            arguments = (handle, None, event, self._on_change, None, None)
            registration = library.virConnectDomainEventRegisterAny(*arguments)
            self._checked(registration >= 0)
            self._registrations.append(registration)

    def close(self) -> None:
        for registration in self._registrations:
            self._library.virConnectDomainEventDeregisterAny(self._handle, registration)
        self._library.virConnectUnregisterCloseCallback(self._handle, self._on_close)
        self._library.virConnectClose(self._handle)

    def uuids(self) -> list[str]:
        domains = POINTER(c_void_p)()
        count = self._library.virConnectListAllDomains(self._handle, ctypes.byref(domains), 0)
        self._checked(count >= 0)
        found = [self._uuid(domain) for domain in domains[:count]]
        for domain in domains[:count]:
            self._library.virDomainFree(domain)
        self._library.free(domains)
        return found

    def xml(self, uuid: str) -> bytes | None:
        """Return what `virsh dumpxml` prints, or None if there is no such domain."""
        library = self._library
        domain = library.virDomainLookupByUUIDString(self._handle, uuid.encode())
        text = domain and library.virDomainGetXMLDesc(domain, 0)
        try:
            if not text and library.virGetLastErrorCode() == _NO_DOMAIN:
                return None
            return ctypes.string_at(self._checked(text))
        finally:
            library.free(text)
            if domain:
                library.virDomainFree(domain)

    def network_xml(self, name: str) -> bytes | None:
        """Return what `virsh net-dumpxml` prints, if that can be had."""
        library = self._library
        if not (network := library.virNetworkLookupByName(self._handle, name.encode())):
            return None
        text = library.virNetworkGetXMLDesc(network, 0)
        content = ctypes.string_at(text) if text else None
        library.free(text)
        library.virNetworkFree(network)
        return content

    def _uuid(self, domain: int) -> str:
        text = ctypes.create_string_buffer(37)
        self._library.virDomainGetUUIDString(domain, text)
        return text.value.decode()

    def _checked(self, result: int | None) -> int:
        if not result:
            raise Error(self._library.virGetLastErrorMessage().decode(errors="replace"))
        return result
