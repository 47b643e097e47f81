"""Asks a backend as a guest would, for the operator's tools."""

from __future__ import annotations

from typing import Any

from ovn_metadata.model import Caller
from ovn_metadata.proxy.backend import Backend, BackendError, own_request

PATH = "/openstack/latest/meta_data.json"


def ask(backend: Backend, caller: Caller) -> dict[str, Any]:
    """Return the `status`, and the `error` if there was no answer. Never the answer itself."""
    try:
        return {"status": backend.answer(own_request(PATH), caller).status_code, "error": ""}
    except BackendError as error:
        return {"status": error.status, "error": str(error)}
