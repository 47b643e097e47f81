"""What the flow and bridge datapaths share: br-meta, its Meta IPs and its flows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ovn_metadata.config import Config
from ovn_metadata.datapath.parts import Parts

if TYPE_CHECKING:
    from ovn_metadata.datapath.br_meta.switch import MetaSwitch

NAMESPACE = "ovn-metadata-flow"


def shared_switch(parts: Parts) -> MetaSwitch:
    from ovn_metadata.datapath.br_meta.switch import MetaSwitch

    return MetaSwitch(parts.config, parts.vswitch, parts.drift)


def _check(config: Config) -> None:
    from ovn_metadata.datapath.br_meta import bridge

    bridge.check_options(config)


CHECKS = {"flow options": _check}
