"""What the operator's tools make of Nova's answer."""

from __future__ import annotations

import dataclasses

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import NOBODY, Answer, Verdict, fault, ok
from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.proxy.settings import Settings

TIMEOUT_S = 10

_REACH = (
    "check nova_metadata_host, nova_metadata_port and nova_metadata_protocol, and that Nova's "
    "metadata API runs"
)
_SECRET = (
    "set metadata_proxy_shared_secret here to the value in Nova's [neutron] section, "
    "and reload the agent"
)


def directly(config: Config, caller: Caller) -> Answer:
    from ovn_metadata.proxy import probe  # these are slow to import, and seldom needed
    from ovn_metadata.proxy.backends.nova.client import NovaBackend

    try:
        settings = dataclasses.replace(Settings.of(config), timeout_s=TIMEOUT_S)
        return probe.ask(NovaBackend(settings), caller)
    except Error as error:
        return {"status": 503, "error": str(error)}


def judge(config: Config, caller: Caller, answer: Answer) -> list[Verdict]:
    status = answer["status"]
    if answer["error"]:
        return [fault("backend", f"Nova is unreachable: {answer['error']}", _REACH)]
    if status == 403:
        return [
            ok("backend", "Nova answers"),
            fault("signature", "Nova refuses it with 403: the shared secrets differ", _SECRET),
        ]
    if status == 200 or (status == 404 and caller == NOBODY):
        return [ok("backend", "Nova answers"), ok("signature", "Nova accepts it")]
    if status == 404:
        detail = (
            f"Nova answers 404: it has no instance {caller.instance} in project {caller.project}"
        )
        step = (
            "check that this is the Nova of the instance's cell, and that it has "
            "[neutron] service_metadata_proxy = true"
        )
        return [fault("backend", detail, step)]
    return [fault("backend", f"Nova answers {status}", f"read Nova's log; {_REACH}")]
