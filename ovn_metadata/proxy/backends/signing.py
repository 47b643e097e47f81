"""The headers by which Nova, or `ovn-metadata serve`, learns who is asking."""

from __future__ import annotations

import hmac
import json

from ovn_metadata.http import wire
from ovn_metadata.model import Caller


def signature(secret: str, instance: str) -> str:
    return hmac.digest(secret.encode(), instance.encode(), "sha256").hex()


def identity_headers(secret: str, caller: Caller) -> dict[str, str]:
    return {
        "X-Instance-ID": caller.instance,
        "X-Tenant-ID": caller.project,
        "X-Instance-ID-Signature": signature(secret, caller.instance),
        "X-Forwarded-For": caller.address,
        wire.CALLER: json.dumps([caller.plug, caller.is_confirmed, *caller.guard]),
    }
