"""The last stage: ask the backend."""

from __future__ import annotations

import time
from collections.abc import Mapping

import webob

from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.proxy import memory
from ovn_metadata.proxy.backend import BackendError, Declined, Unreachable
from ovn_metadata.proxy.stage import Exchange, Refusal, Stage

UNREACHABLE = "unreachable backend"  # a kind of refusal


class Forward(Stage):
    def prune(self, guests: Mapping[Key, Guest]) -> None:
        memory.clear_conditions()

    def answer(self, exchange: Exchange) -> webob.Response:
        began = time.monotonic()
        try:
            response = self.context.backend.answer(exchange.request, exchange.caller)
            free = memory.SMALL_DOCUMENT_BYTES if exchange.is_for_boot else memory.SMALL_BYTES
            memory.count(response, exchange.caller.instance, free)
        except Declined as error:
            raise Refusal(error.status, "limit", str(error)) from None
        except BackendError as error:
            kind = UNREACHABLE if isinstance(error, Unreachable) else "backend"
            raise Refusal(error.status, kind, str(error)) from None
        finally:
            self.context.activity.backend_took(time.monotonic() - began)
        if response.status_code == 403:
            exchange.remark = (
                "the backend refused our signature; compare metadata_proxy_shared_secret"
            )
        return response
