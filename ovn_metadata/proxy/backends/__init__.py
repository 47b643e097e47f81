"""Who answers. Each backend is a folder with a `DESCRIPTOR`, and a line in `config/backends.py`.

Beside a descriptor lies `diagnosis.py`, with `directly` and `judge` for `diagnosis/backend.py`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ovn_metadata.proxy.settings import Settings

if TYPE_CHECKING:
    from ovn_metadata.proxy.backend import Backend

    Make = Callable[[Settings], Backend]  # called at the proxy's start, and at every reload


class Descriptor(NamedTuple):
    """The agent reads it too, and does without webob, so its functions import what they need."""

    load: Callable[..., Make]  # called before the proxy gives up root, and with it its imports
    check: Callable[[Settings], object] = lambda settings: None  # raises if they cannot work


def get(name: str) -> Descriptor:
    found: Descriptor = importlib.import_module(f"{__name__}.{name}").DESCRIPTOR
    return found
