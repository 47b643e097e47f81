"""Asks the backend as a guest would. Only the status is looked at, never the answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok
from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.system import control

# Nova checks the signature before it looks for the instance, so 404 proves the secret right.
NOBODY = Caller("00000000-0000-0000-0000-000000000000", "0" * 32, "192.0.2.1")
TIMEOUT_S = 10

_REACH = (
    "check nova_metadata_host, nova_metadata_port and nova_metadata_protocol, and that Nova's "
    "metadata API runs"
)
_SECRET = (
    "set metadata_proxy_shared_secret here to the value in Nova's [neutron] section, "
    "and reload the agent"
)
_FILES = "run 'ovn-metadata instance validate' and 'ovn-metadata check-config'"

Answer = Mapping[str, Any]  # its `status`, and the `error` if the backend gave none


def through_proxy(config: Config, caller: Caller) -> Answer:
    """Use the running proxy, and so the secret and the files that guests' requests meet."""
    try:
        answer: Answer = control.ask(config.state.proxy_control, "probe", **caller._asdict())
    except Error as error:
        return {"status": 504, "error": f"the proxy's probe did not finish: {error}"}
    return answer


def directly(config: Config, caller: Caller) -> Answer:
    """Do without the proxy. Its imports wait until here, for they are slow."""
    from ovn_metadata.proxy import probe
    from ovn_metadata.proxy.backends.local.backend import LocalBackend
    from ovn_metadata.proxy.backends.nova import client

    if config.backend == "local":
        directory = InstanceDirectory(config.instance_dir).load()
        return probe.ask(LocalBackend(directory, config.state.passwords), caller)
    try:
        settings = dataclasses.replace(Settings.of(config), timeout_s=TIMEOUT_S)
        return probe.ask(client.NovaBackend(settings), caller)
    except Error as error:
        return {"status": 503, "error": str(error)}


def judge(config: Config, caller: Caller, answer: Answer) -> list[Verdict]:
    status = answer["status"]
    if config.backend == "local":
        return [_judge_store(config, caller, answer)]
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


def _judge_store(config: Config, caller: Caller, answer: Answer) -> Verdict:
    if answer["status"] == 200:
        return ok("backend", f"a file in {config.instance_dir} describes the instance")
    detail = answer["error"] or (
        f"the proxy finds no valid file in {config.instance_dir} for instance {caller.instance}"
        + (f" in project {caller.project}" if caller.project else "")
    )
    return fault("backend", detail, _FILES)
