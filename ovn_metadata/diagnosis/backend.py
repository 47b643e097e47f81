"""Probes the backend, Nova or the instance files, and says what its answer means."""

from __future__ import annotations

import dataclasses

from ovn_metadata.agent.report import PortStatus
from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok
from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.proxy.backend import own_request
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.system import control

TIMEOUT_S = 10
# Nova checks the signature before it looks for the instance, so 404 proves the secret right.
_NOBODY = Caller("00000000-0000-0000-0000-000000000000", "0" * 32, "192.0.2.1")
_REACH = (
    "check nova_metadata_host, nova_metadata_port and nova_metadata_protocol, and that Nova's "
    "metadata API runs"
)
_SECRET = (
    "set metadata_proxy_shared_secret here to the value in Nova's [neutron] section, "
    "and reload the agent"
)
_CELL = (
    "check that this is the Nova of the instance's cell, and that it has "
    "[neutron] service_metadata_proxy = true"
)
_FILES = "run 'ovn-metadata instance validate' and 'ovn-metadata check-config'"


def probe(config: Config, port: PortStatus | None = None) -> list[Verdict]:
    """Have the proxy ask as that guest would, or as nobody. It returns the status alone."""
    caller = _NOBODY
    if port:
        caller = Caller(port.instance, port.project, [*port.addresses, _NOBODY.address][0])
    who = {"instance": caller.instance, "project": caller.project, "address": caller.address}
    try:
        answer = control.ask(config.state.proxy_control, "probe", **who)
    except Error as error:
        answer = {"status": 504, "error": f"the proxy's probe did not finish: {error}"}
    if config.has_remote_backend:
        return _judge_nova(caller, answer["status"], answer["error"])
    if answer["status"] == 200:
        return [ok("backend", "the store has the instance")]
    missing = f"{config.instance_dir} has no valid file for {_describe(caller)}"
    return [fault("backend", answer["error"] or missing, _FILES)]


def probe_nova_directly(config: Config) -> list[Verdict]:
    """Without a proxy, ask Nova whether it is up and accepts our signature."""
    if not config.has_remote_backend:
        return []
    from ovn_metadata.proxy.backends.nova.client import NovaBackend  # slow to import

    try:
        nova = NovaBackend(dataclasses.replace(Settings.of(config), timeout_s=TIMEOUT_S))
        return _judge_nova(_NOBODY, nova.answer(own_request("/openstack"), _NOBODY).status_code)
    except Error as error:
        return _judge_nova(_NOBODY, 503, str(error))


def _describe(caller: Caller) -> str:
    return f"instance {caller.instance}" + f" in project {caller.project}" * bool(caller.project)


def _judge_nova(caller: Caller, status: int, error: str = "") -> list[Verdict]:
    answers = ok("backend", "Nova answers")
    if status == 403:
        detail = "Nova refuses it with 403: the shared secrets differ"
        return [answers, fault("signature", detail, _SECRET)]
    if error:
        return [fault("backend", f"Nova is unreachable: {error}", _REACH)]
    if status == 200 or (status == 404 and caller == _NOBODY):
        return [answers, ok("signature", "Nova accepts it")]
    if status == 404:
        return [fault("backend", f"Nova answers 404: it has no {_describe(caller)}", _CELL)]
    return [fault("backend", f"Nova answers {status}", f"read Nova's log; {_REACH}")]
