"""What the operator's tools make of the instance files' answer."""

from __future__ import annotations

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import Answer, Verdict, fault, ok
from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.store.directory.instances import InstanceDirectory

_FILES = "run 'ovn-metadata instance validate' and 'ovn-metadata check-config'"


def directly(config: Config, caller: Caller) -> Answer:
    from ovn_metadata.proxy import probe  # these are slow to import, and seldom needed
    from ovn_metadata.proxy.backends.local.backend import LocalBackend

    directory = InstanceDirectory(config.instance_dir).load()
    if config.libvirt_uri:
        from ovn_metadata.libvirt import following

        try:
            following.read_once(config.libvirt_uri, directory)
        except Error as error:
            return {"status": 503, "error": str(error)}
    return probe.ask(LocalBackend(directory, config.state.passwords), caller)


def judge(config: Config, caller: Caller, answer: Answer) -> list[Verdict]:
    if answer["status"] == 200:
        return [ok("backend", "the store has the instance")]
    detail = answer["error"] or (
        f"the proxy finds no valid file in {config.instance_dir} for instance {caller.instance}"
        + (f" in project {caller.project}" if caller.project else "")
    )
    return [fault("backend", detail, _FILES)]
