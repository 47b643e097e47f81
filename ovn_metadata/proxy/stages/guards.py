"""Refuses a request that a proxy inside the guest has passed on. The kernel keeps the hop limit."""

from __future__ import annotations

import webob

from ovn_metadata.proxy.stage import Exchange, Refusal, Stage


class Guards(Stage):
    """Answers 403 to such a request, if the host or the instance has `refuse_forwarded`."""

    def answer(self, exchange: Exchange) -> webob.Response:
        guest = exchange.guest
        if exchange.caller.guard.refuse_forwarded and is_forwarded(exchange.request):
            raise Refusal(
                403,
                "forwarded",
                f"refusing instance {guest.instance}: a proxy in the guest passed the request on, "
                "and refuse_forwarded is set",
            )
        return self.next_stage(exchange)


def is_forwarded(request: webob.Request) -> bool:
    """Return whether the guest sent a web proxy's header. haproxy adds one X-Forwarded-For."""
    environ = request.environ
    return "," in environ["HTTP_X_FORWARDED_FOR"] or "HTTP_FORWARDED" in environ
