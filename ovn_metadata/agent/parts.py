"""Gives the loop a reconciler for each datapath that is in use, or has left something behind."""

from __future__ import annotations

from ovn_metadata.datapath import guards, registry
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.source import Nobody, Publisher, Source
from ovn_metadata.sync.loop import Loop
from ovn_metadata.sync.reconciler import Reconciler

__all__ = ["Parts", "add_reconcilers"]


def add_reconcilers(loop: Loop, parts: Parts) -> None:
    for name in parts.config.datapaths:
        source, publisher = registry.get(name).source(parts)
        _add_reconciler(loop, parts, name, guards.GuardedSource(source, parts), publisher)
    for name in registry.retired(parts.config):
        _add_reconciler(loop, parts, name, Nobody(), None)


def _add_reconciler(
    loop: Loop, parts: Parts, name: str, source: Source, publisher: Publisher | None
) -> None:
    datapath = registry.get(name).driver(parts, lambda changed: reconciler.look_again(changed))
    datapath = guards.GuardedDriver(datapath, registry.get(name).namespace, parts)
    reconciler: Reconciler = Reconciler(
        name, source, datapath, loop.table, loop.wake, publisher=publisher
    )
    loop.reconcilers.append(reconciler)
