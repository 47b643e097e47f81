"""All the stages of the proxy, before a backend that a test directs."""

import dataclasses
import itertools
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import webob

from ovn_metadata.config import Outages
from ovn_metadata.guest_table import Key
from ovn_metadata.http import wire
from ovn_metadata.proxy.backend import IS_URGENT, Slow, Unreachable
from ovn_metadata.proxy.settings import Settings

NETWORK = "0b0c7c5e-6f0a-4c47-9d1b-1f2a3b4c5d6e"
V4, V6 = Key(NETWORK, "10.0.0.5"), Key(NETWORK, "fe80::5")
OLD, NEW, CURL = "Cloud-Init/22.4.2", "Cloud-Init/25.1.4", "curl/8"
OTHER = Key(NETWORK, "10.0.0.6")
LIST = b"2018-08-27\n2025-04-04\nlatest"
META, USER, VENDOR, VENDOR2, NET = DOCUMENTS = [
    f"/openstack/2018-08-27/{name}"
    for name in [
        "meta_data.json",
        "user_data",
        "vendor_data.json",
        "vendor_data2.json",
        "network_data.json",
    ]
]
EC2 = "/latest/meta-data/"
LISTINGS = {"/openstack": LIST, EC2: b"local-ipv4\nkeys/", EC2 + "keys/": b"0=my key"}
CRAWL = ["/openstack", "/openstack", *DOCUMENTS, EC2]
CRAWL += [EC2 + name for name in ("keys/", "keys/0/openssh-key", "local-ipv4")]
SILENCE, REFUSES = object(), Unreachable(503, "refused")


class Rig:
    """`trouble` holds a status, a response, an exception or SILENCE, by path or under "*"."""

    def __init__(self, proxy):
        self.proxy, self.trouble, self.asked, self.interims = proxy, {}, [], []
        self.busy, self.serial, self.padding = Counter(), itertools.count(), ""
        self.callers, self.turns = [], None  # a semaphore, of which each answer takes one
        self.pool = ThreadPoolExecutor(100)
        proxy.app.context.backend = self
        proxy.table({V4: "vm", V6: "vm", OTHER: "other"})
        self.configure()

    def configure(self, timeout_s=60, rate_limit=None, secret="", **changes):
        outages = dataclasses.replace(Outages(120, 3600, 16, True), **changes)
        self.proxy.app.configure(
            Settings(secret, "nova", timeout_s=timeout_s, rate_limit=rate_limit, outages=outages)
        )

    def answer(self, request, caller):
        if IS_URGENT in request.environ and (self.turns or SILENCE in self.trouble.values()):
            raise Slow(lambda: self._answer(request, caller))
        return self._answer(request, caller)

    def _answer(self, request, caller):
        path = request.environ["REQUEST_URI"]
        self.callers.append(caller.instance)
        self.asked.append(path)
        self.busy[caller.instance] += 1
        try:
            if turns := self.turns:
                turns.acquire()
            while (trouble := self.trouble.get(path, self.trouble.get("*"))) is SILENCE:
                time.sleep(0.005)
        finally:
            self.busy[caller.instance] -= 1
        if isinstance(trouble, Exception):
            raise trouble
        if isinstance(trouble, webob.Response):
            return trouble
        echo = {"caller": caller, "random_seed": next(self.serial), "padding": self.padding}
        return webob.Response(LISTINGS.get(path) or json.dumps(echo).encode(), trouble or 200)

    def get(self, path, client=CURL, key=V4, method="GET", protocol="HTTP/1.1", **headers):
        environ = {
            "REQUEST_URI": path,
            "REQUEST_METHOD": method,
            "SERVER_PROTOCOL": protocol,
            "server.send_continue": lambda: self.interims.append(path),
        }
        headers |= {wire.SCOPE: key.scope, wire.SOURCE: key.address, "User-Agent": client}
        return webob.Request.blank(path, environ, headers=headers).get_response(self.proxy.app)

    def start(self, *arguments, **options):
        return self.pool.submit(self.get, *arguments, **options)

    def status(self, part):
        return self.proxy.app.status()[part]
