"""Keeps cloud-init asking while `identify` cannot say yet who it is.

A 503 would not: an old cloud-init takes one to its probe as final, and every cloud-init goes on
without a document after six.
"""

from __future__ import annotations

import time

import webob

from ovn_metadata.proxy import documents
from ovn_metadata.proxy.holding import Hold
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import NOBODY, Exchange, Refusal, Stage

PAUSE_S = 0.1  # `identify` does most of the waiting


class Newcomers(Stage):
    _patience_s = _timeout_s = 0.0

    def configure(self, settings: Settings) -> None:
        self._patience_s, self._timeout_s = settings.outages.patience_s, settings.timeout_s

    def answer(self, exchange: Exchange) -> webob.Response:
        began, hold = exchange.began, None
        try:
            while True:
                try:
                    return self.proceed(exchange)
                except Refusal as refusal:
                    if not self._may_wait(exchange, refusal):
                        raise
                    if documents.is_probe(exchange.request.environ["REQUEST_URI"]):
                        exchange.remark = f"{refusal}; answering its probe, so that it asks on"
                        return documents.version_list(documents.ANY_BACKENDS_VERSIONS)
                    deadline = began + self._patience_s
                    hold = hold or Hold(self.context, exchange, deadline, self._timeout_s)
                    if time.monotonic() > hold.deadline:
                        raise
                hold.wait(PAUSE_S)
                hold.speak()
                exchange.guest, exchange.began = NOBODY, time.monotonic()
        finally:
            exchange.began = began

    def _may_wait(self, exchange: Exchange, refusal: Refusal) -> bool:
        environ = exchange.request.environ
        return (
            bool(self._patience_s and documents.cloud_init(environ))
            and refusal.status == 503
            # What a known guest asked is never asked again: its address may be another's by now.
            and (exchange.guest is NOBODY or exchange.guest.in_doubt)
            and environ["REQUEST_METHOD"] == "GET"
            and documents.is_standard(environ["REQUEST_URI"])
            and not documents.waits_on_503(environ)
            # cloud-init stays with the family that answered its probe, and IPv4 is the surer.
            and not (":" in exchange.key.address and documents.is_probe(environ["REQUEST_URI"]))
        )
