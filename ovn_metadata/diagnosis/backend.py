"""Asks the backend as a guest would. Only the status is looked at, never the answer."""

from __future__ import annotations

from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.hops import local, nova
from ovn_metadata.diagnosis.verdicts import Answer, Verdict
from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.system import control


def through_proxy(config: Config, caller: Caller) -> Answer:
    """Use the running proxy, and so the secret and the files that guests' requests meet."""
    try:
        answer: Answer = control.ask(config.state.proxy_control, "probe", **caller._asdict())
    except Error as error:
        return {"status": 504, "error": f"the proxy's probe did not finish: {error}"}
    return answer


def directly(config: Config, caller: Caller) -> Answer:
    """Do without the proxy."""
    answer: Answer = _diagnosis(config).directly(config, caller)
    return answer


def judge(config: Config, caller: Caller, answer: Answer) -> list[Verdict]:
    return list(_diagnosis(config).judge(config, caller, answer))


def _diagnosis(config: Config) -> Any:
    return nova if config.has_remote_backend else local
