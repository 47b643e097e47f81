"""The entry points that talk OpenFlow to a bridge, through ovs-ofctl."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ovn_metadata.host import checks, helper, programs
from ovn_metadata.host.helper import privileged

_VERSIONS = "--protocols=OpenFlow13,OpenFlow14,OpenFlow15"


def target(bridge: str) -> str:
    """Return a bridge's management socket: beside the database's, or where ovs-ofctl looks."""
    kind, _, database = helper.settings().config.vswitch.addresses[0].partition(":")
    beside = Path(database).with_name(f"{checks.bridge(bridge)}.mgmt")
    return f"unix:{beside}" if kind == "unix" and beside.exists() else bridge


@privileged
def ports_with_flows(bridge: str, ofports: Sequence[int]) -> Sequence[int]:
    """Return those of `ofports` from which table 0 takes packets."""
    wanted = {checks.number(ofport, 1, 0xFEFF) for ofport in ofports}
    match = f"table=0,in_port={ofports[0]}" if len(wanted) == 1 else "table=0"
    flows = programs.run(
        "ovs-ofctl", _VERSIONS, "--no-names", "--no-stats", "dump-flows", target(bridge), match
    )
    return sorted(wanted & set(map(int, re.findall(r"\bin_port=(\d+)", flows))))
