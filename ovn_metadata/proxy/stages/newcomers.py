"""Keeps cloud-init asking while `identify` cannot say yet who it is.

A 503 would not: an old cloud-init takes any as final, and a new one goes on without a document
after six.
"""

from __future__ import annotations

import dataclasses
import time

import webob

from ovn_metadata.http import wire
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.holding import HAS_SPOKEN, Hold
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import NOBODY, Exchange, Refusal, Stage

PAUSE_S = 0.1  # `identify` does most of the waiting


class Newcomers(Stage):
    _wait_timeout_s = _timeout_s = 0.0

    def configure(self, settings: Settings) -> None:
        self._wait_timeout_s, self._timeout_s = settings.outages.wait_timeout_s, settings.timeout_s

    def answer(self, exchange: Exchange) -> webob.Response:
        try:
            return self._answer(exchange)
        except ConnectionAbortedError:
            if HAS_SPOKEN not in exchange.request.environ:
                raise
        # After an interim reply haproxy would not ask the next proxy, but answer 502. cloud-init
        # asks again if its connection is closed.
        return webob.Response(status=503, headers={wire.HANG_UP: "yes", "Content-Length": "0"})

    def _answer(self, exchange: Exchange) -> webob.Response:
        try:
            return self.next_stage(exchange)
        except Refusal as refusal:
            if not (self._wait_timeout_s and _is_doubt(exchange, refusal) and _may_wait(exchange)):
                raise
            if documents.is_probe(exchange.request.environ["REQUEST_URI"]):
                exchange.remark = f"{refusal}; answering its probe, so that it asks on"
                return documents.version_list(documents.ANY_BACKENDS_VERSIONS)
        return self._hold(exchange)

    def _hold(self, exchange: Exchange) -> webob.Response:
        hold = Hold(self.context, exchange, exchange.began + self._wait_timeout_s, self._timeout_s)
        while True:
            hold.speak()
            hold.wait(PAUSE_S)
            again = dataclasses.replace(exchange, guest=NOBODY, began=time.monotonic())
            try:
                response = self.next_stage(again)
            except Refusal as refusal:
                if not _is_doubt(again, refusal) or time.monotonic() > hold.deadline:
                    raise
                response = None
            # A request stays that of the first guest that it was taken for.
            if _is_known(exchange) and _is_known(again) and again.guest != exchange.guest:
                raise Refusal(
                    503, "changed hands", f"port {exchange.guest.port!r} left as it waited"
                )
            if _is_known(again):
                exchange.guest, exchange.remark = again.guest, again.remark
            if response:
                return response


def _is_known(exchange: Exchange) -> bool:
    return exchange.guest is not NOBODY and not exchange.guest.is_pending


def _is_doubt(exchange: Exchange, refusal: Refusal) -> bool:
    return refusal.status == 503 and (refusal.kind == "unvouched" or not _is_known(exchange))


def _may_wait(exchange: Exchange) -> bool:
    environ = exchange.request.environ
    return (
        bool(documents.cloud_init(environ))
        and environ["REQUEST_METHOD"] == "GET"
        and documents.is_standard(environ["REQUEST_URI"])
        and not documents.waits_on_503(environ)
        # cloud-init stays with the family that answered its probe, and IPv4 is the surer.
        and not (":" in exchange.key.address and documents.is_probe(environ["REQUEST_URI"]))
    )
