"""Refuses a request that a proxy inside the guest has passed on. The kernel keeps the hop limit."""

from __future__ import annotations

import webob

from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Exchange, Refusal, Stage


class Guards(Stage):
    _refuses_for_all = False

    def configure(self, settings: Settings) -> None:
        self._refuses_for_all = settings.refuse_forwarded

    def answer(self, exchange: Exchange) -> webob.Response:
        guest = exchange.guest
        if (self._refuses_for_all or guest.refuse_forwarded) and is_forwarded(exchange.request):
            raise Refusal(
                403,
                "forwarded",
                f"refusing instance {guest.instance}: a proxy in the guest passed the request on, "
                "and refuse_forwarded is set",
            )
        return self.next_stage(exchange)


def is_forwarded(request: webob.Request) -> bool:
    """haproxy, ours or Neutron's, adds one X-Forwarded-For after any that the guest sent."""
    environ = request.environ
    return "," in environ["HTTP_X_FORWARDED_FOR"] or "HTTP_FORWARDED" in environ
