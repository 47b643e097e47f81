"""The paths that a first boot reads, as Nova lays them out and cloud-init walks them."""

from __future__ import annotations

import re

VERSIONS = "/openstack"
META_DATA = "meta_data.json"

_STANDARD = re.compile(
    r"/openstack(/|/[\w-]+/(user_data|(meta_data|network_data|vendor_data2?)\.json))?", re.ASCII
)


def is_standard(target: str) -> bool:
    """Return whether it is the list of versions, or one of a version's five documents."""
    return bool(_STANDARD.fullmatch(target))
