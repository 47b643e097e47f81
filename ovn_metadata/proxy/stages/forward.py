"""The last stage: ask the backend."""

from __future__ import annotations

import time

import webob

from ovn_metadata.proxy.backend import BackendError
from ovn_metadata.proxy.stage import Exchange, Refusal, Stage


class Forward(Stage):
    def answer(self, exchange: Exchange) -> webob.Response:
        began = time.monotonic()
        try:
            response = self.context.backend.answer(exchange.request, exchange.caller)
        except BackendError as error:
            raise Refusal(error.status, "backend", str(error)) from None
        finally:
            self.context.activity.backend_took(time.monotonic() - began)
        if response.status_code == 403:
            exchange.remark = (
                "the backend refused our signature; compare metadata_proxy_shared_secret"
            )
        return response
