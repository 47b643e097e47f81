"""What a datapath says of itself, as the `DESCRIPTOR` in its folder's `__init__.py`.

Every descriptor is read on every host, so its functions import what they need when called. Beside
it lie `driver.py`, `diagnosis.py` and `demo.py`, which are imported by name when they are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.source import Publisher, Source

Check = Callable[[Config], None]  # raises an error that names the cause


@dataclass(frozen=True)
class Descriptor:
    source: Callable[[Parts], tuple[Source, Publisher | None]]
    driver: Callable[[Parts, LookAgain], Datapath[Any]]
    programs: tuple[str, ...]  # what it runs, besides haproxy
    databases: tuple[str, ...] = ()  # which of "vswitch" and "southbound" it reads
    namespace: str = ""  # that of its one haproxy, which gives its leftovers away when it is off
    replaces: tuple[str, ...] = ()  # datapaths that cannot run beside it; it has them removed
    check_options: Check = lambda config: None  # that it lacks none
    checks: Mapping[str, Check] = field(default_factory=dict)  # by their names in check-config
