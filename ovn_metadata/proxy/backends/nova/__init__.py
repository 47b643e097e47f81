"""Answers from Nova, or from `ovn-metadata serve`."""

from __future__ import annotations

from ovn_metadata.proxy import backends
from ovn_metadata.proxy.settings import Settings


def _load() -> backends.Make:
    from ovn_metadata.proxy.backends.nova.client import NovaBackend

    return NovaBackend


def _check(settings: Settings) -> None:
    if settings.tls:
        from ovn_metadata.proxy.backends.nova import connections

        connections.tls_context(settings.tls)


DESCRIPTOR = backends.Descriptor(_load, _check)
