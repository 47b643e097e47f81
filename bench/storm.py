"""The work that measures a boot storm."""

from __future__ import annotations

import argparse
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench import meters
from bench.meters import Figures
from bench.stages import Stage
from ovn_metadata.sandbox.guest import Guest
from tests.sandbox import nova

BOOTS, NOVA_TAKES_S, PLACES = 200, 0.5, 16
CLIENT = {"User-Agent": "Cloud-Init/22.4.2"}

_EC2, _VERSION = "/latest/meta-data/", "2018-08-27"
_FILES = [
    "meta_data.json",
    "user_data",
    "vendor_data.json",
    "vendor_data2.json",
    "network_data.json",
]
_LEAVES = [f"leaf-{number}" for number in range(12)]
_LISTINGS = {  # the shape of Nova's tree
    "/openstack": [_VERSION, "latest"],
    _EC2: ["block-device-mapping/", "placement/", "public-keys/", *_LEAVES],
    _EC2 + "block-device-mapping/": ["ami", "ebs0", "root"],
    _EC2 + "placement/": ["availability-zone"],
    _EC2 + "public-keys/": ["0/openssh-key"],
}
_EC2_PATHS = [_EC2] + [folder + name for folder in [*_LISTINGS][1:] for name in _LISTINGS[folder]]
DOCUMENTS = len(_FILES) + len(_EC2_PATHS)


class _SlowNova:
    """Takes its time for each request, however many it has, and counts them."""

    def __init__(self, port: int) -> None:
        self.takes_s, self.requests, self.most_at_once = 0.0, 0, 0
        self._lock, self._at_once = threading.Lock(), 0
        nova.Nova(port).decide = self._decide

    def _decide(self, request: dict[str, Any]) -> nova.Answer:
        with self._lock:
            self.requests += 1
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        time.sleep(self.takes_s)
        with self._lock:
            self._at_once -= 1
        listing = _LISTINGS.get(request["path"])
        return nova.Answer(body="\n".join(listing).encode() if listing else None)


def _get(guest: Guest, path: str, tries: int = 6) -> bytes | None:
    """Ask as cloud-init does: 10 s of silence ends a try, and an error status is final."""
    for _ in range(tries):
        if (reply := guest.get(path, headers=CLIENT, timeout_s=10)).status:
            return reply.body if reply.status == 200 else None
        time.sleep(1)
    return None


def _boot(guest: Guest) -> tuple[bool, float]:
    """Return whether it got every document, and when it ended."""
    if not (_get(guest, "/openstack", 1) and (versions := _get(guest, "/openstack"))):
        return False, time.monotonic()
    version = _VERSION if _VERSION.encode() in versions else "latest"
    paths = [*(f"/openstack/{version}/{name}" for name in _FILES), *_EC2_PATHS]
    return None not in [_get(guest, path) for path in paths], time.monotonic()


def storm(stage: Stage, size: argparse.Namespace) -> Figures:
    """200 guests boot at once, and Nova takes 0.5 s for each request."""
    backend = _SlowNova(nova.PORT + 1)
    stage.agent.settings["nova_metadata_port"] = nova.PORT + 1
    guests = [first := stage.add_guest(), *(stage.add_guest(first) for _ in range(BOOTS - 1))]
    stage.plug(*guests)
    stage.settle()
    meters.start(stage, guests)
    backend.takes_s, backend.requests, began = NOVA_TAKES_S, 0, time.monotonic()
    with ThreadPoolExecutor(BOOTS) as pool:
        are_whole, ends = zip(*pool.map(_boot, guests), strict=True)
    least_s = BOOTS * DOCUMENTS * NOVA_TAKES_S / PLACES
    return {
        "time to the last boot, s": max(ends) - began,
        f"that, over the least that {PLACES} places allow": (max(ends) - began) / least_s,
        "time to the median boot, s": statistics.median(ends) - began,
        "boots that lost a document": are_whole.count(False),
        "requests to Nova for one boot": backend.requests / BOOTS,
        "most requests at Nova at once": backend.most_at_once,
    }
